"""An expert worker, put together from its store, its queue of calls and its links."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import mode
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moesaic.protos.admin_pb2 import WorkerStatus
from moesaic.protos.contracts.settings import STUCK_AFTER_S, WorkerInfo, WorkerSettings
from moesaic.protos.errors import CheckpointError, UnavailableError
from moesaic.protos.process.silence import note_progress
from moesaic.workers.device import explain_gpu_oom, measure_device, open_model_and_kernels
from moesaic.workers.exchange.link_server import Answerers, LinkServer
from moesaic.workers.exchange.mailboxes.server import MailboxServer
from moesaic.workers.exchange.protocol.received import ComputeTogether, PassTotals
from moesaic.workers.exchange.protocol.terms import LinkEnd
from moesaic.workers.experts.background import BackgroundCalls
from moesaic.workers.experts.call_merger import CallMerger
from moesaic.workers.experts.merge_policy import MAX_HOLD_S, MergePolicy
from moesaic.workers.experts.store.interface import budgets_on
from moesaic.workers.experts.store.resident import ResidentExperts
from moesaic.workers.experts.store.resizable import ResizableStore
from moesaic.workers.kernels.interface import DeviceKernels
from moesaic.workers.kernels.streams import Mark
from moesaic.workers.models.model import Model
from moesaic.workers.tables.served import ServedTables

if TYPE_CHECKING:
    from moesaic.workers.exchange.device.server import IpcServer

# With this many rows for each expert, a pass is limited by arithmetic and not by reading the weights.
_LARGE_CALL_ROWS = {"cpu": 16, "cuda": 128}


def _count_pairs(expert_ids: Tensor, experts: int, outputs: int) -> NDArray[np.intp]:
    """Count each id, starting with -1, and refuse bad ones. They come from the network, and GPU kernels trust them."""
    ids = expert_ids.cpu().numpy()
    shifted = (ids.ravel() + 1).view(np.uint32)  # an id below -1 becomes a large one
    if shifted.max() > experts:
        raise ValueError(f"an id names none of the {experts} experts")
    counts = np.bincount(shifted, minlength=experts + 1)
    pairs = ids.size - counts[0]
    if pairs != outputs:
        raise ValueError(f"{pairs} pairs came for {outputs} outputs")
    if max(counts.tolist()[1:]) > len(ids):
        raise ValueError("a row names one expert twice")
    return counts


class ExpertWorker:
    """A worker that runs experts on the rows that attention workers send it, and serves rows of memory tables.

    It keeps nothing about any request.
    """

    @explain_gpu_oom()
    def __init__(self, settings: WorkerSettings, held: Sequence[tuple[int, int]]) -> None:
        """Loads the (layer, expert) pairs in `held`, as a placement has them, and starts to accept links."""
        model, self._kernels = open_model_and_kernels(settings)
        self._settings = settings
        spec = model.spec
        self._moe_layers = spec.moe_layer_count
        self._tables = ServedTables(model, self._kernels) if spec.memory_tables else None
        budgets = budgets_on(self._kernels.device, settings, awaits_links=True)
        self._experts = ResizableStore(model, self._kernels, self._experts_among(held), budgets)
        if self._tables:
            self._tables.hold(held, settings)
        self._rows = np.zeros((spec.moe_layer_count, spec.experts + 1), np.int64)  # the first column counts the id -1
        self._pairs = 0
        self._expert_passes = 0
        self._busy_s = 0.0
        self._pass_started_s = 0.0  # 0 between passes
        self._checkpoint_error = ""
        if self._kernels.device.type == "cuda":
            self._warm_up(model, self._experts_among(held))
        self._policy = MergePolicy(spec.moe_layer_count, self._large_call_pairs())
        merger = CallMerger(self._run_pass, self._policy if settings.merge_calls else None)
        end = LinkEnd.of(model, settings, self._kernels)
        if not spec.routed_layers:
            end = replace(end, transports=())
        self._changing = threading.Lock()
        self._mailboxes = self._open_mailboxes(model, end, merger.compute_together)
        self._follow_store()
        background = BackgroundCalls(merger.compute_at_once, lambda: self._count_passes(merger), self._kernels.device)
        for_prefill = MailboxServer(end, background.compute_each, merges=False) if end.has_mailboxes else None
        in_background = Answerers(background.compute, for_prefill)
        self._server = LinkServer(settings.host, end, merger.compute, self._mailboxes, in_background, self._tables)
        self.info = WorkerInfo(self._server.address, self.measure())

    def hold(self, held: Sequence[tuple[int, int]], dram_bytes: int | None, keep_old: bool = False) -> None:
        """Change which experts it holds, and return once they are loaded. Calls for any expert go on meanwhile."""
        settings = replace(self._settings, dram_bytes=dram_bytes)
        hold_experts = partial(self._hold_experts, self._experts_among(held), settings)
        with self._changing, explain_gpu_oom():
            if self._tables:
                self._tables.hold(held, settings, keep_old, hold_experts)
            else:
                hold_experts(keep_old)

    def take_load(self) -> list[list[int]]:
        """Each expert's rows since the last call."""
        rows = self._rows
        self._rows = np.zeros_like(rows)
        if self._mailboxes:
            rows[:, 1:] += np.reshape(self._mailboxes.take_rows(), (len(rows), -1))
        return list(rows[:, 1:].tolist())

    def measure(self) -> WorkerStatus:
        """The fields of the status that only the worker knows. Raises if it can serve no more."""
        if self._checkpoint_error:
            raise CheckpointError(self._checkpoint_error)
        native = self._mailboxes.totals() if self._mailboxes else PassTotals()
        busy_s = self._busy_s + native.busy_ns / 1e9
        started_s = self._pass_started_s or native.pass_started_ns / 1e9
        pass_s = time.monotonic() - started_s if started_s else 0.0
        if pass_s > STUCK_AFTER_S:
            raise UnavailableError(f"it has been stuck in one pass for {pass_s:.0f} s")
        of_tables = self._tables.measure() if self._tables else WorkerStatus()
        status = WorkerStatus(
            kernels=self._kernels.name,
            experts=len(self._experts.held),
            tiers=self._experts.store.measure() if self._moe_layers else {},
            expert_rows=self._pairs + native.pairs,
            expert_passes=self._expert_passes + native.expert_passes,
            busy_s=busy_s + pass_s + of_tables.busy_s,
            table_sections=of_tables.table_sections,
            table_tiers=of_tables.table_tiers,
        )
        status.MergeFrom(measure_device(self._kernels.device))
        return status

    def close(self) -> None:
        self._server.close()
        self._experts.store.close()

    def _experts_among(self, held: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        return [(layer, expert) for layer, expert in held if layer < self._moe_layers]

    def _hold_experts(self, held: Sequence[tuple[int, int]], settings: WorkerSettings, keep_old: bool) -> None:
        budgets = budgets_on(self._kernels.device, settings, awaits_links=not self._server.has_linked)
        if self._mailboxes:  # the store frees its memory layer by layer, so calls go through Python meanwhile
            self._mailboxes.use_experts(None, [])
        try:
            self._experts.hold(held, budgets, keep_old)
        finally:
            self._follow_store()

    def _open_mailboxes(self, model: Model, end: LinkEnd, compute: ComputeTogether) -> MailboxServer | IpcServer | None:
        """Open the server that answers calls without Python, if any kind of link allows that."""
        if "ipc" in end.transports and isinstance(self._kernels, DeviceKernels):
            from moesaic.workers.exchange.device.server import IpcServer  # it needs Triton

            form = mode(layer.expert_format for layer in model.weights.moe_layers)
            return IpcServer(end, self._kernels, form, compute, MAX_HOLD_S if self._settings.merge_calls else 0)
        return MailboxServer(end, compute, self._settings.merge_calls) if end.has_mailboxes else None

    def _count_passes(self, merger: CallMerger) -> object:
        """A value that changes with each pass for attention workers. It first waits for any that is under way."""
        in_python = merger.count_passes()
        if not self._mailboxes:
            return in_python
        with self._mailboxes.holding_kernels():
            return in_python, self._mailboxes.totals().busy_ns

    def _follow_store(self) -> None:
        """Tell those who pick and run calls what the store now holds."""
        self._policy.large_call_pairs = self._large_call_pairs()
        if self._mailboxes:
            self._mailboxes.set_large_call_pairs(self._large_call_pairs())
            if isinstance(self._experts.store, ResidentExperts):
                self._mailboxes.use_experts(self._kernels, self._experts.store.tables)

    def _large_call_pairs(self) -> int:
        return _LARGE_CALL_ROWS[self._settings.device] * len(self._experts.held) // max(self._moe_layers, 1)

    def _warm_up(self, model: Model, held: Sequence[tuple[int, int]]) -> None:
        """Run one expert of each format. A GPU's kernels are compiled at their first call, and no link should wait."""
        spec = model.spec
        keys = [*((layer, 0) for layer in range(spec.moe_layer_count)), *held]
        rows = torch.zeros(1, spec.expert_row_width, dtype=self._kernels.dtype, device=self._kernels.device)
        for layer, expert in {model.weights.moe_layers[key[0]].expert_format: key for key in keys}.values():
            expert_ids = torch.tensor([[expert] + [-1] * (spec.top_k - 1)], dtype=torch.int32, device=rows.device)
            self._experts.run(layer, rows, expert_ids, torch.empty_like(rows))
            note_progress()
        self._experts.store.forget_calls()

    def _run_pass(self, layer: int, rows: Tensor, expert_ids: Tensor, out: Tensor) -> None:
        self._pass_started_s = started_s = time.monotonic()
        try:
            self._rows[layer] += _count_pairs(expert_ids, self._rows.shape[1] - 1, out.shape[0])
            with self._mailboxes.holding_kernels() if self._mailboxes else contextlib.nullcontext():
                used_experts = self._experts.run(layer, rows, expert_ids, out)
                self._kernels.rest()
            Mark(rows.device).wait()  # otherwise only the time to launch the kernels would count as busy
        except CheckpointError as error:
            self._checkpoint_error = str(error)
            raise
        finally:
            self._pass_started_s = 0.0
            self._busy_s += time.monotonic() - started_s
        if used_experts:
            self._pairs += out.shape[0]
            self._expert_passes += used_experts
