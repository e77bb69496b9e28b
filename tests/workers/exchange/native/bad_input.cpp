// Damaged and unfinished messages. Whatever arrives, a link hands on a valid message or fails, within its own memory.
#include <set>

#include "rig.h"

namespace rig {
namespace {

constexpr int kCases = 6000;
constexpr uint64_t kEdges[] = {0, 1, 2, 3, 4, 5, 8, 63, 64, 399, 400, 401, 1201, 65536, 65537, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFE,
                               0xFFFFFFFF, ~uint64_t(63), ~uint64_t(0), kNote, kCall, kDone, kAlive, kMemory, kPart};

template <class T>
std::string bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string request_of(const std::vector<int32_t>& ids) {
  std::string request(kTerms.request_bytes(ids.size() / kTopK), 'x');
  std::memcpy(request.data(), ids.data(), ids.size() * sizeof(int32_t));
  return request;
}

// Damages the start of a message, where its header and its ids are, or its length. Half are left as they are.
std::string damaged(Random& random, std::string message) {
  for (int left = random() % 2 * (1 + random() % 3); left > 0 && message.size() >= 8; --left) {
    const size_t at = random() % std::min<size_t>(message.size() - 7, random() % 2 ? 40 : 96) / 4 * 4;
    const uint64_t edge = kEdges[random() % std::size(kEdges)];
    switch (random() % 6) {
      case 0: message[at + random() % 4] ^= 1 << random() % 8; break;
      case 1: message.resize(random() % message.size()); break;
      case 2: message += message; break;
      case 3: std::memcpy(&message[at], &edge, 8); break;
      default: std::memcpy(&message[at], &edge, 4);
    }
  }
  return message;
}

// Sends bytes in pieces of any size, and lets the stream take each in.
template <class AfterPiece>
void feed(Random& random, int socket, Stream& stream, const Failure& failure, const std::string& bytes, AfterPiece after_piece) {
  for (size_t at = 0; at < bytes.size() && !failure.is_set();) {
    const size_t size = std::min<size_t>(bytes.size() - at, 1 + random() % (random() % 3 ? 20'000 : 70));
    at += std::max<ssize_t>(send(socket, &bytes[at], size, MSG_DONTWAIT), 0);
    while (stream.pump(true)) continue;
    after_piece();
  }
}

void discard_input(int socket) {
  for (char sink[1 << 16]; recv(socket, sink, sizeof sink, MSG_DONTWAIT) > 0;) continue;
}

// Checks a call once more, and uses all of its memory as a pass would.
void answer_valid_call(Inbox& inbox) {
  const Call& call = inbox.call;
  const Header& header = call.header;
  CHECK(header.layer < kLayers && header.slot < kSlots && header.rows <= kMaxRows && call.ids.size() == header.rows * kTopK);
  size_t pairs = 0;
  for (auto row = call.ids.begin(); row != call.ids.end(); row += kTopK) {
    std::set<int32_t> named(row, row + kTopK);
    CHECK(*named.begin() >= -1 && *named.rbegin() < kExperts);
    named.erase(-1);
    pairs += named.size();
  }
  CHECK(pairs == header.size && pairs == call.ids.size() - std::count(call.ids.begin(), call.ids.end(), -1));
  for (const auto& [start, size] : {std::pair(call.request, kTerms.request_bytes(header.rows)), {call.reply, kTerms.reply_bytes(header)}})
    CHECK(start >= call.memory->data && start + size <= call.memory->data + call.memory->size);
  inbox.answer_partly(kExperts / 2);
  inbox.answer(0, 0);
}

// A caller that has made one call over `tcp`, and the bytes of a correct reply.
struct OpenCall {
  OpenCall(Random& random, int rows) : ids(random_ids(random, rows)) {
    const std::string request = request_of(ids);
    std::memcpy(buffers.request(1, 0), request.data(), request.size());
    const int32_t counts[] = {rows, rows * kTopK};
    caller.put(1, 0, counts);
    for (size_t left = sizeof(Header) + request.size(); left;) {
      char sink[1 << 16];
      left -= recv(sockets.ends[1], sink, std::min(left, sizeof sink), 0);
    }
    const bool is_in_parts = kTerms.replies_in_parts({kCall, 1, 0, uint32_t(rows), uint32_t(ids.size())});
    const uint32_t ahead = is_in_parts ? ids.size() / 3 : 0, rest = ids.size() - ahead;
    if (ahead) reply.push_back(bytes_of(Header{kPart, 1, 0, 0, ahead, 1}) + std::string(ahead * kRowBytes, 'r'));
    reply.push_back(bytes_of(Header{kAlive}));
    reply.push_back(bytes_of(Header{kDone, 1, 0, 0, rest, 1}) + std::string(rest * kRowBytes, 'r'));
  }

  // Ends the link, and returns whether the call counts as answered.
  bool is_answered() {
    channel->lose("the test ended it");
    const auto is_zero = [](char byte) { return !byte; };
    CHECK(std::all_of(buffers.replies(1) + ids.size() * kRowBytes, buffers.replies(1) + (ids.size() + 2) * kRowBytes, is_zero));
    CHECK(std::all_of(buffers.replies(1) - kRowBytes, buffers.replies(1), is_zero));
    try {
      caller.wait(1);
    } catch (const LinkLost&) {
      return false;
    }
    return true;
  }

  const std::vector<int32_t> ids;
  const Buffers buffers{1};
  const SocketPair sockets;
  const std::shared_ptr<TcpChannel> channel = std::make_shared<TcpChannel>(sockets.ends[0], kTerms);
  Caller caller{kTerms, buffers.memory->data, buffers.slots, {channel}};
  std::vector<std::string> reply;
};

}  // namespace

void test_fuzzed_calls() {
  int answered = 0, failed = 0;
  for (int seed = 0; seed < kCases; ++seed) {
    Random random(seed);
    const SocketPair sockets;
    TcpInbox inbox(kTerms, kMaxRows, sockets.ends[1]);
    std::string bytes;
    for (uint32_t call = 1; call <= 3; ++call) {
      const uint32_t rows = 1 + random() % (random() % 8 ? 4 : 100);
      const Header header{kCall, call, call % kLayers, rows, rows * kTopK, uint32_t(random() % kSlots)};
      bytes += damaged(random, bytes_of(header) + request_of(random_ids(random, rows)));
    }
    feed(random, sockets.ends[0], *inbox.stream(), inbox.failure, bytes, [&] {
      for (; inbox.has_call(); ++answered) answer_valid_call(inbox);
      discard_input(sockets.ends[0]);
    });
    failed += inbox.failure.is_set();
  }
  std::printf("%d calls answered, %d links failed\n", answered, failed);
  CHECK(answered > kCases / 4 && failed > kCases / 4);
}

void test_fuzzed_replies() {
  int answered = 0;
  for (int seed = 0; seed < kCases; ++seed) {
    Random random(seed);
    OpenCall open(random, 1 + random() % (random() % 4 ? 4 : 100));
    std::string bytes;
    for (const std::string& message : open.reply) bytes += damaged(random, message);
    feed(random, open.sockets.ends[1], *open.channel->stream(), open.channel->failure, bytes, [] {});
    const bool is_answered = open.is_answered();
    CHECK(is_answered || bytes != std::accumulate(open.reply.begin(), open.reply.end(), std::string()));
    answered += is_answered;
  }
  std::printf("%d of %d replies taken\n", answered, kCases);
  CHECK(answered > kCases / 10 && answered < kCases * 9 / 10);
}

void test_fuzzed_shared_calls() {
  const Doorbell bell;
  const Buffers buffers(1);
  auto& mailboxes = *reinterpret_cast<Mailboxes*>(buffers.memory->data + mailboxes_at(0));
  int answered = 0;
  for (int seed = 0; seed < 10 * kCases; ++seed) {
    Random random(seed);
    const uint32_t rows = 1 + random() % 4;
    Header header{kCall, 1, 0, rows, rows * kTopK, 0, uint64_t(buffers.slots[0].requests[0]), uint64_t(buffers.slots[0].replies)};
    if (random() % 8 == 0) (random() % 2 ? header.request_at : header.reply_at) = buffers.memory->size - random() % 40 * 64;
    const std::string message = damaged(random, bytes_of(header) + request_of(random_ids(random, rows))) + bytes_of(Header{});
    std::memcpy(&header, message.data(), sizeof header);
    std::memcpy(buffers.request(0, 0), message.data() + sizeof header, message.size() - sizeof header);
    mailboxes.calls[0].put(header, 1);
    SharedInbox inbox(kTerms, kMaxRows, buffers.memory, 0, bell.number());
    CHECK(inbox.has_call() != inbox.failure.is_set());
    if (inbox.has_call()) answer_valid_call(inbox), ++answered;
  }
  std::printf("%d of %d calls answered\n", answered, 10 * kCases);
  CHECK(answered > 2 * kCases && answered < 8 * kCases);
}

// A sender that dies or freezes leaves some first part of its bytes. Only all of them make a message.
void test_cut_streams() {
  Random random(0);
  const std::string call = bytes_of(Header{kCall, 1, 0, 2, 2 * kTopK, 0}) + request_of(random_ids(random, 2));
  for (size_t size = 0; size <= call.size(); ++size) {
    const SocketPair sockets;
    TcpInbox inbox(kTerms, kMaxRows, sockets.ends[1]);
    feed(random, sockets.ends[0], *inbox.stream(), inbox.failure, call.substr(0, size), [] {});
    CHECK(inbox.has_call() == (size == call.size()) && !inbox.failure.is_set());
    shutdown(sockets.ends[0], SHUT_RDWR);
    inbox.stream()->pump(true);
    CHECK(inbox.failure.get().first == "its connection closed");
  }
  for (const int rows : {1, 45}) {  // the longer reply comes in parts, and is cut at every byte near a header
    const std::vector<std::string> messages = OpenCall(random, rows).reply;
    const std::string reply = std::accumulate(messages.begin(), messages.end(), std::string());
    for (size_t size = 0; size <= reply.size(); ++size) {
      const auto is_near = [&](size_t at) { return size + 200 > at && size < at + 200; };
      if (rows > 1 && size % 251 && !is_near(0) && !is_near(messages[0].size()) && !is_near(reply.size())) continue;
      OpenCall open(random, rows);
      feed(random, open.sockets.ends[1], *open.channel->stream(), open.channel->failure, reply.substr(0, size), [] {});
      CHECK(open.is_answered() == (size == reply.size()));
    }
  }
}

}  // namespace rig
