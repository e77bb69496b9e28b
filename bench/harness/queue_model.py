"""A simulated cluster for the router's scheduling policies.

Each worker has a fixed number of places, and its real queue. An answer holds a place for the time of its prompt and of
its tokens, whatever else runs. The policies are the real ones; only the workers and the clock are simulated.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from moesaic.router.dispatch.worker_choice import WorkerChooser
from moesaic.router.scheduling.learned import LearnedScheduler, Offer
from moesaic.router.scheduling.lengths import Features
from moesaic.router.scheduling.worker_speed import WorkerSpeed
from moesaic.workers.attention.scheduling.waiting_queue import WaitingQueue

Policy = Literal["first come", "fair", "learned", "lengths known"]
AGEING_S = 10.0  # the default
_MAX_TOKENS = 1 << 17  # the traces do not say, so it is the same for all
PROMPT_TOKENS_PER_STEP = 20  # a decode step takes as long as so many tokens of a prompt


class Request(NamedTuple):
    """One request of a trace."""

    arrived_s: float
    is_chat: bool
    prompt_tokens: int
    output_tokens: int

    @property
    def steps(self) -> float:
        """Its cost, in decode steps."""
        return self.prompt_tokens / PROMPT_TOKENS_PER_STEP + self.output_tokens


@dataclass(eq=False)
class _Job:
    """As much of a `Sequence` as a queue needs."""

    number: int
    due_s: float
    tenant: str = ""


@dataclass
class _Worker:
    places: int
    speed: WorkerSpeed = field(default_factory=WorkerSpeed)
    queue: Any = field(default_factory=WaitingQueue)
    running: int = 0

    @property
    def jobs(self) -> int:
        return self.running + len(self.queue)


def step_s_for_load(requests: Sequence[Request], places: int, load: float) -> float:
    """The time of a step with which these requests fill that share of the places."""
    span_s = requests[-1].arrived_s - requests[0].arrived_s
    return load * places * span_s / sum(request.steps for request in requests)


def queue_times(requests: Sequence[Request], policy: Policy, workers: int, places: int, step_s: float) -> list[float]:
    """How long each request waits for a place. The first and the last policy have one queue for all workers' places."""
    is_pooled = policy in ("first come", "lengths known")
    pool = {"all": _Worker(workers * places)} if is_pooled else {str(own): _Worker(places) for own in range(workers)}
    chooser = WorkerChooser()
    chooser.keep_workers(dict.fromkeys(pool, 0))
    learned = LearnedScheduler()
    waits = [0.0] * len(requests)
    endings: list[tuple[float, int, str]] = []

    def admit(name: str, now_s: float) -> None:
        worker = pool[name]
        while worker.running < worker.places and (job := worker.queue.first()):
            worker.queue.take(job)
            worker.queue.close(job)
            worker.running += 1
            learned.begin(job.number, now_s)
            waits[job.number] = now_s - requests[job.number].arrived_s
            heapq.heappush(endings, (now_s + requests[job.number].steps * step_s, job.number, name))

    def run_until(time_s: float) -> None:
        while endings and endings[0][0] <= time_s:
            now_s, number, name = heapq.heappop(endings)
            request = requests[number]
            pool[name].running -= 1
            pool[name].speed.note_step(
                request.prompt_tokens, 1, request.prompt_tokens * step_s / PROMPT_TOKENS_PER_STEP
            )
            pool[name].speed.note_step(pool[name].running, pool[name].running, step_s)
            learned.end(number, request.output_tokens)
            admit(name, now_s)

    for number, request in enumerate(requests):
        run_until(now_s := request.arrived_s)
        [name] = chooser.choose([], {name: own.jobs for name, own in pool.items()})
        job = _Job(number, request.steps if policy == "lengths known" else now_s)
        if policy == "learned":
            allowed = pool if learned.is_trusted else {name: pool[name]}
            offers = {
                name: Offer(own.speed, request.prompt_tokens, own.running, len(own.queue))
                for name, own in allowed.items()
            }
            features = Features("", request.is_chat, False, _MAX_TOKENS, request.prompt_tokens)
            name, delay_s = learned.place(number, features, offers, now_s, now_s, AGEING_S)
            job.due_s += delay_s
        pool[name].queue.add(job)
        admit(name, now_s)
    run_until(float("inf"))
    return waits
