#include "pool.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

namespace moesaic {
namespace {

// Long enough to bridge the Python between two kernels.
constexpr auto kSpinTime = std::chrono::microseconds(300);
constexpr int kLooksBetweenYields = 64;  // a few microseconds
constexpr int kFollowers = 8;            // thread t wakes the threads from t * kFollowers + 1 on
constexpr size_t kMostSteeredHelpers = 3;

// Watches for a moment without entering the kernel. If that was in vain, it offers its core to other processes.
template <class IsReady>
bool spin(const IsReady& is_ready) {
  for (int look = 0; look < kLooksBetweenYields; ++look) {
    if (is_ready()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

// A loop with fewer tasks than threads has a share for each task, and the other threads stay out of it.
struct Pool::Loop {
  Loop(Ticket first, Ticket end, int threads) : first(first), tasks(end - first), shares(std::clamp<Ticket>(tasks, 0, threads)) {}
  Ticket start_of(int share) const { return first + tasks * share / shares; }

  const Ticket first, tasks;
  const int shares;
};

template <class HasNews>
void Pool::Bed::sleep_until(const HasNews& has_news) {
  ++sleepers;
  for (uint32_t seen = calls; !has_news(); seen = calls) syscall(SYS_futex, &calls, FUTEX_WAIT_PRIVATE, seen, nullptr);
  --sleepers;
}

void Pool::Bed::wake() {
  ++calls;
  syscall(SYS_futex, &calls, FUTEX_WAKE_PRIVATE, kFollowers);
}

Pool::Pool(int threads) : shares_(threads), teams_(threads / kTeamThreads + 1), beds_(threads / kFollowers + 1) {
  for (int thread = 1; thread < threads; ++thread) helpers_.emplace_back(&Pool::help, this, thread);
}

Pool::~Pool() {
  stopping_ = true;
  for (Bed& bed : beds_) bed.wake();
  for (auto& helper : helpers_) helper.join();
}

void Pool::run(int tasks, const void* context, Call call) {
  if (tasks <= 1 || helpers_.empty()) {
    for (int task = 0; task < tasks; ++task) call(context, task);
    return;
  }
  const Ticket first = end_.load(std::memory_order_relaxed), end = first + tasks;
  context_ = context;
  call_ = call;
  resting_.store(false, std::memory_order_relaxed);
  first_.store(first, std::memory_order_relaxed);
  end_ = end;
  const Loop loop(first, end, shares_.size());
  wake_followers(0, loop);
  drain(0, loop);
  while (!spin([&] { return finished_.load(std::memory_order_acquire) == end; })) continue;
}

void Pool::wake_followers(int thread, const Loop& loop) {
  if (thread * kFollowers + 1 >= loop.shares || beds_[thread].sleepers == 0) return;
  if (thread == 0) steer_helpers();
  beds_[thread].wake();
}

// With no core idle at the moment, Linux wakes a helper on the caller's core, and leaves it queued there when another
// falls free. So a small pool keeps its helpers off that core. A large one has cores to spare.
void Pool::steer_helpers() {
  const int core = sched_getcpu();
  if (core == avoided_core_ || helpers_.size() > kMostSteeredHelpers) return;
  avoided_core_ = core;
  cpu_set_t others;
  if (sched_getaffinity(0, sizeof others, &others) != 0 || CPU_COUNT(&others) < 2) return;
  CPU_CLR(core, &others);
  for (auto& helper : helpers_) pthread_setaffinity_np(helper.native_handle(), sizeof others, &others);
}

// Returns once every task has been taken.
void Pool::drain(int thread, const Loop& loop) noexcept {
  const int teams = (loop.shares + kTeamThreads - 1) / kTeamThreads;
  for (int i = 0; i < teams; ++i) drain_team((thread / kTeamThreads + i) % teams, thread, loop);
}

void Pool::drain_team(int number, int thread, const Loop& loop) {
  Team& team = teams_[number];
  const int first_share = number * kTeamThreads, shares = std::min(kTeamThreads, loop.shares - first_share);
  const Ticket end = loop.start_of(first_share + shares), tasks = end - loop.start_of(first_share);
  const bool is_only_team = shares == loop.shares;
  if (thread / kTeamThreads != number && team.taken_until.load(std::memory_order_relaxed) >= end) return;

  int ran = 0;
  for (int i = 0; i < shares; ++i) ran += drain_share(first_share + (thread % kTeamThreads + i) % shares, loop);
  if (is_only_team) {
    if (ran) finished_.fetch_add(ran, std::memory_order_release);
    return;
  }
  if (team.taken_until.load(std::memory_order_relaxed) < end) team.taken_until.store(end, std::memory_order_relaxed);
  if (ran && team.finished.fetch_add(ran, std::memory_order_acq_rel) + ran == tasks) {
    team.finished.store(0, std::memory_order_relaxed);
    finished_.fetch_add(tasks, std::memory_order_release);
  }
}

// Returns how many tasks it has run. It only reads a share that is empty.
int Pool::drain_share(int share, const Loop& loop) {
  std::atomic<Ticket>& next = shares_[share].next;
  const Ticket start = loop.start_of(share), end = loop.start_of(share + 1);
  int ran = 0;
  for (Ticket seen = next.load(std::memory_order_relaxed); seen < end;) {
    const Ticket ticket = std::max(seen, start);
    if (!next.compare_exchange_weak(seen, ticket + 1, std::memory_order_relaxed)) continue;
    call_(context_, ticket - loop.first);
    ++ran;
    seen = ticket + 1;
  }
  return ran;
}

void Pool::help(int thread) {
  for (Ticket end = 0;;) {
    await_loop(thread, end);
    if (stopping_) return;
    end = end_;
    // If yet another loop has begun, `first_` is at least `end`, and this one has no shares.
    const Loop loop(first_.load(std::memory_order_relaxed), end, shares_.size());
    wake_followers(thread, loop);
    if (thread < loop.shares) drain(thread, loop);
  }
}

void Pool::await_loop(int thread, Ticket seen) {
  const auto has_news = [&] { return end_ != seen || stopping_; };
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!spin([&] { return has_news() || resting_; }) && std::chrono::steady_clock::now() < deadline) continue;
  if (!has_news()) beds_[(thread - 1) / kFollowers].sleep_until(has_news);
}

}  // namespace moesaic
