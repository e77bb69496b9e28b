// The attention worker's side of the mailboxes: `put` sends a layer's calls, and `wait` waits for their replies.
#pragma once

#include "waiter.h"

namespace moesaic {

// A link was lost before it had answered. The step is void.
struct LinkLost : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// When the parts of one call happened, by the wall clock. A link in shared memory has no transfers.
struct CallTimes {
  int64_t put_ns, sent_ns, started_ns, ended_ns, receiving_ns, received_ns, held_ns;
};

// The way to one expert worker. It lasts as long as the link, through any number of `Caller`s.
class Channel {
 public:
  virtual ~Channel() = default;

  // For the link's watcher, on any thread. It ends every wait for this peer.
  void lose(const std::string& reason);

 protected:
  friend class Caller;

  struct Call {
    Header header;
    const char* request;
    char* reply;
  };

  virtual void join(Mailboxes* mailboxes, const std::shared_ptr<const Doorbell>& bell) = 0;
  virtual void put(Call call) = 0;
  virtual bool is_answered(int slot) const = 0;
  virtual CallTimes times(int slot) = 0;  // of an answered call
  virtual Stream* stream() { return nullptr; }

 private:
  std::mutex mutex_;
  std::shared_ptr<const Doorbell> bell_;
  std::atomic<bool> is_lost_{false};
  std::string reason_;  // it does not change once `is_lost_` is set
};

// `shm`: the peer reads the request and writes the reply where they lie.
class SharedChannel final : public Channel {
 public:
  explicit SharedChannel(int peers_bell) : peers_bell_(peers_bell) {}

 private:
  void join(Mailboxes* mailboxes, const std::shared_ptr<const Doorbell>& bell) override;
  void put(Call call) override;
  bool is_answered(int slot) const override { return mailboxes_->replies[slot].flag == numbers_[slot]; }
  CallTimes times(int slot) override;

  const Doorbell peers_bell_;
  Mailboxes* mailboxes_ = nullptr;
  uint64_t calls_ = 0, numbers_[kSlots] = {};
};

// `tcp`: the request and the reply cross a socket.
class TcpChannel final : public Channel, Stream::Receiver {
 public:
  TcpChannel(int socket, Terms terms) : terms_(std::move(terms)), stream_(socket, *this, failure) {}

  Stream* stream() override { return &stream_; }
  Failure failure;

 private:
  struct Open {
    Call call;
    std::vector<ReplyRow> order;  // of a reply that comes in parts
    int64_t rows_left = 0;
    uint64_t queued_bytes = 0;  // of the stream, after the request
    CallTimes times{};
    std::atomic<bool> is_answered{true};
  };

  void join(Mailboxes* mailboxes, const std::shared_ptr<const Doorbell>& bell) override;
  void put(Call call) override;
  bool is_answered(int slot) const override { return open_[slot].is_answered; }
  CallTimes times(int slot) override { return open_[slot].times; }
  void on_header(const Header& header) override;
  void on_payload(const Header& header) override;
  void note_long_replies();

  const Terms terms_;
  uint32_t calls_ = 0;
  Open open_[kSlots];
  Stream stream_;  // last, since its thread uses the rest
};

// The calls in one set of buffers. One thread at a time may use it.
class Caller {
 public:
  // Where one micro-batch's payloads lie, as offsets.
  struct Slot {
    std::vector<int64_t> requests;  // for each peer
    int64_t replies;                // of all peers, end to end
  };

  // A peer that another kind of link serves has a null channel. `memory` must outlast the calls, and if any channel is
  // shared, it begins with a zeroed `Board` and each peer's `Mailboxes`.
  Caller(Terms terms, char* memory, std::vector<Slot> slots, std::vector<std::shared_ptr<Channel>> channels);

  // `counts` has each peer's numbers of rows and pairs. Both may throw LinkLost.
  void put(int slot, int layer, const int32_t* counts);
  void wait(int slot);
  // After a void step: waits until every call is answered or its link is lost, so that the buffers are free.
  void drain();

  std::vector<std::pair<int, CallTimes>> times(int slot) const;  // by peer, after `wait`
  int bell() const { return waiter_.bell->number(); }

  int64_t waited_ns = 0, experts_ns = 0;  // as `experts_interface.Waits`
  std::atomic<int64_t> moved_ns{0};       // when a wait last ended, by the monotonic clock

 private:
  void await(int slot, int peer, bool is_draining);
  const Channel* lost_channel(int slot) const;

  const Terms terms_;
  char* const memory_;
  const std::vector<Slot> slots_;
  const std::vector<std::shared_ptr<Channel>> channels_;
  Board* board_ = nullptr;
  Waiter waiter_;
  std::vector<int> called_[kSlots];  // the peers of each slot's last `put`
  std::vector<Stream*> watched_;
};

}  // namespace moesaic
