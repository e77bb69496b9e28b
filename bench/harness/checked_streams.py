"""Streams that are checked against an undisturbed run. The tests use them too."""

import contextlib
import itertools
import math
import os
import random
import signal
import threading
import time
from collections.abc import Callable, Sequence
from typing import Self, TypeAlias

from moesaic.protos.admin_pb2 import StatusReply, WorkerStatus
from moesaic.router.client import Client, GenerateReply, MoesaicError, Prompt, RequestOptions
from moesaic.router.messages.join_replies import join_replies

Request: TypeAlias = tuple[Prompt, RequestOptions]

_STYLES: list[RequestOptions] = [
    {"temperature": 0},
    {"seed": 1},
    {"seed": 7, "top_p": 0.9, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "prompt_logprobs": 2},
]


def varied_requests(prompts: Sequence[Prompt], max_tokens: int) -> list[Request]:
    common: RequestOptions = {"max_tokens": max_tokens, "ignore_eos": True, "logprobs": 2}
    return [(prompt, common | style) for prompt, style in zip(prompts, itertools.cycle(_STYLES))]


def bits(reply: GenerateReply) -> tuple[object, ...]:
    """All of a reply that must not depend on the topology, the batch, the cache or a failure."""
    scores = [entry.SerializeToString() for entry in (*reply.prompt_logprobs, *reply.logprobs)]
    return reply.text, list(reply.token_ids), scores


def await_true(condition: Callable[[], object], timeout_s: float = 200) -> None:
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline_s:
            raise TimeoutError(f"{condition} never held")
        time.sleep(0.05)


def ready_workers(client: Client, role: str) -> list[WorkerStatus]:
    return [worker for worker in client.status().workers if (worker.role, worker.state) == (role, "ready")]


def await_settled(client: Client, without: int = 0) -> None:
    """Until all pools have their sizes, nothing is suspect, and the process `without` has been replaced."""

    def is_settled(status: StatusReply) -> bool:
        pools, workers = status.scaling.pools, status.workers
        states = sorted((worker.role, worker.state) for worker in workers)
        wanted = [(role, "ready") for role in pools for _ in range(pools[role].wanted)]
        wanted += [("attention", "standby")] * pools["attention"].standby
        wanted *= status.groups.count.wanted or 1
        are_linked = all(
            worker.links.keys() == {own.id for own in workers if (own.role, own.group) == ("expert", worker.group)}
            for worker in workers
            if worker.role == "attention"
        )
        return states == sorted(wanted) and are_linked and not any(w.suspect or w.pid == without for w in workers)

    await_true(lambda: is_settled(client.status()))


class Outages:
    """When one router was killed on purpose, which is the only excuse for an HTTP request that fails."""

    def __init__(self) -> None:
        self.is_down = False
        self._ended_s = -math.inf

    def begin(self) -> None:
        """Before the kill."""
        self.is_down = True

    def end(self) -> None:
        """Once its replacement is ready."""
        self._ended_s = time.monotonic()
        self.is_down = False

    def excuses(self, started_s: float) -> bool:
        """For a request that began then, and has just failed."""
        return self.is_down or started_s < self._ended_s


class Streams:
    """Each request is sent again and again, on a thread of its own."""

    def __init__(self, client: Client, requests: Sequence[Request], cancel_share: float = 0.0) -> None:
        """First runs them undisturbed, one at a time."""
        self.faults: list[str] = []  # streams that failed or changed
        self.whole = self.cancelled = 0
        self.client = client
        self._requests, self._cancel_share = requests, cancel_share
        self._expected = [client.generate(prompt, **options) for prompt, options in requests]
        self._ends = [0] * len(requests)

    def __enter__(self) -> Self:
        self.longest_pause_s = 0.0  # between two tokens of one stream
        self.tokens = [0] * len(self._requests)  # of each open stream
        self._is_ending = False
        self._threads = [threading.Thread(target=self._repeat, args=(index,)) for index in range(len(self._requests))]
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        """Open streams run to their end."""
        self.start_no_more()
        for thread in self._threads:
            thread.join()

    def start_no_more(self) -> None:
        self._is_ending = True

    def await_turn(self) -> None:
        """Until every stream that is open now has ended."""
        before = list(self._ends)
        await_true(lambda: all(now > then for now, then in zip(self._ends, before, strict=True)))

    def _repeat(self, index: int) -> None:
        rng = random.Random(index)
        while not self._is_ending:
            replies: list[GenerateReply] = []
            is_whole = False
            try:
                is_whole = self._stream(
                    index, rng.randrange(20) if rng.random() < self._cancel_share else None, replies
                )
            except MoesaicError as error:
                self.faults.append(f"{type(error).__name__}: {error}")
                time.sleep(0.1)
            if (is_whole or replies) and not _agrees(join_replies(replies), self._expected[index], is_whole):
                self.faults.append(f"request {index} changed")
            self._ends[index] += 1

    def _stream(self, index: int, cancel_after: int | None, replies: list[GenerateReply]) -> bool:
        """Adds to `replies`, and returns whether the stream ended whole."""
        (prompt, options), last_s = self._requests[index], None
        self.tokens[index] = 0
        with contextlib.closing(self.client.stream(prompt, timeout_s=200, **options)) as stream:
            for reply in stream:
                replies.append(reply)
                if self.tokens[index] == cancel_after:
                    self.cancelled += 1
                    return False
                if reply.token_ids:
                    now_s = time.monotonic()
                    self.longest_pause_s, last_s = max(self.longest_pause_s, now_s - (last_s or now_s)), now_s
                    self.tokens[index] += 1
        self.whole += 1
        return True


def _agrees(reply: GenerateReply, expected: GenerateReply, is_whole: bool) -> bool:
    """A stream that was cancelled or cut must be the beginning of the expected one."""
    if not is_whole:
        expected = GenerateReply(
            text=expected.text[: len(reply.text)],
            token_ids=expected.token_ids[: len(reply.token_ids)],
            logprobs=expected.logprobs[: len(reply.logprobs)],
            prompt_logprobs=expected.prompt_logprobs[: len(reply.prompt_logprobs)],
        )
    return bits(reply) == bits(expected) and (not is_whole or _parsed(reply) == _parsed(expected))


def _parsed(reply: GenerateReply) -> tuple[object, ...]:
    """What the router has made of a whole answer. The calls' ids are random."""
    calls = [(bool(call.id), call.name, call.arguments) for call in reply.tool_calls]
    usage = reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.reasoning_tokens
    return reply.reasoning, calls, reply.finish_reason, usage


def kill(client: Client, role: str) -> int:
    os.kill(pid := ready_workers(client, role)[0].pid, signal.SIGKILL)
    return pid
