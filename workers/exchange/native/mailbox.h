// What the two ends of a mailbox link agree on: the header of a message, and the layout of shared memory.
//
// An attention worker has one segment for all its peers:
//
//     Board | Mailboxes of peer 0 | Mailboxes of peer 1 | ... | requests and replies
//
// A sender writes its payload, then its header, and then a flag. A receiver reads nothing until it sees the flag. So a
// sender that dies or freezes at any point has sent a whole message or none. Every field lies at a fixed offset, flags
// only count upwards, and nothing is a pointer or a lock. A GPU kernel can therefore follow the same protocol with
// release stores and acquire loads.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <stdexcept>
#include <vector>

namespace moesaic {

constexpr int kSlots = 4;  // settings.MAX_MICRO_BATCHES
constexpr int64_t kAlignment = 64;  // payloads.ALIGNMENT

// As `wire.Kind` and `wire.Header`, which document them.
enum Kind : uint32_t { kNote = 0x4D4F45, kCall, kReady, kDone, kAlive, kMemory, kSent, kPart };

struct Header {
  uint32_t kind, call, layer, rows, size, slot;
  uint64_t request_at, reply_at, started_ns, ended_ns, held_ns;
};

// The place of one micro-batch's message in an inbox.
struct alignas(128) Letter {
  Header header;
  std::atomic<uint64_t> flag;  // the number of the call, counted from 1, that the header belongs to

  void put(const Header& message, uint64_t number) {
    header = message;
    flag = number;
  }
};

// The two inboxes of one pair of workers.
struct Mailboxes {
  Letter calls[kSlots], replies[kSlots];
  alignas(128) std::atomic<uint32_t> callee_sleeps;  // if so, the caller must ring its doorbell
};

// What all the peers of one caller share. It lets the last of them to answer wake the caller, and no other.
struct Board {
  static constexpr int32_t kAwake = 0, kAwaitsAny = -1;
  struct alignas(128) Count {
    std::atomic<int32_t> peers;
  } unanswered[kSlots];
  alignas(128) std::atomic<int32_t> caller_awaits;  // one of the two above, or a slot plus 1
};

static_assert(sizeof(Header) == 64 && sizeof(Mailboxes) == 1152 && sizeof(Board) == 640);

// The offset of a peer's mailboxes in a segment. For the number of peers, it is that of the payloads.
constexpr int64_t mailboxes_at(int64_t peer) { return sizeof(Board) + peer * sizeof(Mailboxes); }

// A peer has broken the protocol. Its link ends, and no other is affected.
struct ProtocolError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The shape of a model's calls, as `payloads.Payloads` has it.
struct Terms {
  // A longer reply is worth sending in parts while the rest is computed, and a longer message is worth a thread.
  static constexpr int64_t kLongBytes = 64 << 10;

  uint32_t layers, experts, top_k;
  int64_t row_bytes;
  std::vector<int64_t> field_bytes;  // for one row, in each of a request's arrays; the expert ids come first
  bool is_exact;

  static int64_t aligned(int64_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }
  int64_t request_bytes(int64_t rows) const {
    int64_t total = 0;
    for (const int64_t bytes : field_bytes) total += aligned(rows * bytes);
    return total;
  }
  int64_t reply_rows(int64_t rows, int64_t pairs) const { return is_exact ? pairs : rows; }
  int64_t reply_bytes(const Header& call) const { return reply_rows(call.rows, call.size) * row_bytes; }
  bool replies_in_parts(const Header& call) const { return is_exact && reply_bytes(call) > kLongBytes; }
};

inline int64_t monotonic_ns() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }
inline int64_t wall_clock_ns() { return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count(); }

}  // namespace moesaic
