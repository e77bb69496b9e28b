// Splits the small operations into tasks.
#include "../binding.h"
#include "tasks.h"

namespace moesaic::elementwise {
namespace {

void to_rows(Kernels& kernels, const float* values, int tokens, int width, void* out) {
  kernels.for_tokens(tokens, [&](ptrdiff_t token) {
    kernels.isa().elementwise->to_row(kernels.dtype(), values + token * width, width,
                                      Kernels::bytes(out) + token * width * kernels.element_bytes());
  });
}

void gate_rows(Kernels& kernels, const void* rows, const float* gates, int tokens, int width, void* out) {
  kernels.for_tokens(tokens, [&](ptrdiff_t token) {
    const ptrdiff_t offset = token * width * kernels.element_bytes();
    kernels.isa().elementwise->gate_row(kernels.dtype(), Kernels::bytes(rows) + offset, gates + token * width, width,
                                        Kernels::bytes(out) + offset);
  });
}

void norm(Kernels& kernels, const float* values, const float* weight, float eps, const float* addend, int tokens,
          int width, float* out) {
  kernels.for_tokens(tokens, [&](ptrdiff_t token) {
    kernels.isa().norm(values + token * width, weight, eps, width, out + token * width);
    for (ptrdiff_t i = token * width; addend && i < (token + 1) * width; ++i) out[i] += addend[i];
  });
}

void add_and_scale(Kernels& kernels, float* values, const float* addend, const float* factor, int tokens, int width) {
  kernels.for_tokens(tokens, [&, scale = *factor](ptrdiff_t token) {
    for (ptrdiff_t i = token * width; i < (token + 1) * width; ++i) values[i] = (values[i] + addend[i]) * scale;
  });
}

void scale_by_id(Kernels&, float* weights, const int32_t* ids, const float* scales, int count) {
  for (int i = 0; i < count; ++i) weights[i] *= scales[ids[i]];
}

void soft_cap(Kernels& kernels, float* values, int tokens, int width, float cap) {
  kernels.pool().run(tokens, [&](int token) {
    kernels.isa().elementwise->soft_cap(values + ptrdiff_t(token) * width, width, cap);
  });
}

}  // namespace

void bind(nb::module_ module) {
  module.def("to_rows", operation(to_rows))
      .def("gate_rows", operation(gate_rows))
      .def("norm", operation(norm))
      .def("add_and_scale", operation(add_and_scale))
      .def("scale_by_id", operation(scale_by_id))
      .def("soft_cap", operation(soft_cap));
}

}  // namespace moesaic::elementwise
