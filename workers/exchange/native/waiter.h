// Waiting for a message: a short spin, and then sleep.
#pragma once

#include <poll.h>
#include <sched.h>

#include <limits>

#include "stream.h"

namespace moesaic {

constexpr int64_t kNever = std::numeric_limits<int64_t>::max();

// One thread's waits. It spins only while its waits have been ending within the spin, so a worker that waits for real
// work sleeps at once, and leaves its core to whoever does that work.
class Waiter {
 public:
  static constexpr int64_t kSpinNs = 60'000;

  // Returns when `is_ready()`, or at the deadline. `announce(true)` must make senders ring `bell` from then on.
  template <class IsReady, class Announce>
  void wait(const std::vector<Stream*>& streams, int64_t deadline_ns, const IsReady& is_ready, const Announce& announce) {
    if (is_ready()) return;
    const int64_t started_ns = monotonic_ns();
    const int64_t spin_until_ns = started_ns + (usual_wait_ns_ < kSpinNs ? kSpinNs : 0);
    int64_t now_ns = started_ns;
    do {
      if (now_ns < spin_until_ns) {
        if (!look(streams)) sched_yield();
      } else {
        announce(true);
        if (!is_ready()) poll_streams(streams, deadline_ns == kNever ? -1 : std::max<int64_t>(deadline_ns - now_ns, 0));
        announce(false);
      }
      now_ns = monotonic_ns();
    } while (!is_ready() && now_ns < deadline_ns);
    usual_wait_ns_ += (std::min(now_ns - started_ns, 2 * kSpinNs) - usual_wait_ns_) / 4;
  }

  // Takes in what has arrived on the streams, without waiting. Returns whether that was anything.
  bool look(const std::vector<Stream*>& streams) { return !streams.empty() && poll_streams(streams, 0); }

  const std::shared_ptr<const Doorbell> bell = std::make_shared<Doorbell>();

 private:
  bool poll_streams(const std::vector<Stream*>& streams, int64_t timeout_ns) {
    watched_.clear();
    for (const Stream* stream : streams) watched_.push_back({stream->owners_socket(), POLLIN, 0});
    if (timeout_ns) watched_.push_back({bell->number(), POLLIN, 0});
    const timespec timeout{timeout_ns / 1'000'000'000, timeout_ns % 1'000'000'000};
    if (ppoll(watched_.data(), watched_.size(), timeout_ns < 0 ? nullptr : &timeout, nullptr) <= 0) return false;
    if (timeout_ns && watched_.back().revents) bell->clear();
    for (size_t i = 0; i < streams.size(); ++i)
      if (watched_[i].revents) streams[i]->pump(true);
    return true;
  }

  std::vector<pollfd> watched_;
  int64_t usual_wait_ns_ = 0;
};

}  // namespace moesaic
