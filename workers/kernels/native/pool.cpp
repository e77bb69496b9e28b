#include "pool.h"

#include <pthread.h>
#include <sched.h>

#include <chrono>

namespace moesaic {

// Long enough to bridge the Python between two kernels.
constexpr auto kSpinTime = std::chrono::microseconds(300);
constexpr size_t kMostSteeredHelpers = 3;

Pool::Pool(int threads) : shares_(threads) {
  for (int thread = 1; thread < threads; ++thread) helpers_.emplace_back(&Pool::help, this, thread);
}

Pool::~Pool() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
    ++loops_;
  }
  wake_.notify_all();
  for (auto& helper : helpers_) helper.join();
}

void Pool::run(int tasks, const void* context, Call call) {
  if (tasks == 1 || helpers_.empty()) {
    for (int task = 0; task < tasks; ++task) call(context, task);
    return;
  }
  const int64_t threads = shares_.size();
  for (int64_t thread = 0; thread < threads; ++thread) {
    shares_[thread].next.store(tasks * thread / threads, std::memory_order_relaxed);
    shares_[thread].end = tasks * (thread + 1) / threads;
  }
  context_ = context;
  call_ = call;
  resting_ = false;
  open_ = true;
  ++loops_;
  if (sleepers_ > 0) {
    steer_helpers();
    { std::lock_guard lock(mutex_); }  // a helper is now either waiting, or yet to check `loops_`
    wake_.notify_all();
  }
  drain(0);
  open_ = false;
  while (inside_ > 0) std::this_thread::yield();
}

// With no core idle at the moment, Linux wakes a helper on the caller's core, and leaves it queued there when another
// falls free. So a small pool keeps its helpers off that core. A large one has cores to spare.
void Pool::steer_helpers() {
#ifdef __linux__
  const int core = sched_getcpu();
  if (core == avoided_core_ || helpers_.size() > kMostSteeredHelpers) return;
  avoided_core_ = core;
  cpu_set_t others;
  if (sched_getaffinity(0, sizeof others, &others) != 0 || CPU_COUNT(&others) < 2) return;
  CPU_CLR(core, &others);
  for (auto& helper : helpers_) pthread_setaffinity_np(helper.native_handle(), sizeof others, &others);
#endif
}

void Pool::drain(int thread) {
  for (size_t i = 0; i < shares_.size(); ++i) {
    Share& share = shares_[(thread + i) % shares_.size()];
    for (int task; (task = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;) call_(context_, task);
  }
}

void Pool::help(int thread) {
  for (uint64_t seen = 0;;) {
    await_loop(seen);
    seen = loops_;
    if (stopping_) return;
    ++inside_;
    if (open_) drain(thread);
    --inside_;
  }
}

void Pool::await_loop(uint64_t seen) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (!resting_ && std::chrono::steady_clock::now() < deadline) {
    if (loops_ != seen) return;
    std::this_thread::yield();
  }
  std::unique_lock lock(mutex_);
  ++sleepers_;
  wake_.wait(lock, [&] { return loops_ != seen; });
  --sleepers_;
}

}  // namespace moesaic
