"""A worker with a quarter of its dense layers in memory, next to one with all of them."""

import argparse
import contextlib
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from bench.harness.bare_workers import attention_settings, new_job, sole_holder, worker_settings
from bench.harness.checked_streams import bits
from bench.harness.misses import exit_if_missed
from bench.harness.taking_turns import Gated, take_turns
from bench.harness.workload import OUTPUT_TOKENS, Prompts
from bench.serving import TOPOLOGIES, Serving
from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.cluster.download.model_folder import fetch_model
from moesaic.router.client import Client
from moesaic.workers.attention.worker import AttentionWorker
from moesaic.workers.models.model import Model
from moesaic.workers.weight_sizes import WeightSizes

LONG_TOKENS = 4096
LEAST_HIDDEN = 0.8
_PADDING = 1.03  # which a kernel set may add to a layer
_PROCESS_NOISE_BYTES = 16 << 20
_TURN_S = 0.5


def compare_clusters(model: Model, weights: WeightSizes, budget_bytes: int, disk: Path) -> list[str]:
    """Their bits, and their workers' memory once they have answered."""
    prompts = Prompts(model.folder).take(4)
    answers, memory = [], []
    for own in ({}, {"attention.weights": budget_bytes, "experts.disk_cache": disk}):
        serving = Serving(str(model.folder), settings=TOPOLOGIES["colocated"] | own)
        with serving, Client(serving.wait_until_ready().address) as client:
            answers.append([bits(client.generate(prompt, max_tokens=16, seed=0, logprobs=2)) for prompt in prompts])
            [worker] = client.status().workers
            memory.append(psutil.Process(worker.pid).memory_info().rss)
    if answers[0] != answers[1]:
        raise SystemExit("error: streaming changed the bits")
    taken_bytes = weights.dense_bytes - (memory[0] - memory[1])
    print(
        f"{worker.dense.streamed_layers} of {model.spec.depth} layers stream, with the same bits. The process takes"
        f" {memory[1] >> 20:,} MiB in place of {memory[0] >> 20:,}, so its dense weights take {taken_bytes >> 20} MiB"
        f" of a budget of {budget_bytes >> 20}, in place of {weights.dense_bytes >> 20}.",
        flush=True,
    )
    return ["the worker exceeds its budget"] if taken_bytes > budget_bytes + _PROCESS_NOISE_BYTES else []


def compare_speeds(model: Model, budget_bytes: int, disk: Path, repeats: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        workers = []
        for own_bytes in (None, budget_bytes):
            settings = worker_settings(model.folder, "cpu", disk_cache=str(disk))
            limits = {"kv_cache_bytes": 256 << 20, "max_model_len": 2 * LONG_TOKENS, "prefix_cache": False}
            attention = attention_settings(**limits, weights_bytes=own_bytes)
            worker = AttentionWorker(settings, attention, {}, sole_holder(model.folder))
            workers.append(Gated(stack.enter_context(contextlib.closing(worker))))
        long, short = Prompts(model.folder, LONG_TOKENS), Prompts(model.folder)
        take_turns(workers, [new_job(long.take(1)[0], max_tokens=2)], _TURN_S)  # warms up
        step_s = statistics.median(_loading_s(worker) for _ in range(9))
        streamed_bytes = worker.measure().dense.streamed_bytes
        print(f"Loading a step's {streamed_bytes >> 20} MiB takes {step_s * 1e3:.0f} ms with nothing else to do.")
        hidden = []
        for prompt in long.take(repeats):
            before = worker.measure().dense
            resident, streaming = take_turns(workers, [new_job(prompt, max_tokens=1)], _TURN_S)
            after = worker.measure().dense
            loading_s = step_s * (after.read_bytes - before.read_bytes) / streamed_bytes
            waited_s = after.stall_s - before.stall_s
            hidden.append(1 - waited_s / loading_s)
            print(
                f"  prefill: {streaming.seconds:.2f} s in place of {resident.seconds:.2f};"
                f" it waited {waited_s:.3f} s for {loading_s:.2f} s of loading"
            )
        print(f"A prefill of {LONG_TOKENS:,} tokens hides {statistics.median(hidden):.0%} of the loading.")
        for count in (1, 32):
            jobs = [new_job(prompt, max_tokens=OUTPUT_TOKENS) for prompt in short.take(count)]
            rates = [count * OUTPUT_TOKENS / own.seconds for own in take_turns(workers, jobs, _TURN_S)]
            print(f"C={count}: {rates[1]:.1f} tokens/s in place of {rates[0]:.1f}", flush=True)
    return ["a prefill hides too little of the loading"] if statistics.median(hidden) < LEAST_HIDDEN else []


def _loading_s(worker: AttentionWorker) -> float:
    """For one step of an idle worker, without any computation."""
    assert worker._ring
    started_s = time.perf_counter()
    for layer in sorted(worker._ring._place_of):
        worker._ring.enter(layer, keeps_previous=False)
    return time.perf_counter() - started_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="on the disk to be measured; by default the temporary folder")
    arguments = parser.parse_args()
    model = fetch_model(arguments.model)
    weights = WeightSizes.exact(model.spec, model.weights, "bfloat16")
    budget_bytes = int(_PADDING * (weights.least_dense_bytes + sum(weights.layer_bytes) // 4))
    with tempfile.TemporaryDirectory(dir=arguments.folder) as disk:
        misses = compare_clusters(model, weights, budget_bytes, Path(disk))
        misses += compare_speeds(model, budget_bytes, Path(disk), arguments.repeats)
    exit_if_missed(misses)


if __name__ == "__main__":
    main()
