"""Starts a cluster's router and workers on Ray, and watches them. It is not on the token path."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from moesaic.cluster.actors import ROUTER, WORKERS, start_host
from moesaic.cluster.config import Config
from moesaic.cluster.housing import Node
from moesaic.cluster.layout import Layout, WorkerLayout, lay_out
from moesaic.cluster.memory import usable_bytes
from moesaic.cluster.sizes import format_size
from moesaic.protos.admin_pb2 import WorkerStatus
from moesaic.protos.errors import ConfigError, MoesaicError, UnavailableError
from moesaic.protos.network import Address
from moesaic.protos.settings import WorkerInfo
from moesaic.workers.models.families import Model

_PROCESS_START_TIMEOUT_S = 180
_ROUTER_BYTES = 300 << 20
_ROUTER_CLOSE_TIMEOUT_S = 5
_WATCH_INTERVAL_S = 2  # each round takes some cores' time from the workers


@dataclass
class _Worker:
    layout: WorkerLayout
    host: Any
    status: WorkerStatus
    measuring: Any = None  # the call in flight


class Controller:
    def __init__(self, config: Config, model: Model, home: str | None) -> None:
        """`home` is what actors should set HOME to, if Ray does not start them with the user's."""
        self._config = config
        self._home = home
        self._log = config.log.level, config.log.file
        self.layout: Layout = lay_out(config, model, _nodes())
        self._router: Any = None
        self._workers: dict[str, _Worker] = {}

    @property
    def workers(self) -> list[WorkerStatus]:
        return [worker.status for worker in self._workers.values()]

    def start(self) -> tuple[Address, Address]:
        """Returns the gRPC and HTTP addresses, once requests can be served."""
        self._launch()
        addresses = self._open_router()  # before any weights load, so that a taken port costs no time
        tokenizer = {"the router": self._router.call.remote("load_tokenizer")}
        self._await_processes()

        layout = self.layout
        experts = self._create("expert", lambda name: (layout.placement.held_by(name),))
        expert_addresses = {name: info.address for name, info in experts.items()}
        attention = self._create("attention", lambda name: (layout.attention, expert_addresses, layout.placement))
        _gather(tokenizer)
        self._publish()
        for name, info in attention.items():
            self._call_router("add_worker", name, info.address, layout.attention.prefix_cache)
        return addresses

    def watch(self, report: Callable[[str], None]) -> None:
        """Tell `report` of each lost worker. Returns when a client asks the cluster to stop."""
        lives = {worker.host.live.remote(): name for name, worker in self._workers.items()}
        while not self._call_router("await_stop", _WATCH_INTERVAL_S):
            self._measure()
            ended, _ = ray.wait(list(lives), timeout=0)
            lost = {lives.pop(life): "its process ended" for life in ended}
            for name, reason in [*lost.items(), *self._call_router("lost_workers").items()]:
                if (status := self._workers[name].status).state != "lost":
                    status.state = "lost"
                    self._publish()
                    report(reason if name in reason else f"{status.role} worker {name} was lost: {reason}")

    def close(self) -> None:
        """End open streams with a status, then end every actor."""
        hosts = [worker.host for worker in self._workers.values()]
        if self._router:
            with contextlib.suppress(RayError):
                ray.get(self._router.call.remote("close"), timeout=_ROUTER_CLOSE_TIMEOUT_S)
            hosts.append(self._router)
        for host in hosts:
            ray.kill(host)

    def _launch(self) -> None:
        # The router stays on this node, where the user expects its host and ports to be.
        self._router = start_host("router", ROUTER, ray.get_runtime_context().get_node_id(), self._home)
        for layout in self.layout.workers:
            name, settings, need = layout.settings.id, layout.settings, layout.need
            host = start_host(name, WORKERS[need.role], layout.node.id, self._home, need.memory_bytes, need.gpus)
            status = WorkerStatus(
                id=name,
                role=need.role,
                state="starting",
                node=settings.host,
                device=need.device,
                threads=settings.threads,
            )
            self._workers[name] = _Worker(layout, host, status)

    def _open_router(self) -> tuple[Address, Address]:
        config = self._config.router
        addresses = Address(config.host, config.grpc_port), Address(config.host, config.http_port)
        _gather({"the router": self._router.create.remote(*self._log, self.layout.router, *addresses)})
        self._publish()
        bound = _gather({name: self._router.get.remote(name) for name in ("grpc_address", "http_address")})
        return bound["grpc_address"], bound["http_address"]

    def _await_processes(self) -> None:
        pids = {name: worker.host.pid.remote() for name, worker in self._workers.items()}
        _, pending = ray.wait(list(pids.values()), num_returns=len(pids), timeout=_PROCESS_START_TIMEOUT_S)
        for name, worker in self._workers.items():
            if pids[name] in pending:
                need = worker.layout.need
                raise ConfigError(
                    f"Ray did not start {name} within {_PROCESS_START_TIMEOUT_S} s: it needs"
                    f" {format_size(need.memory_bytes)} of memory{' and a GPU' * need.gpus} on {worker.status.node},"
                    " which other jobs may hold"
                )
        for name, pid in _gather(pids).items():
            self._workers[name].status.pid = pid
        self._publish()

    def _create(self, role: str, arguments: Callable[[str], Iterable[object]]) -> dict[str, WorkerInfo]:
        """Have one pool load its weights."""
        pool = {name: worker for name, worker in self._workers.items() if worker.status.role == role}
        _gather(
            {name: w.host.create.remote(*self._log, w.layout.settings, *arguments(name)) for name, w in pool.items()}
        )
        infos: dict[str, WorkerInfo] = _gather({name: worker.host.get.remote("info") for name, worker in pool.items()})
        if len({info.status.kernels for info in infos.values()}) > 1:
            sets = ", ".join(f"{name} has {info.status.kernels}" for name, info in infos.items())
            raise ConfigError(
                f"a pool needs one kernel set to give the same bits, but {sets}: use one kind of GPU, or set 'kernels'"
                " to a set that all the processors run"
            )
        for name, info in infos.items():
            pool[name].status.MergeFrom(info.status)
            pool[name].status.state = "ready"
        return infos

    def _measure(self) -> None:
        """Take the measurements that have come, and ask for the next. It never waits: a worker may be frozen."""
        for worker in self._workers.values():
            if worker.measuring and ray.wait([worker.measuring], timeout=0)[0]:
                call, worker.measuring = worker.measuring, None
                worker.status.ClearField("gpu")
                with contextlib.suppress(RayError):
                    worker.status.MergeFrom(ray.get(call))
            if not worker.measuring and worker.status.state != "lost":
                worker.measuring = worker.host.call.remote("measure")
        self._publish()

    def _publish(self) -> None:
        self._call_router("show_workers", self.workers)

    def _call_router(self, method: str, *arguments: object) -> Any:
        return _gather({"the router": self._router.call.remote(method, *arguments)})["the router"]


def _nodes() -> list[Node]:
    nodes, here = [], ray.get_runtime_context().get_node_id()
    for node in ray.nodes():  # type: ignore[no-untyped-call]
        if node["Alive"] and (offer := node["Resources"]):
            cpus, memory_bytes, gpus = (int(offer.get(name, 0)) for name in ("CPU", "memory", "GPU"))
            nodes.append(Node(node["NodeID"], node["NodeManagerAddress"], cpus, memory_bytes, gpus))
    probe: Any = ray.remote(usable_bytes)
    others = {
        f"node {node.host} ({node.id[:8]})": probe.options(
            num_cpus=0, label_selector={"ray.io/node-id": node.id}
        ).remote()
        for node in nodes
        if node.id != here
    }
    there = iter(_gather(others).values())
    usable = [usable_bytes() - _ROUTER_BYTES if node.id == here else next(there) for node in nodes]
    return [replace(node, memory_bytes=min(node.memory_bytes, own)) for node, own in zip(nodes, usable, strict=True)]


def _gather(calls: dict[str, Any]) -> dict[str, Any]:
    """The results of calls to the named actors. The first to fail is raised at once, as one line."""
    names, results = {call: name for name, call in calls.items()}, {}
    while names:
        [call], _ = ray.wait(list(names))
        name = names.pop(call)
        try:
            results[name] = ray.get(call)
        except RayTaskError as error:
            if isinstance(error.cause, MoesaicError):
                raise type(error.cause)(f"{name}: {error.cause}") from None
            raise MoesaicError(f"{name} failed:\n{error.traceback_str}") from None
        except RayError as error:
            raise UnavailableError(f"{name} has died: {error}") from None
    return {name: results[name] for name in calls}
