// A thread pool for many short parallel loops, in a process that shares its cores with others.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace moesaic {

// The caller takes part in each loop and never waits for a helper to wake: it steals that helper's tasks.
// Between loops helpers spin for a moment, since the next usually follows at once, and then sleep.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  // Runs body(0) to body(tasks - 1), one loop at a time. A thread starts on its own run of consecutive tasks,
  // so that it walks through memory in order.
  template <class Body>
  void run(int tasks, const Body& body) {
    run(tasks, &body, [](const void* context, int task) { (*static_cast<const Body*>(context))(task); });
  }

  // Sends the helpers to sleep now, because another process needs the cores.
  void rest() { resting_ = true; }

 private:
  using Call = void (*)(const void* context, int task);

  struct alignas(64) Share {
    std::atomic<int> next{0};
    int end = 0;
  };

  void run(int tasks, const void* context, Call call);
  void steer_helpers();
  void drain(int thread);
  void help(int thread);
  void await_loop(uint64_t seen);

  std::vector<Share> shares_;
  const void* context_ = nullptr;
  Call call_ = nullptr;

  // The three above change only while the loop is closed and no helper is inside it.
  std::atomic<bool> open_{false};
  std::atomic<int> inside_{0};

  alignas(64) std::atomic<uint64_t> loops_{0};
  std::atomic<bool> resting_{true}, stopping_{false};
  std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> helpers_;
  int avoided_core_ = -1;
};

}  // namespace moesaic
