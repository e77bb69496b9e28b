"""An attention worker, and an expert worker in another process: over NCCL if there is a GPU, and shm if not."""

import contextlib
import queue
import random

import grpc
import pytest
import torch

from bench.harness.bare_workers import (
    EXPERT_ID,
    SECRET,
    ExpertProcess,
    attention_settings,
    new_job,
    sole_holder,
    worker_settings,
)
from bench.harness.device import DEVICE, ON_GPU
from moesaic.protos.process.network import CHANNEL_OPTIONS, SECRET_KEY
from moesaic.protos.worker_pb2 import Command
from moesaic.protos.worker_pb2_grpc import AttentionWorkerStub
from moesaic.workers.attention.worker import AttentionWorker

PROMPTS = [random.Random(length).choices(range(271), k=length) for length in (3, 40, 600)]


@contextlib.contextmanager
def attention_worker(folder, peer=None):
    peers = {EXPERT_ID: peer.address} if peer else {}
    settings = worker_settings(folder, DEVICE.type), attention_settings(max_running=130, micro_batches=2)
    with contextlib.closing(AttentionWorker(*settings, peers, sole_holder(folder))) as worker:
        yield worker


def reports(worker, max_tokens):
    commands = queue.SimpleQueue()
    for index, prompt in enumerate(PROMPTS):
        command = Command(start=new_job(prompt, max_tokens=max_tokens, logprobs=2))
        command.start.id = index
        commands.put(command)
    with grpc.insecure_channel(str(worker.info.address), CHANNEL_OPTIONS) as channel:
        try:
            for report in AttentionWorkerStub(channel).Run(iter(commands.get, None), metadata=[(SECRET_KEY, SECRET)]):
                commands.put(Command(steps_read=int(report.HasField("step"))))
                yield report
        finally:
            commands.put(None)


def answers(worker, max_tokens=8):
    entries = [[] for _ in PROMPTS]
    for report in reports(worker, max_tokens):
        assert not report.failure
        for progress in report.progress:
            entries[progress.job_id] += [progress.logprob] * progress.HasField("token_id")
        if all(len(own) == max_tokens for own in entries):
            break
    return entries


def test_the_link_changes_no_bit_and_a_killed_peer_strands_the_worker_but_spares_the_device(tiny):
    with ExpertProcess(tiny, DEVICE.type) as peer, attention_worker(tiny, peer) as worker:
        assert worker.info.status.links[EXPERT_ID].startswith("nccl") == ON_GPU
        linked = answers(worker)
        for count, report in enumerate(reports(worker, max_tokens=1000)):
            if count == 5:
                peer.process.kill()
            if report.stranded:
                break
        assert "reaches no expert worker" in report.stranded
    if ON_GPU:
        torch.cuda.synchronize()  # a transfer that was left running would hang here
    with attention_worker(tiny) as colocated:
        assert answers(colocated) == linked
        assert bool(colocated.measure().gpu.memory_used_bytes) == ON_GPU


@pytest.mark.skipif(not ON_GPU, reason="it needs a GPU")
def test_gpu_attention_can_use_cpu_experts(tiny):
    with ExpertProcess(tiny, "cpu") as peer, attention_worker(tiny, peer) as worker, attention_worker(tiny) as alone:
        assert "staged" in worker.info.status.links[EXPERT_ID]
        for [staged], [colocated] in zip(answers(worker, 1), answers(alone, 1), strict=True):
            assert staged.logprob == pytest.approx(colocated.logprob, abs=0.1)  # the kernel sets round differently
