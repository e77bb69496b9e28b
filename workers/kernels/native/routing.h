// From one token's logits to its experts and their weights. `formats.Routing` has the rules.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

namespace moesaic {

struct Routing {
  int top_k, groups, top_groups;
  bool sigmoid, normalizes;
  float scale;
};

// The indices of the highest values, the lower first among equals. Even NaNs give valid ones, all different.
inline void pick_highest(const float* values, int count, int wanted, int32_t* picked) {
  for (int index = 0; index < count; ++index) {
    int place = std::min(index, wanted);
    for (; place > 0 && values[index] > values[picked[place - 1]]; --place)
      if (place < wanted) picked[place] = picked[place - 1];
    if (place < wanted) picked[place] = index;
  }
}

inline void keep_best_groups(const Routing& routing, std::vector<float>& merits) {
  const int size = merits.size() / routing.groups, counted = std::min(routing.sigmoid ? 2 : 1, size);
  std::vector<float> totals(routing.groups);
  for (int group = 0; group < routing.groups; ++group) {
    int32_t best[2];
    pick_highest(&merits[group * size], size, counted, best);
    for (int i = 0; i < counted; ++i) totals[group] += merits[group * size + best[i]];
  }
  std::vector<int32_t> order(routing.groups);
  pick_highest(totals.data(), routing.groups, routing.groups, order.data());
  for (int rank = routing.top_groups; rank < routing.groups; ++rank)
    std::fill_n(&merits[order[rank] * size], size, -INFINITY);
}

inline void route(const Routing& routing, float* logits, int experts, const float* bias, int32_t* ids, float* weights) {
  thread_local std::vector<float> merits;
  for (int e = 0; routing.sigmoid && e < experts; ++e) logits[e] = 1 / (1 + std::exp(-logits[e]));
  merits.assign(logits, logits + experts);
  for (int e = 0; bias && e < experts; ++e) merits[e] += bias[e];
  if (routing.top_groups < routing.groups) keep_best_groups(routing, merits);
  pick_highest(merits.data(), experts, routing.top_k, ids);

  const float most = routing.sigmoid ? 0 : *std::max_element(logits, logits + experts);
  float total = 0;
  for (int k = 0; k < routing.top_k; ++k)
    total += weights[k] = routing.sigmoid ? logits[ids[k]] : std::exp(logits[ids[k]] - most);
  if (!routing.normalizes) {
    total = routing.sigmoid;
    for (int e = 0; !routing.sigmoid && e < experts; ++e) total += std::exp(logits[e] - most);
  }
  for (int k = 0; k < routing.top_k; ++k) weights[k] = weights[k] / (total + 1e-20f) * routing.scale;
}

}  // namespace moesaic
