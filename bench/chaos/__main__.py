"""Load under random faults and bad requests. No stream may be lost, changed or blamed, and nothing may leak."""

import argparse
import contextlib
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench.chaos.bad_requests import BadRequests, bad_requests
from bench.chaos.faults import FAULTS, REPLACE_AFTER_S, inflict
from bench.chaos.leaks import holdings, leaks
from bench.chaos.target import Target
from bench.chaos.tiny import write_tiny_granite
from bench.harness.checked_streams import Request, await_settled, await_true, varied_requests
from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.router.client import MoesaicError

_START = {"attention": 2, "experts": 2}
_SETTINGS = {f"{pool}.workers": size for pool, size in _START.items()}
_SETTINGS |= {"attention.kv_cache": 256 << 20, "replace_after_s": REPLACE_AFTER_S}
_TOKENS = 24
_LONG_PROMPT_TOKENS = 600  # more than one step holds
_BLAME = "ends the workers that run it"


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.chaos", description=__doc__)
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--model", default=DEFAULT_MODEL)
    model.add_argument("--tiny", action="store_true", help="Granite's layers, experts and tokenizer, with tiny weights")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--every-s", type=float, default=15, help="the mean time between events")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=list(FAULTS), metavar="NAME", help="%(choices)s")
    return parser.parse_args()


def _ordinary_requests(rng: random.Random) -> list[list[Request]]:
    """For each of two routers."""
    short = varied_requests([rng.choices(range(256), k=rng.randrange(4, 40)) for _ in range(8)], _TOKENS)
    long = varied_requests([rng.choices(range(256), k=_LONG_PROMPT_TOKENS)], _TOKENS)
    schema = {"type": "array", "items": {"type": "integer"}, "minItems": _TOKENS}
    guided: Request = "Some primes:", {"json_schema": schema, "max_tokens": _TOKENS, "seed": 3, "logprobs": 2}
    tools = [{"type": "function", "function": {"name": "ping"}}]
    question = [{"role": "user", "content": "Ping."}]
    calling: Request = question, {"tools": tools, "tool_choice": "required", "max_tokens": _TOKENS, "seed": 4}
    return [[*short[:4], *long, calling], [*short[4:], guided]]


def _shuffled_rounds(names: Sequence[str], rng: random.Random) -> Iterator[str]:
    """So that no fault comes twice before each has come once."""
    while True:
        yield from rng.sample(names, len(names))


class Run:
    def __init__(self, target: Target, seed: int) -> None:
        self._target, self._rng = target, random.Random(seed)
        self._streams = [router.streams for router in target.routers]
        self._bad_requests = bad_requests(target.client.describe().max_model_len)
        self._senders = [
            BadRequests(router.http_address, router.outages, self._bad_requests, seed + index)
            for index, router in enumerate(target.routers)
        ]
        self._hits, self._misses = Counter[str](), Counter[str]()
        self._problems: list[str] = []

    def run(self, names: Sequence[str], minutes: float, every_s: float) -> None:
        with self._load():  # whatever starts at its first use is no leak
            for sender in self._senders:
                for request in self._bad_requests:
                    sender.send(request)
        before, started_s = holdings(self._target), time.monotonic()
        try:
            with self._load():
                for name in _shuffled_rounds(names, self._rng):
                    time.sleep(self._rng.uniform(0, 2 * every_s))
                    if (elapsed_s := time.monotonic() - started_s) > 60 * minutes:
                        break
                    has_hit = inflict(name, self._target, self._rng)
                    (self._hits if has_hit else self._misses)[name] += 1
                    print(f"{elapsed_s:4.0f} s: {name}{'' if has_hit else ' (missed)'}", flush=True)
                self._await_recovery()
        except (MoesaicError, TimeoutError) as error:
            self._problems.append(f"the cluster did not recover: {error}")
            return
        with contextlib.suppress(TimeoutError):
            await_true(lambda: not leaks(before, holdings(self._target)), 60)
        after = holdings(self._target)
        print("; ".join(f"{name}: {before[name]} then {after[name]}" for name in sorted(before | after)))
        self._problems += [f"leaked: {name}" for name in leaks(before, after)]

    def report(self) -> bool:
        """Prints the counts, and returns whether the run has passed."""
        faults = [fault for streams in self._streams for fault in streams.faults]
        kinds = Counter("changed" if f.endswith(" changed") else "blamed" if _BLAME in f else "lost" for f in faults)
        unrefused = [fault for sender in self._senders for fault in sender.faults]
        print(f"{self._hits.total()} faults:", ", ".join(f"{n} {name}" for name, n in sorted(self._hits.items())))
        print(f"{self._misses.total()} more found nothing to hit, or hit only a part.")
        print(
            f"{sum(own.whole for own in self._streams)} streams ended whole,"
            f" and {sum(own.cancelled for own in self._streams)} were cancelled."
        )
        print(f"{kinds['lost']} were lost, {kinds['changed']} changed and {kinds['blamed']} blamed.")
        print(f"{sum(own.refused for own in self._senders)} bad requests got a 4xx, and {len(unrefused)} did not.")
        print(f"The cluster's log has {self._target.log.read_text().count('Traceback')} tracebacks: {self._target.log}")
        problems = Counter([*faults, *unrefused, *self._problems])
        for problem, count in problems.most_common():
            print(f"{count} x {problem}")
        return not problems

    @contextlib.contextmanager
    def _load(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for streams, sender in zip(self._streams, self._senders, strict=True):
                stack.enter_context(streams)
                stack.enter_context(sender)
            yield
            for streams in self._streams:
                streams.await_turn()

    def _await_recovery(self) -> None:
        def takes_the_order() -> bool:
            with contextlib.suppress(MoesaicError):  # until there is a controller
                self._target.client.scale(attention=_START["attention"], experts=_START["experts"])
                return True
            return False

        self._target.await_routers()
        await_true(takes_the_order)
        time.sleep(2)  # for the last kill to be noticed
        await_settled(self._target.client)


def main() -> None:
    arguments = _parse_arguments()
    with tempfile.TemporaryDirectory() as folder, Target() as target:
        model = write_tiny_granite(Path(folder)) if arguments.tiny else arguments.model
        model = Path(model).resolve() if Path(model).exists() else model  # `serve` runs in another folder
        target.start(str(model), _SETTINGS, _ordinary_requests(random.Random(arguments.seed)))
        run = Run(target, arguments.seed)
        try:
            run.run(arguments.faults, arguments.minutes, arguments.every_s)
        finally:
            has_passed = run.report()
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
