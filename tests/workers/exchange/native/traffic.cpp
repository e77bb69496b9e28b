// Three callers and two servers, on both kinds of link, while links are lost and the servers' experts come and go.
// Both ends use one mapping, so that ThreadSanitizer sees them touch the same addresses.
#include "rig.h"

namespace rig {
namespace {

constexpr int kServers = 2, kCallers = 3, kLinksEach = 6, kRounds = 25;
const ExpertFormat kFormat{{kWidth, 0, 0, 0}, {kInner, 0, 0, 0}, {}, false};

struct Weights {
  Weights() : slots(kExperts) {
    Kernels kernels(&moesaic_portable, false, 1, nullptr);
    Random random(0);
    std::vector<float> values(3 * kWidth * kInner);
    blobs.resize(kExperts * kernels.expert_bytes(kFormat));
    std::iota(slots.begin(), slots.end(), 0);
    for (const int expert : slots) {
      std::generate(values.begin(), values.end(), [&] { return std::normal_distribution<float>(0, 0.1)(random); });
      kernels.pack_expert(kFormat, &values[0], &values[kWidth * kInner], &values[2 * kWidth * kInner],
                          &blobs[expert * kernels.expert_bytes(kFormat)]);
    }
  }

  void run(Kernels& kernels, const void* rows, int tokens, const int32_t* ids, void* out, int pairs) const {
    kernels.experts(kFormat, rows, tokens, ids, kTopK, blobs.data(), slots.data(), kExperts, out, pairs);
  }

  std::vector<char> blobs;
  std::vector<int32_t> slots;
};

// An expert worker, with a loop in place of Python.
struct Worker {
  explicit Worker(const Weights& weights) : weights(weights), thread([this] { serve(); }) {}
  ~Worker() { server.stop(), thread.join(); }

  void serve() {
    for (std::vector<std::shared_ptr<Inbox>> inboxes; !(inboxes = server.serve()).empty();) {
      std::lock_guard lock(server);
      for (const auto& inbox : inboxes) {
        const Call& call = inbox->call;
        weights.run(kernels, call.request + Terms::aligned(call.ids.size() * 4), call.header.rows, call.ids.data(), call.reply,
                    call.header.size);
        ++slow_calls;
      }
    }
  }

  const Weights& weights;
  Kernels kernels{&moesaic_portable, false, 2, nullptr};
  Server server{kTerms, true};
  std::atomic<int> slow_calls{0};
  std::thread thread;
};

struct MicroBatch {
  std::vector<float> rows;
  std::vector<int32_t> ids, order;
  int32_t counts[2 * kServers];
};

// Makes calls until a link is lost. Returns how many were answered.
int make_calls(const Weights& weights, Caller& caller, const Buffers& buffers, Random& random, std::atomic<int>& round) {
  Kernels kernels(&moesaic_portable, false, 1, nullptr);
  const int32_t peer_of[kExperts] = {0, 1, 1, 0, 0, 1, 1, 0};
  for (int answered = 0;; ++round) {
    MicroBatch batches[kSlots];
    const int count = 1 + random() % kSlots;
    try {
      for (int slot = 0; slot < count; ++slot) {
        MicroBatch& batch = batches[slot];
        const int tokens = 1 + random() % (random() % 4 ? 3 : kMaxRows / (slot + 1));
        batch.ids = batch.order = random_ids(random, tokens);
        for (int i = 0; i < tokens * kWidth; ++i) batch.rows.push_back(int(random() % 200 - 100) / 100.f);
        char* const targets[kServers] = {buffers.request(slot, 0), buffers.request(slot, 1)};
        kernels.split(batch.rows.data(), tokens, kWidth, batch.ids.data(), kTopK, peer_of, kServers, targets, kAlignment,
                      batch.order.data(), batch.counts);
        caller.put(slot, round % kLayers, batch.counts);
      }
      for (int slot = 0; slot < count; ++slot, ++answered) {
        caller.wait(slot);
        const MicroBatch& batch = batches[slot];
        std::vector<float> expected(batch.ids.size() * kWidth);
        weights.run(kernels, batch.rows.data(), batch.ids.size() / kTopK, batch.ids.data(), expected.data(), batch.ids.size());
        for (size_t pair = 0; pair < batch.ids.size(); ++pair)
          CHECK(!std::memcmp(&expected[pair * kWidth], buffers.replies(slot) + batch.order[pair] * kRowBytes, kRowBytes));
      }
    } catch (const LinkLost&) {
      caller.drain();
      return answered;
    }
  }
}

void run_caller(const Weights& weights, std::vector<std::unique_ptr<Worker>>& workers, int seed) {
  Random random(seed);
  for (int life = 0; life < kLinksEach; ++life) {
    const Buffers buffers(kServers);
    SocketPair sockets[kServers];
    std::vector<std::shared_ptr<Channel>> channels;
    std::vector<std::shared_ptr<Inbox>> inboxes;
    const auto is_tcp = [&](int peer) { return (life + seed) >> peer & 1; };
    for (int peer = 0; peer < kServers; ++peer) {
      if (is_tcp(peer)) channels.push_back(std::make_shared<TcpChannel>(sockets[peer].ends[0], kTerms));
      else channels.push_back(std::make_shared<SharedChannel>(workers[peer]->server.bell()));
    }
    Caller caller(kTerms, buffers.memory->data, buffers.slots, channels);
    for (int peer = 0; peer < kServers; ++peer) {
      if (is_tcp(peer)) inboxes.push_back(std::make_shared<TcpInbox>(kTerms, kMaxRows, sockets[peer].ends[1]));
      else inboxes.push_back(std::make_shared<SharedInbox>(kTerms, kMaxRows, buffers.memory, peer, caller.bell()));
      workers[peer]->server.add(inboxes.back());
    }

    std::atomic<int> round{0};
    std::thread watcher([&, victim = random() % kServers] {
      for (; round < kRounds; usleep(500)) {
        for (int peer = 0; peer < kServers; ++peer) {
          if (!is_tcp(peer)) continue;
          inboxes[peer]->stream()->send_heartbeat();
          static_cast<TcpChannel&>(*channels[peer]).stream()->pump(false);
        }
      }
      workers[victim]->server.remove(inboxes[victim]);
      usleep(20'000);  // so that the caller is asleep
      channels[victim]->lose("the test ended it");
    });
    CHECK(make_calls(weights, caller, buffers, random, round) >= kRounds);
    watcher.join();
    for (int peer = 0; peer < kServers; ++peer) {
      channels[peer]->lose("closed");
      workers[peer]->server.remove(inboxes[peer]);
    }
  }
}

}  // namespace

void test_traffic() {
  const Weights weights;
  std::vector<std::unique_ptr<Worker>> workers;
  for (int peer = 0; peer < kServers; ++peer) workers.push_back(std::make_unique<Worker>(weights));
  std::atomic<int> running{kCallers};
  std::vector<std::thread> callers;
  for (int seed = 0; seed < kCallers; ++seed) callers.emplace_back([&, seed] { run_caller(weights, workers, seed), --running; });

  const std::vector<Server::Table> tables(kLayers, {kFormat, weights.blobs.data(), weights.slots.data()});
  int64_t counted_rows = 0;
  for (int turn = 0; running; ++turn, usleep(3'000)) {
    Worker& worker = *workers[turn % kServers];
    worker.server.use_experts(&worker.kernels, turn % 7 ? tables : std::vector<Server::Table>());
    worker.server.policy.large_call_pairs = 20 + turn % 50;
    for (const int64_t rows : worker.server.take_rows()) counted_rows += rows;
  }
  for (std::thread& caller : callers) caller.join();
  for (const auto& worker : workers) CHECK(worker->slow_calls > 0 && worker->server.totals().pairs > 0);
  CHECK(counted_rows > 0);
}

}  // namespace rig
