// An expert worker's loop over its inboxes: pick the calls of one layer, run them as one pass, and reply.
#pragma once

#include "../../kernels/native/kernels.h"
#include "inbox.h"
#include "merge_policy.h"
#include "waiter.h"

namespace moesaic {

class Server {
 public:
  // The experts of one layer, as `interface.ExpertTable` has them.
  struct Table {
    ExpertFormat format;
    const void* blobs;
    const int32_t* slots;
  };

  // Of the passes that ran here, and not in Python.
  struct Totals {
    int64_t pairs = 0, expert_passes = 0, busy_ns = 0;
    int64_t pass_started_ns = 0;  // by the monotonic clock, or 0 between passes
  };

  Server(Terms terms, bool merges);

  // Answers calls until some need Python, because they are compact or name an expert that no table has, and returns
  // their inboxes. The next `serve` sends their replies, except where Python has set a failure. After `stop` it
  // returns nothing. Only one thread may call this; any thread may call the rest.
  std::vector<std::shared_ptr<Inbox>> serve();
  void stop();

  void add(std::shared_ptr<Inbox> inbox);
  void remove(const std::shared_ptr<Inbox>& inbox);
  // With no tables, every call goes to Python. When this returns, no pass uses the old ones.
  void use_experts(Kernels* kernels, std::vector<Table> tables);

  // From now on, calls are answered with whatever their buffers hold. That leaves only the cost of the exchange itself.
  void compute_nothing() { computes_ = false; }

  // A pass holds this lock. Whoever else wants the kernels gets them after the pass that is running.
  void lock();
  void unlock() { pass_mutex_.unlock(); }

  Totals totals() const;
  std::vector<int64_t> take_rows();  // of each layer's experts, since the last time
  int bell() const { return waiter_.bell->number(); }

  MergePolicy policy;

 private:
  struct Link {
    std::shared_ptr<Inbox> inbox;
    uint64_t id;
    bool is_waiting;  // whether `waiting_` has its call
  };

  bool collect();
  void follow_changes();
  void choose_pass();
  bool run_natively();
  bool holds_all(const Table& table) const;
  void finish_pass();

  const Terms terms_;
  const bool merges_;
  Waiter waiter_;

  mutable std::mutex mutex_;  // for the next four
  std::vector<Link> wanted_;
  uint64_t next_id_ = 0;
  Totals totals_;
  std::vector<int64_t> rows_;
  std::atomic<bool> has_changes_{false}, is_stopped_{false}, computes_{true};

  std::mutex turn_mutex_, pass_mutex_;  // the second is for the next two
  Kernels* kernels_ = nullptr;
  std::vector<Table> tables_;

  // These belong to the serving thread.
  std::vector<Link> links_;
  std::vector<Stream*> streams_;
  std::vector<WaitingCall> waiting_, passing_;
  std::vector<std::shared_ptr<Inbox>> pass_;  // the inboxes of `passing_`
  std::vector<ExpertRows> batches_;
  int64_t started_ns_ = 0, started_wall_ns_ = 0;
};

}  // namespace moesaic
