// A thread pool for many short parallel loops, on anything from two shared cores to a hundred of its own.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace moesaic {

// The caller takes part in each loop and never waits for a helper to wake: it steals that helper's tasks.
// Between loops helpers spin for a moment, since the next usually follows at once, and then sleep.
//
// Tasks are numbered on from loop to loop by tickets, which never repeat. So nothing is reset between loops, a loop starts
// with a write to one cache line, and a helper that is late for a loop can take no task of another.
// Threads form teams, which keep count of their own tasks, so that no cache line is fought over by all threads.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  // Runs body(0) to body(tasks - 1), one loop at a time. A thread starts on its own run of consecutive tasks,
  // so that it walks through memory in order. The body must not throw.
  template <class Body>
  void run(int tasks, const Body& body) {
    run(tasks, &body, [](const void* context, int task) { (*static_cast<const Body*>(context))(task); });
  }

  // Sends the helpers to sleep now, because another process needs the cores.
  void rest() { resting_ = true; }

  // In all loops so far that were shared out among the threads.
  int64_t shared_tasks() const { return end_; }

 private:
  using Call = void (*)(const void* context, int task);
  using Ticket = int64_t;
  struct Loop;

  static constexpr int kTeamThreads = 8;
  static constexpr int kApartBytes = 128;  // processors fetch cache lines in pairs

  struct alignas(kApartBytes) Share {
    std::atomic<Ticket> next{0};  // a ticket of an earlier loop means that none of this loop's has been taken
  };

  struct Team {
    alignas(kApartBytes) std::atomic<int> finished{0};         // of its shares' tasks in this loop
    alignas(kApartBytes) std::atomic<Ticket> taken_until{0};  // a hint, which saves thieves a look at each share
  };

  // Where the few helpers sleep that one thread wakes, since waking all would take the caller longer than many a loop.
  // It is a bare futex: a condition variable can make whoever signals it wait for a thread that is not scheduled.
  struct alignas(kApartBytes) Bed {
    template <class HasNews>
    void sleep_until(const HasNews& has_news);
    void wake();

    std::atomic<int> sleepers{0};
    std::atomic<uint32_t> calls{0};
  };

  void run(int tasks, const void* context, Call call);
  void wake_followers(int thread, const Loop& loop);
  void steer_helpers();
  void drain(int thread, const Loop& loop) noexcept;
  void drain_team(int team, int thread, const Loop& loop);
  int drain_share(int share, const Loop& loop);
  void help(int thread);
  void await_loop(int thread, Ticket seen);

  std::vector<Share> shares_;
  std::vector<Team> teams_;
  std::vector<Bed> beds_;
  std::vector<std::thread> helpers_;
  int avoided_core_ = -1;

  // The latest loop. Only a thread that holds one of its tasks may read `context_` and `call_`.
  alignas(kApartBytes) std::atomic<Ticket> first_{0};
  std::atomic<Ticket> end_{0};
  const void* context_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> resting_{true}, stopping_{false};

  alignas(kApartBytes) std::atomic<Ticket> finished_{0};  // it reaches `end_` when the loop is over
};

}  // namespace moesaic
