// One end of a `tcp` link: headers with payloads on one socket, which nothing here ever blocks on.
#pragma once

#include <sys/uio.h>

#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "resources.h"

namespace moesaic {

// Why one end of a link has stopped working. Python polls `bell`, and then ends the link.
class Failure {
 public:
  // Only the first reason is kept. With `is_note`, it is JSON that the peer has sent.
  void set(const std::string& reason, bool is_note = false);
  bool is_set() const { return is_set_; }
  std::pair<std::string, bool> get() const;

  const Doorbell bell;

 private:
  mutable std::mutex mutex_;
  std::atomic<bool> is_set_{false};
  std::pair<std::string, bool> reason_;
};

// The rows of a reply in the order in which they are sent, which is the order of their experts.
struct ReplyRow {
  int32_t expert, row;
};
void sort_by_expert(const int32_t* ids, size_t count, std::vector<ReplyRow>& rows);

// The stream's owner, which is the thread that waits for its messages, moves short ones itself: waking a second thread
// would take longer. Long ones are left to the stream's own thread, so that they travel while the owner computes.
class Stream {
 public:
  // The stream calls these with `mutex` held, on any thread. They may throw ProtocolError.
  struct Receiver {
    virtual ~Receiver() = default;
    virtual void on_header(const Header& header) = 0;  // calls `expect` for each piece of the payload
    virtual void on_payload(const Header& header) = 0;
  };

  Stream(int socket, Receiver& receiver, Failure& failure);
  ~Stream();

  // These need `mutex`.
  void expect(char* data, size_t bytes);
  void queue(const Header& header, const std::string& note = {});
  void queue(const char* data, size_t bytes);  // the memory must last until it is sent, or until `close`
  void flush();
  void expect_long_messages(bool expects);
  void set_owner(std::shared_ptr<const Doorbell> bell) { owner_ = std::move(bell); }
  uint64_t queued_bytes() const { return queued_bytes_; }
  uint64_t sent_bytes() const { return sent_bytes_; }

  // These take it.
  void send_heartbeat();
  void send_note(const std::string& note);
  bool pump(bool is_owner);  // moves what can be moved at once, and returns whether that was anything
  void close();              // after it, no payload's memory is touched again

  // The socket if the owner must watch it, or else -1. In that case the owner's doorbell rings when that changes.
  int owners_socket() const { return is_delegated_ || failure_.is_set() ? -1 : socket_.number(); }
  uint64_t received_bytes() const { return received_bytes_; }
  int64_t last_sent_ns() const { return last_sent_ns_; }  // when the queue last became empty, by the wall clock

  std::mutex mutex;

 private:
  struct Piece {
    const char* data;  // or null, for `own`
    size_t bytes;
    std::string own;
  };

  bool read();
  void take(size_t bytes);
  void begin_message();
  bool write();
  bool has_failed(ssize_t result);
  void assign_work();
  void run();

  const Descriptor socket_;
  Receiver& receiver_;
  Failure& failure_;
  std::shared_ptr<const Doorbell> owner_;

  std::deque<Piece> outgoing_;
  size_t front_sent_ = 0;
  uint64_t queued_bytes_ = 0, sent_bytes_ = 0;

  Header arriving_{}, current_{};  // the header that is being read, and the one whose payload is
  size_t header_bytes_ = 0;
  std::deque<iovec> incoming_;
  std::string note_;
  bool has_news_ = false;  // whether a message has ended that the owner does not know of

  bool expects_long_ = false, is_closed_ = false;
  std::atomic<bool> is_delegated_{false};
  std::atomic<uint64_t> received_bytes_{0};
  std::atomic<int64_t> last_sent_ns_{0};
  const Doorbell wake_;
  std::thread thread_;
};

}  // namespace moesaic
