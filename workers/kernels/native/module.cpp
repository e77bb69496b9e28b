// The Python binding. Tensors arrive as plain addresses, which cost nothing to convert and keep this module
// independent of torch; cpu.py owns them and checks their dtypes and layouts.
#include <nanobind/nanobind.h>

#include <type_traits>

#include "kernels.h"

namespace nb = nanobind;
using moesaic::Isa;
using moesaic::Kernels;

namespace {

template <class T>
using FromPython = std::conditional_t<std::is_pointer_v<T>, uintptr_t, T>;

// Wraps a method so that it takes integers for its pointers, and runs without the GIL.
template <class Result, class... Arguments>
auto by_address(Result (Kernels::*method)(Arguments...)) {
  return [method](Kernels& kernels, FromPython<Arguments>... arguments) {
    nb::gil_scoped_release release;
    return (kernels.*method)((Arguments)arguments...);
  };
}

// The instruction sets that this processor runs, fastest first, each with the address of its leaves.
nb::dict instruction_sets() {
  nb::dict sets;
#ifdef MOESAIC_X86
  const bool avx512 =
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#ifdef MOESAIC_AVX512_BF16
  if (avx512 && __builtin_cpu_supports("avx512bf16")) sets["avx512_bf16"] = uintptr_t(&moesaic_avx512_bf16);
#endif
  if (avx512) sets["avx512"] = uintptr_t(&moesaic_avx512);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets["avx2"] = uintptr_t(&moesaic_avx2);
#endif
  sets["portable"] = uintptr_t(&moesaic_portable);
  return sets;
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // a worker's kernels live until its process ends
  module.def("instruction_sets", instruction_sets);
  nb::class_<Kernels>(module, "Kernels")
      .def("__init__",
           [](Kernels* self, uintptr_t isa, bool bfloat16, int threads) {
             new (self) Kernels(reinterpret_cast<const Isa*>(isa), bfloat16, threads);
           })
      .def("panel_columns", &Kernels::panel_columns)
      .def("padded_head_dim", &Kernels::padded_head_dim)
      .def("matrix_bytes", &Kernels::matrix_bytes)
      .def("expert_bytes", &Kernels::expert_bytes)
      .def("pack", by_address(&Kernels::pack))
      .def("pack_expert", by_address(&Kernels::pack_expert))
      .def("linear", by_address(&Kernels::linear))
      .def("gate", by_address(&Kernels::gate))
      .def("experts", by_address(&Kernels::experts))
      .def("combine", by_address(&Kernels::combine))
      .def("split", by_address(&Kernels::split))
      .def("add_norm", by_address(&Kernels::add_norm))
      .def("rope", by_address(&Kernels::rope))
      .def("attend", by_address(&Kernels::attend))
      .def("rest", &Kernels::rest);
}
