// A sender in another process is stopped after each machine instruction of its message through shared memory. That is
// every state in which it could die or freeze, and in each the receiver must find the whole message or none.
#include <signal.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

#include "rig.h"

namespace rig {
namespace {

constexpr int kRows = 1;
constexpr int32_t kCounts[] = {kRows, kRows * kTopK};
constexpr int32_t kIds[] = {5, 0, 3};

// `is_delivered` must turn true at some instruction, and stay so.
template <class Send, class IsDelivered>
void step_through(const char* what, Send send, IsDelivered is_delivered) {
  const pid_t sender = fork();
  if (!sender) {
    CHECK(ptrace(PTRACE_TRACEME, 0, nullptr, nullptr) == 0);
    raise(SIGSTOP);
    send();
    raise(SIGUSR1);
  }
  int status, before = 0, after = 0;
  for (waitpid(sender, &status, 0); WSTOPSIG(status) != SIGUSR1; waitpid(sender, &status, 0)) {
    CHECK(WIFSTOPPED(status));
    if (is_delivered()) ++after;
    else ++before, CHECK(!after);
    CHECK(ptrace(PTRACE_SINGLESTEP, sender, nullptr, nullptr) == 0);
  }
  kill(sender, SIGKILL);
  waitpid(sender, &status, 0);
  std::printf("%s: nothing at %d instructions, and the whole of it at %d\n", what, before, after);
  CHECK(before && after);
}

void fill(char* data, int64_t bytes, char value) {
  for (int64_t i = 0; i < bytes; i += 64) std::memset(data + i, value, 64);
}

bool is_filled(const char* data, int64_t bytes, char value) { return std::count(data, data + bytes, value) == bytes; }

// An attention worker with one link. Its peer sleeps, so that a put has to ring.
struct Attention {
  Attention() { reinterpret_cast<Mailboxes*>(buffers.memory->data + mailboxes_at(0))->callee_sleeps = true; }

  void put() {
    std::memcpy(buffers.request(0, 0), kIds, sizeof kIds);
    fill(buffers.request(0, 0) + kAlignment, kRowBytes, 'q');
    caller.put(0, 1, kCounts);
  }

  const Doorbell peers_bell;
  const Buffers buffers{1, kRows};
  const std::shared_ptr<Channel> channel = std::make_shared<SharedChannel>(peers_bell.number());
  Caller caller{kTerms, buffers.memory->data, buffers.slots, {channel}};
};

}  // namespace

void test_stopped_senders() {
  Attention attention;
  const auto new_inbox = [&] { return std::make_unique<SharedInbox>(kTerms, kRows, attention.buffers.memory, 0, attention.caller.bell()); };
  step_through("a call", [&] { attention.put(); }, [&] {
    const auto inbox = new_inbox();
    if (!inbox->has_call()) return CHECK(!inbox->failure.is_set()), false;
    const Call& call = inbox->call;
    CHECK(call.header.layer == 1 && std::equal(call.ids.begin(), call.ids.end(), kIds));
    CHECK(is_filled(call.request + kAlignment, kRowBytes, 'q'));
    return true;
  });

  const auto inbox = new_inbox();
  CHECK(inbox->has_call());
  reinterpret_cast<Board*>(attention.buffers.memory->data)->caller_awaits = 1;
  const auto reply = [&] { fill(inbox->call.reply, kTopK * kRowBytes, 'r'), inbox->answer(7, 8); };
  step_through("a reply", reply, [&] {
    Attention waiting;  // the same caller once more, with the memory as it is now
    waiting.put();
    std::memcpy(waiting.buffers.memory->data, attention.buffers.memory->data, attention.buffers.memory->size);
    waiting.channel->lose("it was silent");
    try {
      waiting.caller.wait(0);
    } catch (const LinkLost&) {
      return waiting.caller.drain(), false;
    }
    CHECK(is_filled(waiting.buffers.replies(0), kTopK * kRowBytes, 'r') && waiting.caller.times(0)[0].second.ended_ns == 8);
    return true;
  });
}

}  // namespace rig
