"""Choosing the workers of a prompt's answers: their own, the workers that may help, and a prefill worker."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from moesaic.protos.contracts.settings import DeploymentSettings, RouterSettings
from moesaic.protos.worker_pb2 import Job, PrefillOrder, Split
from moesaic.router.dispatch.answer import Answer
from moesaic.router.dispatch.worker_choice import WorkerChooser
from moesaic.router.dispatch.worker_pool import WorkerPool
from moesaic.router.dispatch.worker_stream import WorkerStream
from moesaic.router.prompts.builder import PreparedPrompt
from moesaic.router.scheduling.learned import LearnedScheduler, Offer
from moesaic.router.scheduling.lengths import Features
from moesaic.router.scheduling.split_degrees import choose_degrees

_MOST_SOURCES = 2  # how many other workers a job names, from which its worker may fetch cached KV blocks
_OPENING_BLOCK = 3  # whose key covers more than what a chat template writes into every prompt


class Placement(NamedTuple):
    """An answer's worker, and the fields that its job gets for that choice."""

    worker: str
    fields: Job


class Placer:
    """Applies the routing policies to one deployment's workers, and tells them how its answers go."""

    def __init__(
        self, settings: RouterSettings, deployment: DeploymentSettings, pool: WorkerPool, prefill_pool: WorkerPool
    ) -> None:
        self.settings = settings
        self.learned = LearnedScheduler()
        self._deployment = deployment
        self._pool = pool
        self._prefill_pool = prefill_pool
        self._chooser = WorkerChooser()
        self._prefill_chooser = WorkerChooser()
        self._prefilling: dict[Answer, WorkerStream] = {}

    def place(self, answers: Sequence[Answer], loads: Mapping[str, int]) -> list[Placement]:
        """Place the answers to one prompt among the workers in `loads`, which gives each one's open jobs."""
        prompt = answers[0].prompt
        serving = self._pool.serving
        self._chooser.keep_workers(self._cached_blocks(serving))
        holders = self._chooser.best_holders(prompt.block_keys)
        is_learning = self.settings.scheduling == "learned"
        uncached = {}
        if is_learning or self._deployment.split > 1 or self._deployment.prefill_min_tokens:
            uncached = _uncached_tokens(self._chooser, prompt, loads)
        if is_learning:
            placements = list(self._place_by_predictions(answers, loads, uncached))
        else:
            placements = [Placement(own, Job()) for own in self._chooser.choose(prompt.block_keys, loads, len(answers))]
        for answer, (name, fields) in zip(answers, placements, strict=True):
            self._stop_prefilling(answer)
            fields.cached_at.extend(self._sources(answer, name, holders))
        if uncached and not answers[0].is_suspect:  # a request that may kill workers must not reach more of them
            self._add_helpers(answers, placements, uncached)
        return placements

    def begin(self, answer: Answer) -> None:
        self._stop_prefilling(answer)
        self.learned.begin(answer, time.monotonic())

    def end(self, answer: Answer, tokens: int | None) -> None:
        self._stop_prefilling(answer)
        self.learned.end(answer, tokens)

    def _cached_blocks(self, streams: Mapping[str, WorkerStream]) -> dict[str, int]:
        return {name: own.load.total_blocks if self._deployment.prefix_cache else 0 for name, own in streams.items()}

    def _sources(self, answer: Answer, worker: str, holders: Sequence[str]) -> list[str]:
        """The addresses of other workers that may have more of its tokens."""
        streams = self._pool.streams
        earlier = [answer.worker, *(answer.prompt.resume_token.workers if answer.prompt.received else ())]
        others = [
            own for own in (*earlier, *([] if worker in holders else holders)) if own != worker and own in streams
        ]
        addresses = [str(streams[own].address) for own in dict.fromkeys(others)]
        return addresses[:_MOST_SOURCES] if self._deployment.prefix_cache else []

    def _place_by_predictions(
        self, answers: Sequence[Answer], loads: Mapping[str, int], uncached: Mapping[str, int]
    ) -> Iterator[Placement]:
        prompt = answers[0].prompt
        now_s = time.monotonic()
        uncached = dict(uncached)
        fair = None if self.learned.is_trusted else self._chooser.choose(prompt.block_keys, loads, len(answers))
        for index, answer in enumerate(answers):
            offers = {name: self._offer(name, uncached[name]) for name in ([fair[index]] if fair else loads)}
            placed = self.learned.place(answer, _features(answer), offers, answer.due_s, now_s, self.settings.ageing_s)
            if not fair and uncached[placed.worker]:
                self._chooser.remember(placed.worker, prompt.block_keys)
                uncached[placed.worker] = 0
            yield Placement(placed.worker, Job(handicap_s=placed.delay_s))

    def _offer(self, worker: str, uncached_tokens: int) -> Offer:
        offer = self._pool.streams[worker].offer(uncached_tokens)
        if 0 < self._deployment.prefill_min_tokens <= uncached_tokens and (serving := self._prefill_pool.serving):
            return offer._replace(prefill=next(iter(serving.values())).offer(uncached_tokens).speed)
        return offer

    def _add_helpers(
        self, answers: Sequence[Answer], placements: Sequence[Placement], uncached: Mapping[str, int]
    ) -> None:
        """Add to the jobs the idle workers that may share the prompt, and a prefill worker."""
        owners = {own.worker for own in placements}
        others = [stream for name, stream in self._pool.serving.items() if name not in owners]
        name, fields = placements[0]
        fields.split.CopyFrom(self._split(self._pool.streams[name], others, uncached[name], answers[0].length))
        # The worker decides, since only it knows what it has cached.
        if 0 < self._deployment.prefill_min_tokens <= answers[0].length and self._prefill_pool.serving:
            is_likely = uncached[name] >= self._deployment.prefill_min_tokens
            order = self._order_prefill(answers[0], is_likely)
            for placement in placements:
                placement.fields.prefill.CopyFrom(order)

    def _split(
        self, owner: WorkerStream, others: Iterable[WorkerStream], uncached_tokens: int, context_tokens: int
    ) -> Split:
        """Pick idle workers to share the job: first those on the owner's node, then those asked longest ago."""
        idle = [own for own in others if own.can_help and own is not owner]
        idle.sort(key=lambda own: (own.address.host != owner.address.host, own.last_asked_s))
        degrees = choose_degrees(self._deployment, uncached_tokens, context_tokens, len(idle))
        helpers = idle[: max(degrees) - 1]
        for helper in helpers:
            helper.last_asked_s = time.monotonic()
        return Split(helpers=[str(own.sibling_address) for own in helpers], **degrees._asdict())

    def _order_prefill(self, answer: Answer, is_likely: bool) -> PrefillOrder:
        """Pick the prefill worker with the fewest tokens to compute. `is_likely` is whether it will get the prompt."""
        serving = self._prefill_pool.serving
        chooser = self._prefill_chooser
        chooser.keep_workers(self._cached_blocks(serving))
        uncached = _uncached_tokens(chooser, answer.prompt, serving)
        ordered = {name: sum(stream.orders.values()) for name, stream in serving.items()}
        usual_tokens = (answer.length + sum(ordered.values())) / (1 + len(self._prefilling))

        def tokens(name: str) -> float:
            stream = serving[name]
            of_other_routers = max(stream.load.running + stream.load.waiting - len(stream.orders), 0)
            return uncached[name] + ordered[name] + of_other_routers * usual_tokens

        stream = serving[min(serving, key=tokens)]
        stream.orders[answer] = uncached[stream.id] if is_likely else 0
        self._prefilling[answer] = stream
        if is_likely:
            chooser.remember(stream.id, answer.prompt.block_keys)
        split = self._split(stream, serving.values(), uncached[stream.id], 0)
        return PrefillOrder(address=str(stream.address), split=split)

    def _stop_prefilling(self, answer: Answer) -> None:
        if stream := self._prefilling.pop(answer, None):
            del stream.orders[answer]


def _uncached_tokens(chooser: WorkerChooser, prompt: PreparedPrompt, workers: Iterable[str]) -> dict[str, int]:
    return {name: len(prompt.tokens) - chooser.cached_tokens(name, prompt.block_keys) for name in workers}


def _features(answer: Answer) -> Features:
    prompt = answer.prompt
    opening = b"".join(prompt.block_keys[_OPENING_BLOCK : _OPENING_BLOCK + 1])
    max_tokens = prompt.sampling.max_tokens
    return Features(
        answer.tenant, prompt.has_chat_format, bool(prompt.grammar), max_tokens, len(prompt.tokens), opening
    )
