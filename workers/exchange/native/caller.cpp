#include "caller.h"

#include <algorithm>

namespace moesaic {

void Channel::lose(const std::string& reason) {
  if (Stream* own = stream()) own->close();
  std::lock_guard lock(mutex_);
  if (is_lost_) return;
  reason_ = reason;
  is_lost_ = true;
  if (bell_) bell_->ring();
}

// Shared memory

void SharedChannel::join(Mailboxes* mailboxes, const std::shared_ptr<const Doorbell>&) {
  mailboxes_ = mailboxes;
  calls_ = 0;
  std::fill_n(numbers_, kSlots, 0);
}

void SharedChannel::put(Call call) {
  const int slot = call.header.slot;
  call.header.call = numbers_[slot] = ++calls_;
  mailboxes_->calls[slot].put(call.header, calls_);
  if (mailboxes_->callee_sleeps) peers_bell_.ring();
}

CallTimes SharedChannel::times(int slot) {
  const Header& done = mailboxes_->replies[slot].header;
  return {0, 0, int64_t(done.started_ns), int64_t(done.ended_ns), 0, 0, int64_t(done.held_ns)};
}

// TCP

void TcpChannel::join(Mailboxes*, const std::shared_ptr<const Doorbell>& bell) {
  std::lock_guard lock(stream_.mutex);
  stream_.set_owner(bell);
}

void TcpChannel::put(Call call) {
  std::lock_guard lock(stream_.mutex);
  Header& header = call.header;
  Open& open = open_[header.slot];
  header.call = ++calls_;
  header.request_at = header.reply_at = 0;
  open.call = call;
  open.rows_left = terms_.reply_rows(header.rows, header.size);
  open.times = {wall_clock_ns()};
  open.is_answered = false;
  open.order.clear();
  if (terms_.replies_in_parts(header))
    sort_by_expert(reinterpret_cast<const int32_t*>(call.request), size_t(header.rows) * terms_.top_k, open.order);
  stream_.queue(header);
  stream_.queue(call.request, terms_.request_bytes(header.rows));
  open.queued_bytes = stream_.queued_bytes();
  note_long_replies();
  stream_.flush();
}

void TcpChannel::on_header(const Header& header) {
  if ((header.kind != kPart && header.kind != kDone) || header.slot >= kSlots)
    throw ProtocolError("the peer does not speak the link protocol");
  Open& open = open_[header.slot];
  if (open.is_answered || header.call != open.call.header.call || stream_.sent_bytes() < open.queued_bytes)
    throw ProtocolError("it answered a call that was not made");
  if (header.kind == kDone ? header.size != open.rows_left : header.size > open.rows_left || open.order.empty())
    throw ProtocolError("its reply has the wrong number of rows");
  if (!open.times.receiving_ns) open.times.receiving_ns = wall_clock_ns();
  if (open.order.empty()) stream_.expect(open.call.reply, header.size * terms_.row_bytes);
  for (int64_t i = 0; i < header.size && !open.order.empty(); ++i)
    stream_.expect(open.call.reply + (open.order.end() - open.rows_left)[i].row * terms_.row_bytes, terms_.row_bytes);
  open.rows_left -= header.size;
}

void TcpChannel::on_payload(const Header& header) {
  if (header.kind != kDone) return;
  CallTimes& times = open_[header.slot].times;
  times.sent_ns = std::clamp(stream_.last_sent_ns(), times.put_ns, std::max(times.put_ns, times.receiving_ns));
  times.started_ns = header.started_ns;
  times.ended_ns = header.ended_ns;
  times.received_ns = wall_clock_ns();
  times.held_ns = std::min<uint64_t>(header.held_ns, std::max<int64_t>(times.received_ns - times.put_ns, 0));
  open_[header.slot].is_answered = true;
  note_long_replies();
}

void TcpChannel::note_long_replies() {
  stream_.expect_long_messages(std::any_of(open_, open_ + kSlots, [&](const Open& open) {
    return !open.is_answered && terms_.reply_bytes(open.call.header) > Terms::kLongBytes;
  }));
}

// All peers together

Caller::Caller(Terms terms, char* memory, std::vector<Slot> slots, std::vector<std::shared_ptr<Channel>> channels)
    : terms_(std::move(terms)), memory_(memory), slots_(std::move(slots)), channels_(std::move(channels)) {
  for (size_t peer = 0; peer < channels_.size(); ++peer) {
    Channel* channel = channels_[peer].get();
    if (!channel) continue;
    if (!channel->stream()) board_ = reinterpret_cast<Board*>(memory);
    channel->join(channel->stream() ? nullptr : reinterpret_cast<Mailboxes*>(memory + mailboxes_at(peer)), waiter_.bell);
    std::lock_guard lock(channel->mutex_);
    channel->bell_ = waiter_.bell;
  }
}

void Caller::put(int slot, int layer, const int32_t* counts) {
  std::vector<int>& called = called_[slot];
  called.clear();
  if (const Channel* lost = lost_channel(slot)) throw LinkLost(lost->reason_);
  int sharing = 0;
  for (size_t peer = 0; peer < channels_.size(); ++peer) {
    if (!channels_[peer] || !counts[2 * peer + 1]) continue;
    if (channels_[peer]->is_lost_) throw LinkLost(channels_[peer]->reason_);
    if (!channels_[peer]->stream()) ++sharing;
  }
  if (sharing) board_->unanswered[slot].peers += sharing;
  uint64_t reply_at = slots_[slot].replies;
  for (size_t peer = 0; peer < channels_.size(); ++peer) {
    const uint32_t rows = counts[2 * peer], pairs = counts[2 * peer + 1];
    if (!pairs) continue;
    const uint64_t request_at = slots_[slot].requests[peer];
    const Header header{kCall, 0, uint32_t(layer), rows, pairs, uint32_t(slot), request_at, reply_at};
    if (channels_[peer]) {
      called.push_back(peer);
      channels_[peer]->put({header, memory_ + request_at, memory_ + reply_at});
    }
    reply_at += terms_.reply_bytes(header);
  }
}

void Caller::wait(int slot) {
  const int64_t started_ns = monotonic_ns();
  int64_t held_ns = 0;
  // The last to be called tends to answer last, so one sleep usually covers all.
  for (auto peer = called_[slot].rbegin(); peer != called_[slot].rend(); ++peer) {
    await(slot, *peer, false);
    if (!channels_[*peer]->is_answered(slot)) throw LinkLost(lost_channel(slot)->reason_);
    held_ns = std::max(held_ns, channels_[*peer]->times(slot).held_ns);
  }
  moved_ns = monotonic_ns();
  waited_ns += moved_ns - started_ns;
  experts_ns += held_ns;
}

void Caller::drain() {
  for (int slot = 0; slot < kSlots; ++slot) {
    for (const int peer : called_[slot]) await(slot, peer, true);
    called_[slot].clear();
  }
}

// While draining, only this peer's own loss ends the wait. The count on the board may then never reach 0.
void Caller::await(int slot, int peer, bool is_draining) {
  Channel& channel = *channels_[peer];
  watched_.clear();
  if (channel.stream() && !channel.is_answered(slot)) {
    watched_.push_back(channel.stream());
    if (peer != called_[slot].back() && channel.stream()->owners_socket() >= 0) channel.stream()->pump(true);
  }
  waiter_.wait(
      watched_, kNever,
      [&] { return channel.is_answered(slot) || (is_draining ? channel.is_lost_.load() : lost_channel(slot) != nullptr); },
      [&](bool sleeps) {
        if (!channel.stream()) board_->caller_awaits = !sleeps ? Board::kAwake : is_draining ? Board::kAwaitsAny : slot + 1;
      });
}

// A peer in shared memory counts even if it has no call. It may have stopped between its last reply and counting that on
// the board, and then no other peer would ever be the last to answer.
const Channel* Caller::lost_channel(int slot) const {
  for (const auto& channel : channels_)
    if (channel && channel->is_lost_ && !channel->stream()) return channel.get();
  for (const int peer : called_[slot])
    if (channels_[peer]->is_lost_) return channels_[peer].get();
  return nullptr;
}

std::vector<std::pair<int, CallTimes>> Caller::times(int slot) const {
  std::vector<std::pair<int, CallTimes>> all;
  for (const int peer : called_[slot]) all.emplace_back(peer, channels_[peer]->times(slot));
  return all;
}

}  // namespace moesaic
