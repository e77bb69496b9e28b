// Hyper-connections, and the gates of the models that have them. hyper/reference.py says what they compute.
#include <cmath>

#include "entries.h"
#include "tasks.h"

namespace moesaic::sparse {
namespace {

constexpr int kMixing = (1 + kStreams) * kStreams;
constexpr int kTaskOutputs = 5;

using Square = float[kStreams][kStreams];

float sigmoid(float value) { return 1 / (1 + std::exp(-value)); }

template <bool kColumns>
void divide_by_sums(Square& square, float eps) {
  for (int line = 0; line < kStreams; ++line) {
    const auto at = [&](int i) -> float& { return kColumns ? square[i][line] : square[line][i]; };
    float total = 0;
    for (int i = 0; i < kStreams; ++i) total += at(i);
    for (int i = 0; i < kStreams; ++i) at(i) /= total + eps;
  }
}

// From logits to a matrix whose rows and columns all add up to about 1.
void sinkhorn(Square& square, int rounds, float eps) {
  for (auto& row : square) {
    const float most = *std::max_element(row, row + kStreams);
    float total = 0;
    for (float& value : row) total += value = std::exp(value - most);
    for (float& value : row) value = value / total + eps;
  }
  divide_by_sums<true>(square, eps);
  for (int round = 1; round < rounds; ++round) divide_by_sums<false>(square, eps), divide_by_sums<true>(square, eps);
}

void open_streams(Kernels& kernels, const float* embedded, int tokens, int width, float* streams) {
  kernels.for_tokens(tokens, [&](ptrdiff_t token) {
    for (int stream = 0; stream < kStreams; ++stream)
      std::copy_n(embedded + token * width, width, streams + (token * kStreams + stream) * width);
  });
}

// `sums` has room for `outputs` + 1 floats for each token. `mixing` is null if there are only kStreams outputs.
void read_streams(Kernels& kernels, const float* streams, int tokens, int width, const float* matrix, int outputs,
                  const float* scales, const float* biases, const float* norm, float norm_eps, float eps, int rounds,
                  float* sums, float* mixing, char* rows) {
  const Leaves& leaves = *kernels.isa().sparse;
  const int length = kStreams * width, token_tasks = Kernels::divide_up(outputs + 1, kTaskOutputs);
  kernels.pool().run(tokens * token_tasks, [&](int task) {
    const ptrdiff_t token = task / token_tasks, first = task % token_tasks * kTaskOutputs;
    const float* const own = streams + token * length;
    for (ptrdiff_t output = first; output < first + kTaskOutputs && output <= outputs; ++output)
      sums[token * (outputs + 1) + output] = leaves.dot(own, output < outputs ? matrix + output * length : own, length);
  });
  kernels.for_tokens(tokens, [&](ptrdiff_t token) {
    const float* const own = sums + token * (outputs + 1);
    const float factor = 1 / std::sqrt(own[outputs] / length + norm_eps);
    const auto logit = [&](int output) { return own[output] * factor * scales[output] + biases[output]; };
    float shares[kStreams];
    for (int stream = 0; stream < kStreams; ++stream) shares[stream] = sigmoid(logit(stream)) + eps;
    if (mixing) {
      float* const mixed = mixing + token * kMixing;
      for (int i = 0; i < kMixing; ++i) mixed[i] = i < kStreams ? 2 * sigmoid(logit(kStreams + i)) : logit(kStreams + i);
      sinkhorn(*reinterpret_cast<Square*>(mixed + kStreams), rounds, eps);
    }
    float* const row = reinterpret_cast<float*>(Kernels::scratch(width));
    leaves.collapse(streams + token * length, shares, width, row);
    kernels.isa().add_norm(kernels.dtype(), row, row, 0, norm, norm_eps, width, rows + token * width * kernels.element_bytes());
  });
}

void write_streams(Kernels& kernels, float* streams, int tokens, int width, const float* mixing, const float* first,
                   const float* second) {
  kernels.for_tokens(tokens, [&](ptrdiff_t token) {
    kernels.isa().sparse->spread(streams + token * kStreams * width, mixing + token * kMixing, first + token * width,
                                 second ? second + token * width : nullptr, width);
  });
}

// Either `bias` or `table` is null.
void route_by_roots(Kernels& kernels, const float* logits, int tokens, int experts, int top_k, float scale,
                    const float* bias, const int32_t* table, const int32_t* token_ids, int32_t* ids, float* weights) {
  kernels.for_tokens(tokens, [&](ptrdiff_t token) {
    const auto score = [&](int expert) {
      const float logit = logits[token * experts + expert];
      return std::sqrt(std::max(logit, 0.f) + std::log1p(std::exp(-std::abs(logit))));
    };
    int32_t* const own_ids = ids + token * top_k;
    float* const own_weights = weights + token * top_k;
    const int32_t* const listed = table ? table + ptrdiff_t(token_ids[token]) * 2 * top_k : nullptr;
    if (listed) {
      std::copy_n(listed, top_k, own_ids);
    } else {
      float* const merits = reinterpret_cast<float*>(Kernels::scratch(experts));
      for (int expert = 0; expert < experts; ++expert) merits[expert] = score(expert) + bias[expert];
      pick_highest(merits, experts, top_k, own_ids);
    }
    float total = 0;
    for (int k = 0; k < top_k; ++k) total += own_weights[k] = score(own_ids[k]) * (listed ? listed[top_k + k] : 1);
    for (int k = 0; k < top_k; ++k) own_weights[k] = own_weights[k] / (total + 1e-20f) * scale;
  });
}

}  // namespace

void bind_streams(nb::module_& module) {
  module.def("open_streams", operation(open_streams));
  module.def("read_streams", operation(read_streams));
  module.def("write_streams", operation(write_streams));
  module.def("route", operation(route_by_roots));
}

}  // namespace moesaic::sparse
