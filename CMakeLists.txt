# Builds the CPU kernels and the mailboxes. Without a C++ compiler or Python's headers it builds nothing, and the
# package runs on its reference kernels and on gloo.
cmake_minimum_required(VERSION 3.18)
project(moesaic LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  find_package(Python COMPONENTS Interpreter Development.Module)
endif()
if(NOT Python_Development.Module_FOUND)
  message(WARNING "No C++ compiler or no Python headers: Moesaic will run on its slow reference kernels.")
  return()
endif()

set(CMAKE_CXX_STANDARD 17)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(native workers/kernels/native)
file(GLOB mailboxes workers/exchange/native/*.cpp)
file(GLOB extensions CONFIGURE_DEPENDS ${native}/*/*.cpp)
nanobind_add_module(_native NOMINSIZE ${mailboxes} ${extensions}
  ${native}/module.cpp ${native}/kernels.cpp ${native}/attending.cpp ${native}/pool.cpp ${native}/portable.cpp)
# The compiler may not fuse a multiply and an add by itself: it would do so in some tile shapes and not in
# others, and a row's bits would depend on its batch.
target_compile_options(_native PRIVATE $<$<CONFIG:Release>:-O3>
  -ffp-contract=off -fno-strict-aliasing -fno-math-errno -Wall)
target_link_libraries(_native PRIVATE Threads::Threads)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mprefer-vector-width=512)
  target_sources(_native PRIVATE ${native}/avx2.cpp ${native}/avx512.cpp)
  target_compile_definitions(_native PRIVATE MOESAIC_X86)
  set_source_files_properties(${native}/avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma")
  set_source_files_properties(${native}/avx512.cpp PROPERTIES COMPILE_OPTIONS "${avx512}")

  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavx512bf16 compiler_has_bf16)
  if(compiler_has_bf16)
    target_sources(_native PRIVATE ${native}/avx512_bf16.cpp)
    target_compile_definitions(_native PRIVATE MOESAIC_AVX512_BF16)
    set_source_files_properties(${native}/avx512_bf16.cpp PROPERTIES COMPILE_OPTIONS "${avx512};-mavx512bf16")
  endif()
  check_cxx_compiler_flag(-mamx-bf16 compiler_has_amx)
  if(compiler_has_amx AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    target_sources(_native PRIVATE ${native}/amx.cpp)
    target_compile_definitions(_native PRIVATE MOESAIC_AMX)
    set_source_files_properties(${native}/amx.cpp PROPERTIES COMPILE_OPTIONS "${avx512};-mavx512bf16;-mamx-tile;-mamx-bf16")
  endif()
endif()

install(TARGETS _native LIBRARY DESTINATION moesaic/workers/kernels)
