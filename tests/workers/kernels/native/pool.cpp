// The thread pool's tests. Its argument names one. Tasks write plain memory, so a sanitizer sees any missing order.
#include "pool.h"

#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <random>
#include <string>

#define CHECK(condition) \
  ((condition) ? void() : (std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), std::abort()))

using moesaic::Pool;

namespace {

constexpr int kThreadCounts[] = {1, 2, 3, 8, 9, 17, 64, 100};  // around the sizes of a team and of a bed

template <class Condition>
void await(const Condition& is_true) {
  while (!is_true()) std::this_thread::yield();
}

void run_and_check(Pool& pool, int tasks, int yield_every = 1 << 30) {
  std::vector<int> runs(tasks);
  pool.run(tasks, [&](int task) {
    if (task % yield_every == yield_every - 1) std::this_thread::yield();  // lets others in, however few cores there are
    ++runs.at(task);
  });
  CHECK(std::count(runs.begin(), runs.end(), 1) == tasks);
}

// It returns only if every thread holds a task at the same time.
void gather(Pool& pool, int threads) {
  std::atomic<int> arrived{0};
  pool.run(threads, [&](int) {
    ++arrived;
    await([&] { return arrived == threads; });
  });
}

std::vector<int> other_threads() {
  std::vector<int> ids;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/task"))
    if (const int id = std::stoi(entry.path().filename()); id != gettid()) ids.push_back(id);
  return ids;
}

bool are_others_asleep() {
  const std::vector<int> ids = other_threads();
  return std::all_of(ids.begin(), ids.end(), [](int id) {
    std::string stat;
    std::getline(std::ifstream("/proc/self/task/" + std::to_string(id) + "/stat"), stat);
    return stat.find(") S ") != std::string::npos;
  });
}

void each_task_runs_once() {
  std::mt19937 random(0);
  for (const int threads : kThreadCounts) {
    Pool pool(threads);
    for (int loop = 0; loop < 20 + 2000 / threads; ++loop) {
      run_and_check(pool, random() % (loop % 2 ? 12 : 3 * threads + 2), 1 + random() % 40);
      if (random() % 8 == 0) pool.rest();
    }
  }
}

void sleeping_helpers_all_wake() {
  for (const int threads : kThreadCounts) {
    Pool pool(threads);
    for (int round = 0; round < 4; ++round) {
      if (round % 2) pool.rest();
      await(are_others_asleep);  // with or without being told to
      run_and_check(pool, 3);
      gather(pool, threads);
    }
  }
}

std::atomic<int> frozen{0};
std::atomic<bool> may_thaw{false};

// A helper that is frozen between two loops stands for one that the system does not schedule.
void frozen_helpers_hold_nobody_up() {
  struct sigaction freeze = {};
  freeze.sa_handler = [](int) {
    ++frozen;
    while (!may_thaw) usleep(1000);
    --frozen;
  };
  sigaction(SIGUSR1, &freeze, nullptr);
  for (const int threads : {2, 64}) {
    Pool pool(threads);
    gather(pool, threads);
    await(are_others_asleep);
    may_thaw = false;
    for (const int id : other_threads()) tgkill(getpid(), id, SIGUSR1);
    await([&] { return frozen == threads - 1; });
    for (int tasks = 0; tasks < 200; ++tasks) run_and_check(pool, tasks);
    may_thaw = true;
    for (int tasks = 200; frozen; tasks = tasks % 200 + 2) run_and_check(pool, tasks, 5);
    gather(pool, threads);
  }
}

}  // namespace

int main(int count, char** arguments) {
  const std::map<std::string, void (*)()> tests = {
      {"each_task_runs_once", each_task_runs_once},
      {"sleeping_helpers_all_wake", sleeping_helpers_all_wake},
      {"frozen_helpers_hold_nobody_up", frozen_helpers_hold_nobody_up},
  };
  CHECK(count == 2);
  tests.at(arguments[1])();
}
