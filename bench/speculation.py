"""What the default speculation gains on tasks that edit or quote their prompt, and what it costs on others."""

import argparse
import contextlib
import statistics
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from bench.harness.bare_workers import (
    EXPERT_ID,
    ExpertProcess,
    attention_settings,
    new_job,
    sole_holder,
    worker_settings,
)
from bench.harness.misses import exit_if_missed
from bench.harness.slow_link import relay_to, round_trip_s
from bench.harness.taking_turns import Gated, take_turns
from bench.harness.workload import OUTPUT_TOKENS, Prompts
from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.cluster.download.model_folder import fetch_model
from moesaic.protos.contracts.settings import SpeculationSettings
from moesaic.protos.process.network import Address
from moesaic.protos.worker_pb2 import Job
from moesaic.workers.attention.worker import AttentionWorker

PARTS = ("editing", "link", "prose", "batch")
LEAST_GAIN = {"editing": 1.6, "link": 2.0, "prose": 0.97, "batch": 0.97}
ROUND_TRIP_S = 0.001
FILE_BYTES = range(1000, 1800)
ESSAY_TOKENS = 200
TURN_S = 0.15
EDITS = (
    "Add type hints to this file. Answer with the whole file and nothing else.",
    "Fix any spelling mistakes in this file's comments. Answer with the whole file and nothing else.",
    "Quote this file in full, and then say in one sentence what it does.",
)
TOPICS = ("why the sky is blue", "the history of tea", "a fox in winter", "how to learn a language", "the first cities")


def library_files(count: int) -> list[Path]:
    """The first short files of Python's standard library, by name, and at most one from each package."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = sorted(path for path in (*root.glob("*.py"), *root.glob("*/*.py")) if path.stat().st_size in FILE_BYTES)
    firsts = {path.relative_to(root).parts[0]: path for path in reversed(paths)}
    return sorted(path for name, path in firsts.items() if name not in ("test", "site-packages"))[:count]


def chat_jobs(folder: Path, questions: Sequence[str], max_tokens: int, **options: float) -> list[Job]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "user", "content": question}] for question in questions]
    texts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) for chat in chats]
    prompts = [tokenizer.encode(str(text), add_special_tokens=False) for text in texts]
    return [new_job(own, max_tokens=max_tokens, stop_token_ids=[tokenizer.eos_token_id], **options) for own in prompts]


@contextlib.contextmanager
def off_and_auto(folder: Path, peers: Mapping[str, Address]) -> Iterator[list[Gated]]:
    with contextlib.ExitStack() as stack:
        workers = []
        for method in ("off", "suffix"):
            own = attention_settings(kv_cache_bytes=512 << 20, speculation=SpeculationSettings(method))
            settings = worker_settings(folder, "cpu", id=f"attention-{method}", link="tcp")
            worker = AttentionWorker(settings, own, peers, sole_holder(folder))
            workers.append(Gated(stack.enter_context(contextlib.closing(worker))))
        take_turns(workers, [new_job([1, 2, 3], max_tokens=4)], TURN_S)  # warms up
        yield workers


def compare(part: str, workers: list[Gated], batches: Mapping[str, list[Job]]) -> list[str]:
    """One stream's speed is that after its first token. A batch's includes its prefill. Returns any miss."""
    gains = []
    for name, jobs in batches.items():
        before = workers[1].worker.measure().speculation
        off, auto = take_turns(workers, jobs, TURN_S)
        after = workers[1].worker.measure().speculation
        gains.append(off.seconds / auto.seconds if len(jobs) > 1 else off.decode_s / auto.decode_s)
        drafts = f"{after.accepted_tokens - before.accepted_tokens} of {after.drafted_tokens - before.drafted_tokens}"
        print(
            f"  {name}: {gains[-1]:.2f} times as fast, or {off.seconds / auto.seconds:.2f} with the prefill."
            f" {workers[0].made} tokens in {off.seconds:.1f} s when off; {drafts} drafted ones accepted",
            flush=True,
        )
    gain = statistics.median(gains)
    print(f"{part}: {gain:.2f} times as fast in the median, and from {min(gains):.2f} to {max(gains):.2f}", flush=True)
    return [f"{part} is {gain:.2f} times as fast, not {LEAST_GAIN[part]}"] if gain < LEAST_GAIN[part] else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--files", type=Path, nargs="+", default=library_files(10), help="to edit or quote")
    parser.add_argument("--tokens", type=int, default=600, help="the most in an edited file")
    parser.add_argument("--batches", type=int, default=3, help="of the standard workload at C=32")
    arguments = parser.parse_args()
    folder = fetch_model(arguments.model).folder
    questions = [f"{EDITS[n % len(EDITS)]}\n\n```\n{path.read_text()}```" for n, path in enumerate(arguments.files)]
    jobs = chat_jobs(folder, questions, arguments.tokens)
    edits = {"/".join(path.parts[-2:]): [job] for path, job in zip(arguments.files, jobs, strict=True)}
    essays = chat_jobs(folder, [f"Write an essay about {topic}." for topic in TOPICS], ESSAY_TOKENS)
    prompts = Prompts(folder)
    work = {
        "editing": edits,
        "prose": {topic: [job] for topic, job in zip(TOPICS, essays, strict=True)},
        "batch": {
            f"batch {number}": [new_job(prompt, max_tokens=OUTPUT_TOKENS) for prompt in prompts.take(32)]
            for number in range(1, arguments.batches + 1)
        },
    }
    misses = []
    if parts := [part for part in arguments.parts if part in work]:
        with off_and_auto(folder, {}) as workers:
            misses += [miss for part in parts for miss in compare(part, workers, work[part])]
    if "link" in arguments.parts:
        delay_s = ROUND_TRIP_S - round_trip_s(ROUND_TRIP_S / 2) / 2  # less the relay's own time
        print(f"The link's round trip takes {round_trip_s(delay_s) * 1000:.2f} ms.")
        with (
            ExpertProcess(folder, "cpu", changes={"link": "tcp"}) as experts,
            relay_to(experts.address.port, delay_s) as address,
            off_and_auto(folder, {EXPERT_ID: address}) as workers,
        ):
            misses += compare("link", workers, edits)
    exit_if_missed(misses)


if __name__ == "__main__":
    main()
