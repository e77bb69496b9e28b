#include "inbox.h"

#include <algorithm>
#include <limits>

namespace moesaic {

bool Inbox::has_call() {
  if (failure.is_set()) return false;
  if (has_call_) return true;
  try {
    if (!receive()) return false;
    copy_ids();
  } catch (const ProtocolError& error) {
    failure.set(error.what());
    return false;
  }
  call.arrived_ns = monotonic_ns();
  return has_call_ = true;
}

void Inbox::answer(int64_t started_ns, int64_t ended_ns) {
  has_call_ = false;
  if (failure.is_set()) return;
  const Header& header = call.header;
  const uint64_t held_ns = monotonic_ns() - call.arrived_ns;
  reply({kDone, header.call, header.layer, 0, 0, header.slot, 0, 0, uint64_t(started_ns), uint64_t(ended_ns), held_ns});
}

void Inbox::check_header(const Header& header) const {
  const bool is_valid = header.kind == kCall && header.layer < terms_.layers && header.slot < kSlots &&
                        header.rows && header.rows <= slot_rows(header.slot) && header.size &&
                        header.size <= uint64_t(header.rows) * terms_.top_k;
  if (!is_valid) {
    throw ProtocolError("layer " + std::to_string(header.layer) + " with " + std::to_string(header.rows) + " rows and " +
                        std::to_string(header.size) + " pairs is not a valid call");
  }
}

void Inbox::copy_ids() {
  const auto* shared = reinterpret_cast<const int32_t*>(call.request);
  call.ids.assign(shared, shared + size_t(call.header.rows) * terms_.top_k);
  uint64_t pairs = 0;
  for (auto row = call.ids.begin(); row != call.ids.end(); row += terms_.top_k) {
    for (auto id = row; id != row + terms_.top_k; ++id) {
      if (*id == -1) continue;
      if (uint32_t(*id) >= terms_.experts)
        throw ProtocolError("an id names none of the " + std::to_string(terms_.experts) + " experts");
      if (std::find(row, id, *id) != id) throw ProtocolError("a row names one expert twice");
      ++pairs;
    }
  }
  if (pairs != call.header.size)
    throw ProtocolError(std::to_string(pairs) + " pairs came for " + std::to_string(call.header.size) + " outputs");
}

// Shared memory

SharedInbox::SharedInbox(Terms terms, uint32_t max_rows, std::shared_ptr<Mapping> segment, uint32_t peer, int callers_bell)
    : Inbox(std::move(terms), max_rows), segment_(std::move(segment)), callers_bell_(callers_bell) {
  mailboxes_ = reinterpret_cast<Mailboxes*>(payload(mailboxes_at(peer), sizeof(Mailboxes), alignof(Mailboxes)));
  board_ = reinterpret_cast<Board*>(segment_->data);
  call.memory = segment_;
}

char* SharedInbox::payload(uint64_t offset, int64_t bytes, int64_t alignment) const {
  if (bytes > segment_->size || offset > uint64_t(segment_->size - bytes) || offset % alignment)
    throw ProtocolError("a call lies outside the caller's memory");
  return segment_->data + offset;
}

bool SharedInbox::receive() {
  for (int slot = 0; slot < kSlots; ++slot) {
    const Letter& letter = mailboxes_->calls[slot];
    if (letter.flag != calls_ + 1) continue;
    ++calls_;
    const Header& header = call.header = letter.header;
    check_header(header);
    call.request = payload(header.request_at, terms_.request_bytes(header.rows), kAlignment);
    call.reply = payload(header.reply_at, terms_.reply_bytes(header), terms_.row_bytes % 4 ? 2 : 4);
    return true;
  }
  return false;
}

void SharedInbox::reply(Header done) {
  mailboxes_->replies[done.slot].put(done, calls_);
  const bool is_last = board_->unanswered[done.slot].peers.fetch_sub(1) <= 1;
  const int32_t awaited = board_->caller_awaits;
  if (awaited == Board::kAwaitsAny || (is_last && awaited == int32_t(done.slot) + 1)) callers_bell_.ring();
}

// TCP

TcpInbox::TcpInbox(Terms terms, uint32_t max_rows, int socket)
    : Inbox(std::move(terms), max_rows), stream_(socket, *this, failure) {
  for (int slot = 0; slot < kSlots; ++slot) {
    const int64_t rows = slot_rows(slot), request_bytes = terms_.request_bytes(rows);
    slots_[slot].memory = std::make_shared<Mapping>(request_bytes + rows * terms_.top_k * terms_.row_bytes);
    slots_[slot].reply = slots_[slot].memory->data + request_bytes;
  }
}

void TcpInbox::on_header(const Header& header) {
  check_header(header);
  Slot& slot = slots_[header.slot];
  if (slot.is_taken || stream_.sent_bytes() < slot.queued_bytes)
    throw ProtocolError("a call came before the last one in its buffers was answered");
  slot.is_taken = true;
  stream_.expect(slot.memory->data, terms_.request_bytes(header.rows));
  // Long calls come in runs, and the next micro-batch should arrive while this one is computed.
  stream_.expect_long_messages(terms_.reply_bytes(header) > Terms::kLongBytes);
}

void TcpInbox::on_payload(const Header& header) {
  arrived_.push_back(header);
  has_arrivals_ = true;
}

bool TcpInbox::receive() {
  if (!has_arrivals_) return false;
  std::lock_guard lock(stream_.mutex);
  call.header = arrived_.front();
  arrived_.pop_front();
  has_arrivals_ = !arrived_.empty();
  const Slot& slot = slots_[call.header.slot];
  call.request = slot.memory->data;
  call.reply = slot.reply;
  call.memory = slot.memory;
  order_.clear();
  sent_rows_ = 0;
  return true;
}

void TcpInbox::answer_partly(int end_expert) {
  if (terms_.replies_in_parts(call.header) && !failure.is_set())
    send_rows({kPart, call.header.call, call.header.layer, 0, 0, call.header.slot}, end_expert);
}

void TcpInbox::reply(Header done) { send_rows(done, std::numeric_limits<int>::max()); }

void TcpInbox::send_rows(Header header, int end_expert) {
  const bool is_in_parts = terms_.replies_in_parts(call.header);
  if (is_in_parts && order_.empty()) sort_by_expert(call.ids.data(), call.ids.size(), order_);
  const auto first = order_.begin() + sent_rows_;
  const auto last = std::partition_point(first, order_.end(), [&](ReplyRow row) { return row.expert < end_expert; });
  header.size = is_in_parts ? last - first : terms_.reply_rows(call.header.rows, call.header.size);
  if (header.kind == kPart && !header.size) return;
  sent_rows_ += last - first;

  std::lock_guard lock(stream_.mutex);
  stream_.queue(header);
  if (!is_in_parts) stream_.queue(call.reply, terms_.reply_bytes(call.header));
  for (auto row = first; row != last; ++row) stream_.queue(call.reply + row->row * terms_.row_bytes, terms_.row_bytes);
  if (header.kind == kDone) {
    slots_[header.slot].is_taken = false;
    slots_[header.slot].queued_bytes = stream_.queued_bytes();
  }
  stream_.flush();
}

}  // namespace moesaic
