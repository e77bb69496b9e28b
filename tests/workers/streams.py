"""Greedy answers from an attention worker, read through its gRPC service as a router would."""

import contextlib
import queue

import grpc

from bench.harness.bare_workers import SECRET, new_job
from moesaic.protos.process.network import CHANNEL_OPTIONS, SECRET_KEY
from moesaic.protos.worker_pb2 import Command, Job
from moesaic.protos.worker_pb2_grpc import AttentionWorkerStub


class Streams:
    """An open stream for each prompt. The worker runs at most MAX_UNREAD_STEPS ahead of what has been read."""

    def __init__(self, address, prompts, max_tokens, **job_fields):
        self.entries = [[] for _ in prompts]
        self.stranded = ""
        self._max_tokens = max_tokens
        self._commands = queue.SimpleQueue()
        for index, prompt in enumerate(prompts):
            command = Command(start=new_job(prompt, max_tokens=max_tokens, logprobs=2))
            command.start.id = index
            command.start.MergeFrom(Job(**job_fields))
            self._commands.put(command)
        self._channel = grpc.insecure_channel(str(address), CHANNEL_OPTIONS)
        stub = AttentionWorkerStub(self._channel)
        self._reports = stub.Run(iter(self._commands.get, None), metadata=[(SECRET_KEY, SECRET)])

    @property
    def is_finished(self):
        return all(len(own) == self._max_tokens for own in self.entries)

    def read_until(self, condition):
        while not condition():
            assert not self.stranded
            assert not self.is_finished, "the answers ended first"
            report = next(self._reports)
            self._commands.put(Command(steps_read=int(report.HasField("step"))))
            assert not report.failure
            self.stranded = report.stranded
            for progress in report.progress:
                assert not progress.error
                if progress.HasField("token_id"):
                    self.entries[progress.job_id].append(progress.logprob)

    def begin(self):
        """Read until every answer has a token."""
        self.read_until(lambda: all(self.entries))

    def finish(self):
        self.read_until(lambda: self.is_finished)
        return self.entries

    def close(self):
        self._commands.put(None)
        self._channel.close()


def open_streams(address, prompts, max_tokens):
    return contextlib.closing(Streams(address, prompts, max_tokens))


def answers(address, prompts, max_tokens, **job_fields):
    with contextlib.closing(Streams(address, prompts, max_tokens, **job_fields)) as streams:
        return streams.finish()
