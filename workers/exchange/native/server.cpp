#include "server.h"

namespace moesaic {
namespace {

constexpr int64_t kLeastPartBytes = 16 << 10;
constexpr int kMostParts = 16;

double seconds(int64_t ns) { return ns / 1e9; }

}  // namespace

Server::Server(Terms terms, bool merges)
    : policy(terms.layers), terms_(std::move(terms)), merges_(merges), rows_(size_t(terms_.layers) * terms_.experts) {}

// The serving thread

std::vector<std::shared_ptr<Inbox>> Server::serve() {
  for (;;) {
    finish_pass();
    choose_pass();
    if (pass_.empty() || !run_natively()) return pass_;
  }
}

// Fills `pass_`, unless the server is stopped.
void Server::choose_pass() {
  for (int64_t deadline_ns = kNever; pass_.empty();) {
    bool has_news = !waiting_.empty() && deadline_ns == kNever;  // calls that are left over from the last choice
    waiter_.look(streams_);  // or calls that need no looking for would keep those in sockets waiting
    waiter_.wait(
        streams_, deadline_ns, [&] { return has_news = collect() || has_news || has_changes_; },
        [&](bool sleeps) {
          for (const Link& link : links_) link.inbox->announce_sleep(sleeps);
        });
    if (has_changes_) follow_changes();
    if (is_stopped_) return;
    deadline_ns = kNever;
    if (waiting_.empty()) continue;
    const int64_t now_ns = monotonic_ns();
    const auto [layer, wait_s] = merges_ ? policy.choose(waiting_, seconds(now_ns)) : MergePolicy::Decision{waiting_[0].layer};
    deadline_ns = now_ns + int64_t(wait_s * 1e9) + 1;
    for (auto call = waiting_.begin(); call != waiting_.end() && layer && (merges_ || pass_.empty());) {
      if (call->layer != *layer) {
        ++call;
        continue;
      }
      Link& link = *std::find_if(links_.begin(), links_.end(), [&](const Link& own) { return own.id == call->caller; });
      link.is_waiting = false;
      pass_.push_back(link.inbox);
      passing_.push_back(*call);
      call = waiting_.erase(call);
    }
  }
  started_ns_ = monotonic_ns();
  started_wall_ns_ = wall_clock_ns();
}

// Adds new calls to `waiting_`, and returns whether there were any.
bool Server::collect() {
  const size_t before = waiting_.size();
  for (Link& link : links_) {
    if (link.is_waiting || !link.inbox->has_call()) continue;
    const Call& call = link.inbox->call;
    link.is_waiting = true;
    waiting_.push_back({link.id, int(call.header.layer), call.header.size, seconds(call.arrived_ns)});
    policy.arrived(waiting_.back());
  }
  return waiting_.size() > before;
}

void Server::follow_changes() {
  std::vector<Link> links;
  {
    std::lock_guard lock(mutex_);
    has_changes_ = is_stopped_.load();
    links = wanted_;
  }
  std::vector<WaitingCall> waiting;
  for (const WaitingCall& call : waiting_) {
    const auto link = std::find_if(links.begin(), links.end(), [&](const Link& own) { return own.id == call.caller; });
    if (link == links.end()) continue;
    link->is_waiting = true;
    waiting.push_back(call);
  }
  waiting_ = std::move(waiting);
  links_ = std::move(links);
  streams_.clear();
  for (const Link& link : links_)
    if (Stream* stream = link.inbox->stream()) streams_.push_back(stream);
}

bool Server::run_natively() {
  if (!computes_) return true;
  std::lock_guard lock(*this);
  const int layer = passing_[0].layer;
  if (tables_.empty() || !terms_.is_exact || !holds_all(tables_[layer])) return false;
  const Table& table = tables_[layer];
  batches_.clear();
  int64_t pairs = 0, streamed_bytes = 0;
  for (const auto& inbox : pass_) {
    const Call& call = inbox->call;
    const char* rows = call.request + Terms::aligned(call.ids.size() * sizeof(int32_t));
    batches_.push_back({rows, int(call.header.rows), call.ids.data(), call.reply, int(call.header.size)});
    pairs += call.header.size;
    if (inbox->stream() && terms_.replies_in_parts(call.header)) streamed_bytes += terms_.reply_bytes(call.header);
  }
  {
    std::lock_guard totals(mutex_);
    totals_.pass_started_ns = started_ns_;
    for (const auto& inbox : pass_)
      for (const int32_t id : inbox->call.ids)
        if (id >= 0) ++rows_[size_t(layer) * terms_.experts + id];
  }
  const int parts = std::clamp<int64_t>(streamed_bytes / kLeastPartBytes, 1, kMostParts);
  int used = 0;
  try {
    used = kernels_->experts_in_parts(table.format, batches_, terms_.top_k, table.blobs, table.slots, terms_.experts, parts,
                                      [&](int end_expert) {
                                        for (const auto& inbox : pass_) inbox->answer_partly(end_expert);
                                      });
  } catch (const std::exception& error) {  // only for lack of memory, since the calls were checked
    for (const auto& inbox : pass_) inbox->failure.set(error.what());
  }
  kernels_->rest();
  std::lock_guard totals(mutex_);
  totals_ = {totals_.pairs + pairs, totals_.expert_passes + used, totals_.busy_ns + monotonic_ns() - started_ns_, 0};
  return true;
}

bool Server::holds_all(const Table& table) const {
  for (const auto& inbox : pass_)
    for (const int32_t id : inbox->call.ids)
      if (id >= 0 && table.slots[id] < 0) return false;
  return true;
}

void Server::finish_pass() {
  if (pass_.empty()) return;
  const int64_t ended_ns = monotonic_ns();
  for (const auto& inbox : pass_) inbox->answer(started_wall_ns_, started_wall_ns_ + ended_ns - started_ns_);
  policy.served(passing_, seconds(started_ns_), seconds(ended_ns));
  pass_.clear();
  passing_.clear();
}

// Other threads

void Server::stop() {
  std::lock_guard lock(mutex_);
  wanted_.clear();
  is_stopped_ = has_changes_ = true;
  waiter_.bell->ring();
}

void Server::add(std::shared_ptr<Inbox> inbox) {
  if (Stream* stream = inbox->stream()) {
    std::lock_guard lock(stream->mutex);
    stream->set_owner(waiter_.bell);
  }
  std::lock_guard lock(mutex_);
  if (!is_stopped_) wanted_.push_back({std::move(inbox), next_id_++, false});
  has_changes_ = true;
  waiter_.bell->ring();
}

void Server::remove(const std::shared_ptr<Inbox>& inbox) {
  if (Stream* stream = inbox->stream()) stream->close();
  std::lock_guard lock(mutex_);
  wanted_.erase(std::remove_if(wanted_.begin(), wanted_.end(), [&](const Link& link) { return link.inbox == inbox; }),
                wanted_.end());
  has_changes_ = true;
  waiter_.bell->ring();
}

void Server::use_experts(Kernels* kernels, std::vector<Table> tables) {
  if (!tables.empty() && tables.size() != terms_.layers) throw std::invalid_argument("each layer needs a table");
  std::lock_guard lock(*this);
  kernels_ = kernels;
  tables_ = std::move(tables);
}

// A mutex is not fair, and a busy server would take it back at once. So whoever waits for it holds the turn.
void Server::lock() {
  std::lock_guard turn(turn_mutex_);
  pass_mutex_.lock();
}

Server::Totals Server::totals() const {
  std::lock_guard lock(mutex_);
  return totals_;
}

std::vector<int64_t> Server::take_rows() {
  std::vector<int64_t> rows(size_t(terms_.layers) * terms_.experts);
  std::lock_guard lock(mutex_);
  rows.swap(rows_);
  return rows;
}

}  // namespace moesaic
