"""The commands that a router has yet to write to one worker."""

import asyncio
from collections import OrderedDict, deque

from moesaic.protos.worker_pb2 import Cancel, Command, Job
from moesaic.router.prompts.builder import PreparedPrompt

_MAX_RESUMED_TOKENS = 1 << 20  # in one command, which keeps it far under gRPC's limit


class Outbox:
    """The queue of commands for one worker, in which small commands go ahead of jobs.

    A prompt is copied only when it is written, and only once for consecutive jobs that share it.
    """

    def __init__(self) -> None:
        self._small: deque[Command] = deque()
        self._cancels: list[int] = []
        self._jobs: OrderedDict[int, tuple[PreparedPrompt, Job]] = OrderedDict()
        self._last_grammar = ""
        self._has_commands = asyncio.Event()

    def put(self, command: Command) -> None:
        self._small.append(command)
        self._has_commands.set()

    def start(self, prompt: PreparedPrompt, job: Job) -> None:
        """Queue a job. What it shares with its siblings is filled in from `prompt` when it is written."""
        self._jobs[job.id] = prompt, job
        self._has_commands.set()

    def cancel(self, job_id: int) -> None:
        if not self._jobs.pop(job_id, None):
            self._cancels.append(job_id)
            self._has_commands.set()

    async def take(self) -> Command:
        while not (self._small or self._cancels or self._jobs):
            self._has_commands.clear()
            await self._has_commands.wait()
        if self._small:
            return self._small.popleft()
        if self._cancels:
            command = Command(cancel=Cancel(job_ids=self._cancels))
            self._cancels.clear()
            return command
        return self._take_jobs()

    def _take_jobs(self) -> Command:
        prompt, first = self._jobs.popitem(last=False)[1]
        command = Command(start=first)
        command.start.prompt.extend(prompt.tokens)
        command.start.images.extend(prompt.images)
        command.start.sampling.CopyFrom(prompt.sampling)
        command.start.cache_salt = prompt.cache_salt
        if prompt.rules:
            command.start.rules.CopyFrom(prompt.rules)
        if prompt.grammar and prompt.grammar == self._last_grammar:
            command.start.has_last_grammar = True
        elif prompt.grammar:
            command.start.grammar = self._last_grammar = prompt.grammar
        resumed_tokens = len(first.resumption.output)
        while self._jobs and resumed_tokens < _MAX_RESUMED_TOKENS and next(iter(self._jobs.values()))[0] is prompt:
            _, sibling = self._jobs.popitem(last=False)[1]
            command.start.siblings.append(sibling)
            resumed_tokens += len(sibling.resumption.output)
        return command
