"""How long requests wait at one attention worker, whether they arrive at once or at random. It does no I/O.

The worker runs one step after another, as its scheduler does. Each decoding sequence takes one token of a step, and the
waiting prompts share the rest in order of arrival. A request also waits while the most sequences are running.
"""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

MAX_UTILIZATION = 0.9  # of the rate at which the queue would grow without end
_SLOWEST_SHARE = 0.05  # the requests beyond the 95th percentile
_BURST_SAMPLES = 200
_BISECTIONS = 14
_LIGHTEST_LOAD = 1e-6  # of the heaviest; anything less counts as no load


class Latency(NamedTuple):
    """What requests wait for. The first token's time runs from the request's arrival."""

    first_token_s: float  # the mean
    first_token_p95_s: float
    between_tokens_s: float  # the mean


class LatencyTarget(NamedTuple):
    """The most that the first token may take at the 95th percentile, and each later one on average."""

    first_token_s: float = math.inf
    between_tokens_s: float = math.inf

    def share_taken(self, latency: Latency) -> float:
        """The larger of the two times, each divided by its limit. The target is met if that is at most 1."""
        return max(latency.first_token_p95_s / self.first_token_s, latency.between_tokens_s / self.between_tokens_s)


@dataclass(frozen=True)
class Worker:
    """An attention worker that serves equal requests."""

    step_s: Callable[[float, float], float]  # for this many tokens of prompts, and this many decoding sequences
    batch_tokens: int
    max_running: int
    prompt_tokens: int
    output_tokens: int

    def prefill_s(self, tokens: float, decoding: float, waiting_tokens: float = 0) -> float:
        """The time until `tokens` of prompts are computed. Those that wait behind them fill up the last step."""
        room = self.batch_tokens - math.floor(decoding)
        full_steps = math.ceil(tokens / room) - 1
        last_s = self.step_s(min(tokens + waiting_tokens - full_steps * room, room), decoding)
        return last_s + (full_steps * self.step_s(room, decoding) if full_steps else 0)


def burst_latency(worker: Worker, requests: int) -> Latency:
    """For requests that arrive at once, and run in waves of `max_running`. Later tokens are timed in pure decode."""
    prompt = worker.prompt_tokens
    decode_steps = worker.output_tokens - 1
    wave = min(requests, worker.max_running)
    decode_s = worker.step_s(0, wave)
    most_decoding = worker.batch_tokens * decode_steps / (prompt + decode_steps)  # then as many finish as start
    in_first_step = max(worker.batch_tokens / prompt, 1)

    # A later wave's prompts replace the sequences of the wave before, so they share their steps with the others.
    others = min(max(wave - in_first_step, 0), most_decoding)
    prefill_steps = math.ceil(wave * prompt / (worker.batch_tokens - others))
    lifetime_steps = math.ceil(prompt / (worker.batch_tokens - others)) + decode_steps
    wave_s = worker.prefill_s(wave * prompt, others) + max(lifetime_steps - prefill_steps, 0) * decode_s

    def first_token_s(share: float) -> float:
        waves, ahead = divmod(math.ceil(share * requests) - 1, wave)
        decoding = others if waves else min(max(ahead + 1 - in_first_step, 0) / 2, most_decoding)
        behind = min(wave, requests - waves * wave) - ahead - 1
        return waves * wave_s + worker.prefill_s((ahead + 1) * prompt, decoding, behind * prompt)

    samples = min(requests, _BURST_SAMPLES)
    mean_s = statistics.fmean(first_token_s((index + 0.5) / samples) for index in range(samples))
    return Latency(mean_s, first_token_s(1 - _SLOWEST_SHARE), decode_s)


class _Steps(NamedTuple):
    """A worker's steps under a steady load."""

    qps: float
    decoding: float  # the mean number of sequences that decode in one
    mean_s: float
    with_prompts_s: float
    decode_s: float


class PoissonQueue:
    """A worker whose requests arrive at random, at a steady rate.

    Everything follows from the load, which is the mean number of requests that arrive during one step.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._lifetime_steps = math.ceil(worker.prompt_tokens / worker.batch_tokens) + worker.output_tokens - 1
        request_tokens = worker.prompt_tokens + worker.output_tokens - 1
        self._heaviest_load = worker.batch_tokens / request_tokens  # it fills every step
        self._full_load = min(worker.max_running / self._lifetime_steps, self._heaviest_load)
        self._full_qps = self._steps(self._full_load).qps

    def highest_qps(self, target: LatencyTarget) -> float:
        """The most requests a second at which the target is met. It is 0 if a request that comes alone misses it."""

        def is_met(load: float, steps: _Steps) -> bool:
            if steps.qps > MAX_UTILIZATION * self._full_qps:
                return False
            return target.share_taken(self._latency(load, steps)) <= 1

        load = self._highest_load(is_met)
        return self._steps(load).qps if load else 0

    def latency(self, qps: float) -> Latency:
        """`qps` must be at most a result of `highest_qps`."""
        load = self._highest_load(lambda load, steps: steps.qps <= qps) if qps else 0
        return self._latency(load, self._steps(load))

    def _highest_load(self, holds: Callable[[float, _Steps], bool]) -> float:
        low = _LIGHTEST_LOAD * self._heaviest_load
        high = self._heaviest_load
        if not holds(low, self._steps(low)):
            return 0
        for _ in range(_BISECTIONS):
            middle = math.sqrt(low * high)
            if middle < self._full_load and holds(middle, self._steps(middle)):
                low = middle
            else:
                high = middle
        return low

    def _steps(self, load: float) -> _Steps:
        """These are the steps that a running request sees, so one of the decoding sequences is its own."""
        worker = self._worker
        others = load * (worker.output_tokens - 1)
        decoding = min(others + 1, worker.max_running)
        room = worker.batch_tokens - others
        full_steps = worker.prompt_tokens / room  # for each prompt
        full_share = min(load * full_steps, 1)
        partial_share = -math.expm1(-load * (math.ceil(full_steps) - full_steps))  # a prompt seldom fills its last step
        share = full_share + (1 - full_share) * partial_share
        decode_s = worker.step_s(0, decoding)
        beside_prompts = min(decoding, worker.max_running - 1)
        with_prompts_s = worker.step_s(load * worker.prompt_tokens / share, beside_prompts) if share else decode_s
        mean_s = share * with_prompts_s + (1 - share) * decode_s
        return _Steps(load / mean_s, others, mean_s, with_prompts_s, decode_s)

    def _latency(self, load: float, steps: _Steps) -> Latency:
        """A request waits for the step under way, for a place among the running, and for the prompts before it."""
        worker = self._worker
        prompt = worker.prompt_tokens
        room = worker.batch_tokens - steps.decoding
        running = load * self._lifetime_steps
        own_s = worker.prefill_s(prompt, steps.decoding, load * prompt)

        utilization = steps.qps / self._full_qps
        all_taken = utilization ** max(worker.max_running - running, 1)  # exact for one place
        for_place = _Wait(all_taken, 1 / (2 * self._full_qps * (1 - utilization)))

        # The wait for a place already covers the step under way and the prompts of those that hold the places.
        full_step_s = worker.step_s(room, steps.decoding)
        prompt_s = prompt / room * full_step_s
        prompts_busy = min(steps.qps * prompt_s, 1 - _LIGHTEST_LOAD)
        for_prompts = _Wait((1 - all_taken) * prompts_busy, prompt_s / 2 / (1 - prompts_busy))
        step_s = (1 - all_taken) * -math.expm1(-running) * steps.mean_s
        mean_s = own_s + step_s / 2 + for_prompts.mean_s + for_place.mean_s
        p95_s = own_s + step_s + for_prompts.p95_s + for_place.p95_s

        # Steps with prompts are long, so more requests arrive during them. Their prompts delay this one's next tokens.
        followers = steps.qps * (own_s + for_prompts.mean_s) * max(1 - steps.mean_s / steps.with_prompts_s, 0)
        delayed_share = -math.expm1(-followers * prompt / room / max(worker.output_tokens - 1, 1))
        between_s = steps.mean_s + delayed_share * (full_step_s - steps.mean_s)
        return Latency(mean_s, max(p95_s, mean_s), between_s if worker.max_running > 1 else steps.decode_s)


class _Wait(NamedTuple):
    """A wait that befalls a request with some chance."""

    chance: float
    length_s: float  # the mean, for those that wait

    @property
    def mean_s(self) -> float:
        return self.chance * self.length_s

    @property
    def p95_s(self) -> float:
        """A rare wait is mostly for what is left of one request, so it is spread evenly and not exponentially."""
        ratio = max(self.chance / _SLOWEST_SHARE, 1)
        return self.length_s * max(math.log(ratio), 2 * (1 - 1 / ratio))
