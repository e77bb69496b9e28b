"""Time and memory on the default cluster at ten times the prompt's length, and at ten times the concurrency."""

import sys

import psutil

from bench.harness.grpc_load import send
from bench.harness.workload import OUTPUT_TOKENS, PROMPT_TOKENS, Prompts
from bench.serving import Serving
from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.cluster.download.model_folder import fetch_model
from moesaic.router.client import Client
from moesaic.workers.models.model import Model

CASES = {
    "prompt": [(1, PROMPT_TOKENS), (1, 10 * PROMPT_TOKENS)],
    "concurrency": [(32, PROMPT_TOKENS), (320, PROMPT_TOKENS)],
}


def work(model: Model, concurrency: int, prompt_tokens: int) -> tuple[float, int]:
    """The multiplications in the layers, and the tokens in the KV cache."""
    spec, length = model.spec, prompt_tokens + OUTPUT_TOKENS
    per_token = spec.mixers[0].matrix_elements(spec.width) + 3 * spec.top_k * spec.width * spec.expert_width
    per_token += int(spec.mixers[0].costs(length / 4, 2).flops)
    return concurrency * length * per_token, concurrency * length


def main() -> None:
    model, missed = fetch_model(DEFAULT_MODEL), False
    # Without a prefix cache, blocks are reused, so resident memory shows what the largest load so far has needed.
    with Serving(settings={"attention.prefix_cache": False}) as serving:
        with Client(serving.wait_until_ready().address) as client:
            workers = [psutil.Process(worker.pid) for worker in client.status().workers]

        def resident_bytes() -> int:
            return sum(worker.memory_full_info().pss for worker in workers)

        idle_bytes, figures = resident_bytes(), {}
        for case in sorted({case for pair in CASES.values() for case in pair}, key=lambda case: work(model, *case)[1]):
            run = send(serving.address, Prompts(model.folder, case[1]).take(case[0]), OUTPUT_TOKENS)
            figures[case] = run.wall_s, resident_bytes() - idle_bytes
            missed |= bool(run.errors)
    print("| ten times the | time, s | memory above idle, MiB | arithmetic | tokens held |\n" + "|---" * 5 + "|")
    for name, (small, large) in CASES.items():
        (small_s, small_bytes), (large_s, large_bytes) = figures[small], figures[large]
        arithmetic, tokens = (b / a for a, b in zip(work(model, *small), work(model, *large), strict=True))
        time, memory = large_s / small_s, large_bytes / small_bytes
        print(
            f"| {name} | {small_s:.1f} to {large_s:.1f} ({time:.1f}x) | {small_bytes >> 20} to {large_bytes >> 20}"
            f" ({memory:.1f}x) | {arithmetic:.1f}x | {tokens:.1f}x |"
        )
        missed |= time > arithmetic or memory > tokens
    sys.exit(missed)


if __name__ == "__main__":
    main()
