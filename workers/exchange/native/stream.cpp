#include "stream.h"

#include <poll.h>
#include <pthread.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>

namespace moesaic {
namespace {

constexpr size_t kMostNoteBytes = 1 << 16;
constexpr size_t kMostPieces = 256;       // in one system call
constexpr size_t kMostBytes = 256 << 10;  // likewise, so that the mutex is never held for long

}  // namespace

void Failure::set(const std::string& reason, bool is_note) {
  std::lock_guard lock(mutex_);
  if (is_set_) return;
  reason_ = {reason, is_note};
  is_set_ = true;
  bell.ring();
}

std::pair<std::string, bool> Failure::get() const {
  std::lock_guard lock(mutex_);
  return reason_;
}

void sort_by_expert(const int32_t* ids, size_t count, std::vector<ReplyRow>& rows) {
  rows.clear();
  for (size_t i = 0; i < count; ++i)
    if (ids[i] >= 0) rows.push_back({ids[i], int32_t(rows.size())});
  std::stable_sort(rows.begin(), rows.end(), [](ReplyRow a, ReplyRow b) { return a.expert < b.expert; });
}

Stream::Stream(int socket, Receiver& receiver, Failure& failure)
    : socket_(Descriptor::duplicate(socket)), receiver_(receiver), failure_(failure), thread_(&Stream::run, this) {}

Stream::~Stream() {
  close();
  thread_.join();
}

void Stream::close() {
  std::lock_guard lock(mutex);
  failure_.set("the link was closed");
  is_closed_ = true;
  outgoing_.clear();
  incoming_.clear();
  wake_.ring();
}

// Sending

void Stream::queue(const Header& header, const std::string& note) {
  if (is_closed_) return;
  outgoing_.push_back({nullptr, sizeof header + note.size(), std::string(reinterpret_cast<const char*>(&header), sizeof header) + note});
  queued_bytes_ += outgoing_.back().bytes;
}

void Stream::queue(const char* data, size_t bytes) {
  if (is_closed_) return;
  outgoing_.push_back({data, bytes, {}});
  queued_bytes_ += bytes;
}

void Stream::flush() {
  if (queued_bytes_ - sent_bytes_ <= Terms::kLongBytes) write();
  assign_work();
  if (!outgoing_.empty()) wake_.ring();  // the thread may have been waiting only to read
}

void Stream::send_heartbeat() {
  std::lock_guard lock(mutex);
  if (!outgoing_.empty()) return;  // those bytes will show just as well that this end lives
  queue(Header{kAlive});
  flush();
}

void Stream::send_note(const std::string& note) {
  std::lock_guard lock(mutex);
  queue(Header{kNote, 0, 0, 0, uint32_t(note.size())}, note);
  flush();
}

bool Stream::write() {
  iovec pieces[kMostPieces];
  size_t count = 0, skipped = front_sent_, bytes = 0;
  for (auto piece = outgoing_.begin(); piece != outgoing_.end() && count < kMostPieces && bytes < kMostBytes; ++piece) {
    const size_t size = std::min(piece->bytes - skipped, kMostBytes);
    pieces[count++] = {const_cast<char*>(piece->data ? piece->data : piece->own.data()) + skipped, size};
    bytes += size;
    skipped = 0;
  }
  if (!count) return false;
  msghdr message{};
  message.msg_iov = pieces;
  message.msg_iovlen = count;
  const ssize_t sent = sendmsg(socket_.number(), &message, MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent < 0) {
    if (errno != EAGAIN && errno != EINTR) outgoing_.clear(), front_sent_ = 0;  // reading will find out why
    return false;
  }
  sent_bytes_ += sent;
  for (front_sent_ += sent; !outgoing_.empty() && front_sent_ >= outgoing_.front().bytes; outgoing_.pop_front())
    front_sent_ -= outgoing_.front().bytes;
  if (outgoing_.empty()) last_sent_ns_ = wall_clock_ns();
  return true;
}

// Receiving

void Stream::expect(char* data, size_t bytes) {
  if (bytes) incoming_.push_back({data, bytes});
}

// Payloads go straight to where they belong. The next header is asked for in the same system call.
bool Stream::read() {
  for (bool has_read = false; !failure_.is_set(); has_read = true) {
    iovec pieces[kMostPieces + 1];
    size_t count = 0, bytes = 0;
    bool is_whole = true;
    for (; count < incoming_.size() && count < kMostPieces && bytes < kMostBytes; bytes += pieces[count++].iov_len) {
      is_whole = incoming_[count].iov_len <= kMostBytes;
      pieces[count] = {incoming_[count].iov_base, std::min(incoming_[count].iov_len, kMostBytes)};
    }
    if (is_whole && count == incoming_.size()) {
      pieces[count++] = {reinterpret_cast<char*>(&arriving_) + header_bytes_, sizeof arriving_ - header_bytes_};
      bytes += sizeof arriving_ - header_bytes_;
    }
    msghdr message{};
    message.msg_iov = pieces;
    message.msg_iovlen = count;
    const ssize_t received = recvmsg(socket_.number(), &message, MSG_DONTWAIT);
    if (has_failed(received)) return has_read;
    received_bytes_ += received;
    try {
      take(received);
    } catch (const ProtocolError& error) {
      failure_.set(error.what());
    }
    if (size_t(received) < bytes || bytes >= kMostBytes || incoming_.empty()) return true;
  }
  return false;
}

bool Stream::has_failed(ssize_t result) {
  if (result == 0 || (result < 0 && (errno == ECONNRESET || errno == EPIPE))) failure_.set("its connection closed");
  else if (result < 0 && errno != EAGAIN && errno != EINTR) failure_.set(std::generic_category().message(errno));
  return result <= 0;
}

void Stream::take(size_t bytes) {
  const auto end_message = [&] {
    if (current_.kind == kNote) failure_.set(note_, true);
    else if (current_.kind != kAlive) receiver_.on_payload(current_), has_news_ = true;
  };
  while (bytes && !incoming_.empty()) {
    iovec& piece = incoming_.front();
    const size_t part = std::min(bytes, piece.iov_len);
    piece = {static_cast<char*>(piece.iov_base) + part, piece.iov_len - part};
    bytes -= part;
    if (piece.iov_len) return;
    incoming_.pop_front();
    if (incoming_.empty()) end_message();
  }
  header_bytes_ += bytes;
  if (header_bytes_ < sizeof arriving_ || failure_.is_set()) return;
  begin_message();
  if (incoming_.empty()) end_message();
}

void Stream::begin_message() {
  header_bytes_ = 0;
  current_ = arriving_;
  if (current_.kind == kNote) {
    if (current_.size > kMostNoteBytes) throw ProtocolError("the peer does not speak the link protocol");
    note_.resize(current_.size);
    expect(note_.data(), note_.size());
  } else if (current_.kind != kAlive) {
    receiver_.on_header(current_);
  }
}

// Who moves the bytes

bool Stream::pump(bool is_owner) {
  std::lock_guard lock(mutex);
  const bool has_written = write(), has_read = read();
  assign_work();
  if (has_news_ && !is_owner && owner_) owner_->ring();
  has_news_ = false;
  return has_written || has_read;
}

void Stream::expect_long_messages(bool expects) { expects_long_ = expects; }

void Stream::assign_work() {
  const bool delegates = expects_long_ || !outgoing_.empty();
  if (is_delegated_.exchange(delegates) == delegates) return;
  if (delegates) wake_.ring();
  else if (owner_) owner_->ring();
}

void Stream::run() {
  pthread_setname_np(pthread_self(), "tcp link");
  for (;;) {
    pollfd watched[] = {{wake_.number(), POLLIN, 0}, {socket_.number(), 0, 0}};
    {
      std::lock_guard lock(mutex);
      if (is_closed_) return;
      if (is_delegated_ && !failure_.is_set()) watched[1].events |= POLLIN;
      if (!outgoing_.empty()) watched[1].events |= POLLOUT;
    }
    if (poll(watched, watched[1].events ? 2 : 1, -1) <= 0) continue;
    if (watched[0].revents) wake_.clear();
    if (watched[1].revents) pump(false);
  }
}

}  // namespace moesaic
