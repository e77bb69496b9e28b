"""Workers without Ray or a router. Run as a module, it is one expert worker."""

import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch

from bench.harness.network_namespaces import Host
from moesaic.cluster.policies.expert_placement import even_loads, place_experts
from moesaic.protos.contracts.placement import Placement
from moesaic.protos.contracts.settings import AttentionSettings, RoceSettings, WorkerSettings
from moesaic.protos.inference_pb2 import Sampling
from moesaic.protos.process.network import Address
from moesaic.protos.worker_pb2 import Job
from moesaic.workers.attention.cache.manager import CacheManager
from moesaic.workers.attention.execution.runner import ModelRunner
from moesaic.workers.attention.scheduling.scheduler import Scheduler
from moesaic.workers.attention.scheduling.sequence import Sequence
from moesaic.workers.attention.scheduling.step import ChunkOutput
from moesaic.workers.experts.worker import ExpertWorker
from moesaic.workers.models.model import open_model

LOOPBACK = "127.0.0.1"
EXPERT_ID = "expert-0"
SECRET = os.environ.setdefault("MOESAIC_BENCH_SECRET", secrets.token_hex())  # child processes inherit it
_NEUTRAL: dict[str, Any] = {"top_p": 1, "repetition_penalty": 1}


def worker_settings(folder: Path, device: str, **changes: Any) -> WorkerSettings:
    usual = WorkerSettings(
        id="attention-0",
        host=LOOPBACK,
        folder=folder,
        fingerprint=open_model(folder).fingerprint,
        dtype="bfloat16",
        device=device,
        kernels="auto",
        threads=os.cpu_count() or 1,
        peer_timeout_s=30,
        link="auto",
        roce=RoceSettings(),
        secret=SECRET,
    )
    return replace(usual, **changes)


def attention_settings(**changes: Any) -> AttentionSettings:
    usual = AttentionSettings(
        kv_cache_bytes=64 << 20,
        kv_cache_may_shrink=False,
        cuda_graphs=True,
        prefix_cache=True,
        max_batch_tokens=512,
        max_running=32,
        max_model_len=2048,
    )
    return replace(usual, **changes)


def sole_holder(folder: Path) -> Placement:
    spec = open_model(folder).spec
    return place_experts({EXPERT_ID: LOOPBACK}, even_loads(spec.moe_layer_count, spec.experts))


def new_job(prompt: list[int], **options: Any) -> Job:
    """Greedy, unless `options` say otherwise."""
    return Job(prompt=prompt, sampling=Sampling(**_NEUTRAL | options))


def run_steps(runner: ModelRunner, jobs: list[Job], batch_tokens: int = 512) -> Iterator[dict[int, ChunkOutput]]:
    """The engine's loop at its barest. Gives each step's outputs by the index of their job."""
    cache = runner.forward.cache
    manager = CacheManager(cache.blocks, runner.forward.decoder.spec.cache)
    scheduler = Scheduler(manager, batch_tokens, cache.max_running, prefix_cache=True)
    indices = {Sequence(job): index for index, job in enumerate(jobs)}
    for sequence in indices:
        scheduler.add(sequence)
    while (plan := scheduler.plan()).chunks:
        outputs = {}
        for chunk, output in zip(plan.chunks, runner.run(plan), strict=True):
            if output.error:
                raise RuntimeError(output.error)
            sequence = scheduler.commit(chunk)
            outputs[indices[sequence]] = output
            for token in output.tokens:
                sequence.append(token.token_id)
            if sequence.finish_reason:
                scheduler.remove(sequence)
        yield outputs


class ExpertProcess:
    """A worker with all the experts. It takes the second GPU if there is one."""

    def __init__(self, folder: Path, device: str, host: Host | None = None) -> None:
        own = {}
        if torch.cuda.device_count() > 1:
            own["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[1]
        else:  # NCCL refuses two ranks on one GPU, unless they seem to be on two hosts
            os.environ["NCCL_NET"] = "Socket"
            own["NCCL_HOSTID"] = EXPERT_ID
        env = {name: value for name, value in os.environ.items() if not name.startswith("NCCL_DEBUG")} | own
        command = [
            sys.executable,
            "-m",
            "bench.harness.bare_workers",
            str(folder),
            device,
            host.address if host else LOOPBACK,
        ]
        command = host.command(*command) if host else command
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env)
        assert self.process.stdout
        self.address = Address(command[-1], int(self.process.stdout.readline()))

    def send_replies_whole(self, whole: bool) -> None:
        """If so, no part of a reply leaves before all of it is computed, as on links that Python drives."""
        assert self.process.stdin
        assert self.process.stdout
        self.process.stdin.write(b"whole\n" if whole else b"in parts\n")
        self.process.stdin.flush()
        self.process.stdout.readline()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.kill()
        self.process.communicate()


if __name__ == "__main__":
    folder, device, address = Path(sys.argv[1]), *sys.argv[2:]
    worker = ExpertWorker(worker_settings(folder, device, host=address), sole_holder(folder).held_by(EXPERT_ID))
    print(worker.info.address.port, flush=True)
    for line in sys.stdin:
        worker._follow_store()
        if worker._mailboxes and line == "whole\n":
            worker._mailboxes.use_experts(None, [])
        print(flush=True)
