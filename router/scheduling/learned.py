"""The policy of `router.scheduling: learned`: cheap requests first, each where it should finish soonest."""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from statistics import fmean
from typing import NamedTuple

from moesaic.router.scheduling.lengths import Features, LengthPredictor
from moesaic.router.scheduling.worker_speed import WorkerSpeed

MOST_DELAY = 5  # times `router.ageing_s`: the most that a request is put back in the queue for its cost
_HALF_DELAY_COST = 2.0  # times the usual cost: a request that costs so much gets half of that delay
_JUDGED_PAIRS = 100
_LEAST_PAIRS = 30
_TRUSTED_FROM = 0.7  # of `accuracy`. Guessing gets 0.5.
_TRUSTED_DOWN_TO = 0.62
_LEAST_LEFT = 0.25  # of its predicted tokens, for an answer that has outlasted most of them
_SMOOTHING = 0.02
_SAMPLE = 32
_UNMEASURED_STEP_S = 0.02
_PROMPT_TOKENS_PER_STEP = 50  # the cost of a decode step in a prompt's tokens, until one of the two is measured


def priority_level_s(scheduling: str, ageing_s: float) -> float:
    """The wait that makes up for one level of priority. It is longer than any delay for a cost."""
    return (MOST_DELAY + 1) * ageing_s if scheduling == "learned" else ageing_s


class Offer(NamedTuple):
    """One worker as a candidate for an answer: its speed, its load, and the prompt tokens that it has not cached."""

    speed: WorkerSpeed
    uncached_tokens: int
    running: int  # these two count all routers' jobs
    waiting: int
    prefill: WorkerSpeed | None = None  # of the prefill pool, if that would compute the uncached tokens

    @property
    def prompt_token_s(self) -> float:
        return (self.prefill or self.speed).prompt_token_s


class Placed(NamedTuple):
    """Where an answer goes, and how much later than its arrival it queues there."""

    worker: str
    delay_s: float


class _Rates(NamedTuple):
    prompt_token_s: float
    decode_step_s: float

    def cost_s(self, uncached_tokens: float, output_tokens: float) -> float:
        return uncached_tokens * self.prompt_token_s + output_tokens * self.decode_step_s


@dataclass(slots=True)
class _Open:
    """An answer that has been placed and has not ended."""

    features: Features
    predicted_tokens: float
    worker: str = ""
    uncached_tokens: int = 0
    is_pooled: bool = False  # whether the prefill pool computes its prompt
    due_s: float = 0.0  # its place in the queue
    cost_s: float = 0.0
    begun_s: float = 0.0


@dataclass(slots=True)
class _Work:
    """This router's answers on one worker."""

    queued: dict[Hashable, _Open] = field(default_factory=dict)
    running: dict[Hashable, _Open] = field(default_factory=dict)
    places: int = 0  # how many answers the worker ran when it last had a queue; 0 if it has had none


class LearnedScheduler:
    """Predicts what each answer will cost, and learns from it when it ends. Callers name an answer by any key.

    The cost only shifts an answer's place in its own tenant's queue, so tenants' shares are untouched.
    """

    def __init__(self) -> None:
        self.is_trusted = False  # whether its predictions have lately been good enough to use
        self._lengths = LengthPredictor()
        self._open: dict[Hashable, _Open] = {}
        self._work: dict[str, _Work] = {}
        self._rates = _Rates(_UNMEASURED_STEP_S / _PROMPT_TOKENS_PER_STEP, _UNMEASURED_STEP_S)
        self._usual_cost_s = 0.0
        self._last_costs: tuple[float, float] | None = None  # predicted and real
        self._pairs = 0  # of consecutive answers
        self._all_gaps_s = 0.0  # a fading sum of the differences in cost within those pairs
        self._right_gaps_s = 0.0  # the same, over the pairs that it ranked rightly

    @property
    def accuracy(self) -> float:
        """The share of recent pairs of answers in which it picked the cheaper, each weighted by their difference."""
        return self._right_gaps_s / self._all_gaps_s if self._all_gaps_s else 0.0

    def place(
        self,
        key: Hashable,
        features: Features,
        offers: Mapping[str, Offer],
        due_s: float,
        now_s: float,
        ageing_s: float,
    ) -> Placed:
        """Choose among the offers. `due_s` is the answer's place in the queue under the fair policy.

        Unless it `is_trusted`, there is no delay, and the caller should give only the offer that the fair policy picks.
        """
        self._unplace(key)
        answer = self._open.setdefault(key, _Open(features, self._lengths.predict(features)))
        self._rates = _mean_rates(offers.values(), self._rates)
        least_uncached = min(offer.uncached_tokens for offer in offers.values())
        cost_s = self._rates.cost_s(least_uncached, answer.predicted_tokens)
        self._usual_cost_s += (_SMOOTHING if self._usual_cost_s else 1) * (cost_s - self._usual_cost_s)
        weight = cost_s / (cost_s + _HALF_DELAY_COST * self._usual_cost_s)
        delay_s = MOST_DELAY * ageing_s * weight if self.is_trusted else 0.0
        answer.due_s = due_s + delay_s
        answer.worker = min(offers, key=lambda name: self._finish_s(answer, name, offers[name], now_s))
        offer = offers[answer.worker]
        for other in offers.values():
            if offer.running and not other.running:
                other.speed.pass_over()
        answer.uncached_tokens = offer.uncached_tokens
        answer.is_pooled = offer.prefill is not None
        answer.cost_s = _mean_rates([offer], self._rates).cost_s(offer.uncached_tokens, answer.predicted_tokens)
        self._work.setdefault(answer.worker, _Work()).queued[key] = answer
        return Placed(answer.worker, delay_s)

    def begin(self, key: Hashable, now_s: float) -> None:
        """Record that the answer's worker has taken it from the queue."""
        if answer := self._open.get(key):
            answer.begun_s = now_s
            work = self._work[answer.worker]
            work.queued.pop(key, None)
            work.running[key] = answer

    def end(self, key: Hashable, tokens: int | None) -> None:
        """Learn from an answer that has ended. `tokens` is None if it was cut short, and then nothing is learnt."""
        self._unplace(key)
        if (answer := self._open.pop(key, None)) and tokens is not None:
            self._lengths.observe(answer.features, tokens)
            self._judge(*(self._rates.cost_s(answer.uncached_tokens, own) for own in (answer.predicted_tokens, tokens)))

    def _unplace(self, key: Hashable) -> None:
        if (answer := self._open.get(key)) and (work := self._work.get(answer.worker)):
            work.queued.pop(key, None)
            work.running.pop(key, None)
            if not (work.queued or work.running):
                del self._work[answer.worker]

    def _finish_s(self, answer: _Open, worker: str, offer: Offer, now_s: float) -> tuple[float, int]:
        """The time until the answer would end there, and to break ties, the jobs that are there."""
        work = self._work.get(worker) or _Work()
        own_jobs = len(work.queued) + len(work.running)
        jobs = max(offer.running + offer.waiting, own_jobs)
        if offer.waiting or 0 < work.places < offer.running:  # a queue may also have been for a step's tokens
            work.places = max(offer.running, 1)
        in_step = min(jobs + 1, work.places or jobs + 1)
        rates = _Rates(
            offer.prompt_token_s or self._rates.prompt_token_s,
            offer.speed.decode_step_s(in_step) or self._rates.decode_step_s,
        )

        def is_ahead(other: _Open) -> bool:
            return other.due_s <= answer.due_s and not other.is_pooled

        ahead_tokens = _total(work.queued, lambda own: own.uncached_tokens if is_ahead(own) else 0)
        wait_s = ahead_tokens * rates.prompt_token_s
        if 0 < work.places <= jobs:
            left_s = _total(work.running, lambda own: max(own.begun_s + own.cost_s - now_s, _LEAST_LEFT * own.cost_s))
            ahead_s = _total(work.queued, lambda own: own.cost_s if is_ahead(own) else 0)
            of_other_routers_s = (jobs - own_jobs) * self._usual_cost_s
            wait_s = max(wait_s, (left_s / work.places + ahead_s + of_other_routers_s) / work.places)
        return offer.speed.round_trip_s + wait_s + rates.cost_s(offer.uncached_tokens, answer.predicted_tokens), jobs

    def _judge(self, predicted_s: float, real_s: float) -> None:
        """Score the prediction of whether this answer or the last one would cost more, and update `is_trusted`."""
        if self._last_costs:
            predicted_gap_s = predicted_s - self._last_costs[0]
            gap_s = real_s - self._last_costs[1]
            kept = 1 - 1 / _JUDGED_PAIRS
            self._pairs += 1
            self._all_gaps_s = kept * self._all_gaps_s + abs(gap_s)
            self._right_gaps_s = kept * self._right_gaps_s + (abs(gap_s) if predicted_gap_s * gap_s > 0 else 0)
        self._last_costs = predicted_s, real_s
        least = _TRUSTED_DOWN_TO if self.is_trusted else _TRUSTED_FROM
        self.is_trusted = self._pairs >= _LEAST_PAIRS and self.accuracy >= least


def _total(answers: Mapping[Hashable, _Open], part: Callable[[_Open], float]) -> float:
    """The sum of `part` over the answers. It is estimated from a sample, so that thousands do not stall the router."""
    sample = list(islice(answers.values(), 0, None, len(answers) // _SAMPLE + 1))
    return sum(map(part, sample)) * len(answers) / len(sample) if sample else 0.0


def _mean_rates(offers: Collection[Offer], otherwise: _Rates) -> _Rates:
    prompts = filter(None, (own.prompt_token_s for own in offers))
    steps = filter(None, (own.speed.decode_step_s(max(own.running, 1)) for own in offers))
    return _Rates(fmean(list(prompts) or [otherwise.prompt_token_s]), fmean(list(steps) or [otherwise.decode_step_s]))
