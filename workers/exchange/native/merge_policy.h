// The rule for which calls run next. workers/experts/merge_policy.py defines and explains it, and a test holds the two
// to the same decisions.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

namespace moesaic {

struct WaitingCall {
  uint64_t caller;
  int layer;
  int64_t pairs;
  double since_s;
};

class MergePolicy {
 public:
  static constexpr double kMaxHoldS = 0.25;

  struct Decision {
    std::optional<int> layer;
    double wait_s = 0;
  };

  explicit MergePolicy(int layers) : layers_(layers) {}

  void arrived(const WaitingCall& call) {
    const auto expected = away_.find(call.caller);
    if (expected == away_.end()) return;
    const double away_s = std::min(call.since_s - expected->second.served_s, kMaxHoldS);
    if (call.layer) away_s_ = away_s_ ? *away_s_ + kSmoothing * (away_s - *away_s_) : away_s;
    away_.erase(expected);
  }

  void served(const std::vector<WaitingCall>& calls, double started_s, double ended_s) {
    free_since_s_ = ended_s;
    if (has_large(calls)) return;
    pass_s_ += (pass_s_ ? kSmoothing : 1) * (ended_s - started_s - pass_s_);
    for (const WaitingCall& call : calls) away_[call.caller] = {(call.layer + 1) % layers_, ended_s};
  }

  Decision choose(const std::vector<WaitingCall>& waiting, double now_s) {
    const WaitingCall& first = *std::min_element(waiting.begin(), waiting.end(),
                                                 [](const auto& a, const auto& b) { return a.since_s < b.since_s; });
    if (waiting.size() + away_.size() == 1 || now_s - first.since_s >= kMaxHoldS || has_large(waiting)) return {first.layer};
    forget([&](const Expected& away) { return now_s - away.served_s >= kMaxHoldS; });
    const double saving_s = (waiting.size() + away_.size() - 1) * pass_s_;
    if (!away_s_ || saving_s <= *away_s_) return {first.layer};
    const int behind = furthest_behind(waiting);
    if (std::none_of(away_.begin(), away_.end(), [&](const auto& away) { return away.second.layer == behind; })) return {behind};
    const double until_s = std::min(std::max(free_since_s_, first.since_s) + saving_s, first.since_s + kMaxHoldS);
    if (now_s < until_s) return {std::nullopt, until_s - now_s};
    forget([&](const Expected& away) { return away.layer == behind; });
    return choose(waiting, now_s);
  }

  std::atomic<int64_t> large_call_pairs{0};

 private:
  static constexpr double kSmoothing = 0.1;

  struct Expected {
    int layer;
    double served_s;
  };

  bool has_large(const std::vector<WaitingCall>& calls) const {
    return std::any_of(calls.begin(), calls.end(), [&](const auto& call) { return call.pairs >= large_call_pairs; });
  }

  template <class Condition>
  void forget(const Condition& condition) {
    for (auto away = away_.begin(); away != away_.end();) away = condition(away->second) ? away_.erase(away) : std::next(away);
  }

  int furthest_behind(const std::vector<WaitingCall>& waiting) const {
    std::vector<int> layers;
    for (const WaitingCall& call : waiting) layers.push_back(call.layer);
    for (const auto& [caller, away] : away_) layers.push_back(away.layer);
    std::sort(layers.begin(), layers.end());
    int behind = layers.front(), widest_gap = -1, previous = layers.back();
    for (const int layer : layers) {
      const int gap = (layer - previous + layers_) % layers_;
      if (gap > widest_gap) behind = layer, widest_gap = gap;
      previous = layer;
    }
    return behind;
  }

  const int layers_;
  std::map<uint64_t, Expected> away_;
  std::optional<double> away_s_;
  double pass_s_ = 0, free_since_s_ = 0;
};

}  // namespace moesaic
