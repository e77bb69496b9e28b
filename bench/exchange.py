"""The exchange's cost for one layer, at Granite's widths, against scripted peers that compute nothing."""

import contextlib
import multiprocessing
import statistics
import time
from multiprocessing.connection import Connection

import torch

from moesaic.cluster.policies.expert_placement import even_loads, place_experts
from moesaic.protos.process.network import Address
from moesaic.workers.exchange.callee import LinkServer
from moesaic.workers.exchange.remote_experts import RemoteExperts
from moesaic.workers.exchange.terms import LinkEnd, LinkTerms
from moesaic.workers.kernel_choice import load_kernels
from moesaic.workers.models.layers.experts_interface import run_call

TERMS, EXPERTS = LinkTerms("scripted", "bfloat16", layers=1, width=1024, top_k=8), 32
PEERS, ROWS, LINKS, LAYERS = (2, 4, 8, 16), (1, 32), ("shm", "gloo"), 200


def run_peer(pipe: Connection) -> None:
    torch.set_num_threads(1)
    pipe.send(LinkServer("127.0.0.1", LinkEnd(TERMS, LINKS, 60), lambda layer, rows, ids, out: (0, 0)).address)
    pipe.recv()


def layer_s(experts: RemoteExperts, count: int) -> float:
    rows, times_s = torch.zeros(count, TERMS.width, dtype=torch.bfloat16), []
    for scores in torch.rand(LAYERS, count, EXPERTS):
        weights, ids = scores.topk(TERMS.top_k)
        ids, start_s = ids.int(), time.perf_counter()
        run_call(experts.dispatch(0, rows, ids, weights))
        times_s.append(time.perf_counter() - start_s)
    return statistics.median(times_s)


def main() -> None:
    context = multiprocessing.get_context("fork")  # before any thread exists
    addresses: dict[str, Address] = {}
    for index in range(max(PEERS)):
        ours, theirs = context.Pipe()
        context.Process(target=run_peer, args=(theirs,), daemon=True).start()
        addresses[f"expert-{index}"] = ours.recv()
    kernels = load_kernels("auto", torch.bfloat16, 1)
    print(f"| ms for a layer | {' | '.join(f'{count} peers' for count in PEERS)} |\n{'|---' * (len(PEERS) + 1)}|")
    for link in LINKS:
        cells: dict[int, list[str]] = {rows: [] for rows in ROWS}
        for count in PEERS:
            peers = dict(list(addresses.items())[:count])
            placement, end = (
                place_experts(dict.fromkeys(peers, ""), even_loads(1, EXPERTS)),
                LinkEnd(TERMS, (link,), 60),
            )
            with contextlib.closing(RemoteExperts(peers, placement, end, kernels, max(ROWS))) as experts:
                for rows in ROWS:
                    cells[rows].append(f"{layer_s(experts, rows) * 1000:.2f}")
        for rows, own in cells.items():
            print(f"| `{link}`, {rows} row{'s' * (rows > 1)} | {' | '.join(own)} |")


if __name__ == "__main__":
    main()
