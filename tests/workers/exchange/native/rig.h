// What the native tests share: a tiny model's terms, an attention worker's buffers, and random calls.
#pragma once

#include <sys/socket.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>

#include "caller.h"
#include "server.h"

#define CHECK(condition) \
  ((condition) ? void() : (std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), std::abort()))

namespace rig {

using namespace moesaic;
using Random = std::mt19937;

constexpr int kLayers = 2, kExperts = 8, kTopK = 3, kWidth = 128, kInner = 8, kMaxRows = 400;
constexpr int64_t kRowBytes = kWidth * sizeof(float);
inline const Terms kTerms{kLayers, kExperts, kTopK, kRowBytes, {kTopK * sizeof(int32_t), kRowBytes}, true};

inline std::vector<int32_t> random_ids(Random& random, int rows) {
  std::vector<int32_t> ids, all(kExperts);
  std::iota(all.begin(), all.end(), 0);
  for (int row = 0; row < rows; ++row) {
    std::shuffle(all.begin(), all.end(), random);
    ids.insert(ids.end(), all.begin(), all.begin() + kTopK);
  }
  return ids;
}

struct Buffers {
  explicit Buffers(int peers, int max_rows = kMaxRows) {
    int64_t size = mailboxes_at(peers);
    for (int slot = 0; slot < kSlots; ++slot) {
      slots.emplace_back();
      for (int peer = 0; peer < peers; ++peer, size += kTerms.request_bytes(max_rows)) slots.back().requests.push_back(size);
      slots.back().replies = size;
      size += max_rows * kTopK * kRowBytes;
    }
    memory = std::make_shared<Mapping>(size, MAP_SHARED | MAP_ANONYMOUS, -1);
  }

  char* request(int slot, int peer) const { return memory->data + slots[slot].requests[peer]; }
  char* replies(int slot) const { return memory->data + slots[slot].replies; }

  std::vector<Caller::Slot> slots;
  std::shared_ptr<Mapping> memory;
};

struct SocketPair {
  SocketPair() { CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0); }
  ~SocketPair() { close(ends[0]), close(ends[1]); }

  int ends[2];
};

void test_traffic();
void test_fuzzed_calls();
void test_fuzzed_replies();
void test_fuzzed_shared_calls();
void test_cut_streams();
void test_stopped_senders();

}  // namespace rig
