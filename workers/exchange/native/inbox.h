// The expert worker's end of one mailbox link. Everything that comes from the peer is checked here.
#pragma once

#include <optional>

#include "stream.h"

namespace moesaic {

// A call whose sizes, places and ids are all valid.
struct Call {
  Header header;
  std::vector<int32_t> ids;  // a private copy, since a peer could change those in shared memory after the check
  char *request, *reply;
  std::shared_ptr<Mapping> memory;  // that holds those two
  int64_t arrived_ns;
};

// Only the server's thread takes calls and answers them, one after the other.
class Inbox {
 public:
  Inbox(Terms terms, uint32_t max_rows) : terms_(std::move(terms)), max_rows_(max_rows) {}
  virtual ~Inbox() = default;

  // Whether `call` holds the next call. It stays there until `answer`. An invalid one sets `failure`.
  bool has_call();
  // The outputs of all experts below `end_expert` are written, and may be sent ahead.
  virtual void answer_partly(int end_expert) {}
  void answer(int64_t started_ns, int64_t ended_ns);

  virtual void announce_sleep(bool sleeps) {}
  virtual Stream* stream() { return nullptr; }

  Call call;
  Failure failure;

 protected:
  virtual bool receive() = 0;  // fills `call`, but for its ids and its time
  virtual void reply(Header done) = 0;
  void check_header(const Header& header) const;
  uint32_t slot_rows(int slot) const { return (max_rows_ + slot) / (slot + 1); }  // as `Payloads.buffer_sizes`

  const Terms terms_;

 private:
  void copy_ids();

  const uint32_t max_rows_;
  bool has_call_ = false;
};

// `shm`: the calls lie in one of the caller's segments. Each new segment gets a new inbox.
class SharedInbox final : public Inbox {
 public:
  SharedInbox(Terms terms, uint32_t max_rows, std::shared_ptr<Mapping> segment, uint32_t peer, int callers_bell);

  void announce_sleep(bool sleeps) override { mailboxes_->callee_sleeps = sleeps; }

 private:
  bool receive() override;
  void reply(Header done) override;
  char* payload(uint64_t offset, int64_t bytes, int64_t alignment) const;

  const std::shared_ptr<Mapping> segment_;
  const Doorbell callers_bell_;
  Board* board_;
  Mailboxes* mailboxes_;
  uint64_t calls_ = 0;
};

// `tcp`: the calls are read into buffers of this end's own.
class TcpInbox final : public Inbox, Stream::Receiver {
 public:
  TcpInbox(Terms terms, uint32_t max_rows, int socket);

  void answer_partly(int end_expert) override;
  Stream* stream() override { return &stream_; }

 private:
  struct Slot {
    std::shared_ptr<Mapping> memory;
    char* reply;
    bool is_taken = false;
    uint64_t queued_bytes = 0;  // of the stream, after the slot's last reply
  };

  bool receive() override;
  void reply(Header done) override;
  void send_rows(Header header, int end_expert);
  void on_header(const Header& header) override;
  void on_payload(const Header& header) override;

  Slot slots_[kSlots];
  std::deque<Header> arrived_;
  std::atomic<bool> has_arrivals_{false};
  std::vector<ReplyRow> order_;  // of the rows of `call`'s reply, if it goes in parts
  size_t sent_rows_ = 0;
  Stream stream_;  // last, since its thread uses the rest
};

}  // namespace moesaic
