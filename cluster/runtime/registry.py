"""The list of a Ray cluster's detached Moesaic clusters, by which `serve` finds one that it must take over.

Each `serve` that starts or takes over a cluster adds an entry with the next number. Only one can add a given number, so
two never take the same cluster over at once. Entries are JSON, since a `serve` of another version may read them,
so their fields never change.
"""

import contextlib
import json
import secrets
import time
from dataclasses import asdict, dataclass
from typing import Any, Self

import psutil
import ray
from ray.exceptions import RayError
from ray.experimental import internal_kv

from moesaic.cluster.config.schema import RouterConfig
from moesaic.protos.errors import ConfigError
from moesaic.protos.version import __version__

CONTROLLER = "controller"  # which begins the name of a controller's actor
_REGISTRY = "moesaic"  # a namespace of Ray's key-value store
_VERDICT_TIMEOUT_S = 120  # Ray takes up to 65 s to give up a node that is cut off
_ANSWER_S = 2
_CLOCK_STEP_S = 2  # a process's start time moves when the clock is set


@dataclass(frozen=True)
class Entry:
    """One `serve` process's claim on a cluster."""

    namespace: str  # of the cluster's actors and its saved state
    number: int
    ports: list[int]  # as configured, for gRPC and HTTP
    version: str
    node_id: str  # of `serve` and its controller
    pid: int
    pid_started_s: float

    @classmethod
    def of_this_process(cls, router: RouterConfig, earlier: "Entry | None") -> Self:
        process = psutil.Process()
        return cls(
            namespace=earlier.namespace if earlier else f"moesaic-{secrets.token_hex(4)}",
            number=earlier.number + 1 if earlier else 1,
            ports=[router.grpc_port, router.http_port],
            version=__version__,
            node_id=ray.get_runtime_context().get_node_id(),
            pid=process.pid,
            pid_started_s=process.create_time(),
        )

    @property
    def controller_name(self) -> str:
        return f"{CONTROLLER}#{self.number}"


def claim(entry: Entry) -> None:
    key = f"{entry.namespace}/{entry.number}"
    if internal_kv._internal_kv_put(key, json.dumps(asdict(entry)), overwrite=False, namespace=_REGISTRY):
        raise ConfigError("another `moesaic serve` has just taken the running cluster over")


def is_latest(entry: Entry) -> bool:
    return entry in _latest_entries()


def forget(namespace: str) -> None:
    internal_kv._internal_kv_del(f"{namespace}/", del_by_prefix=True, namespace=_REGISTRY)


def actor_names(namespace: str) -> list[str]:
    named: Any = ray.util.list_named_actors(all_namespaces=True)
    return [actor["name"] for actor in named if actor["namespace"] == namespace]


def kill_controllers(namespace: str) -> None:
    """Return once Ray has recorded their deaths, after which it starts none of them again."""
    while names := [name for name in actor_names(namespace) if name.startswith(CONTROLLER)]:
        for name in names:
            with contextlib.suppress(ValueError):  # it has just died
                ray.kill(ray.get_actor(name, namespace))
        time.sleep(0.1)


def find_cluster_to_take_over(router: RouterConfig) -> Entry | None:
    """Return the running cluster with these ports that has lost its `serve`. Without one, a new cluster may start.

    An orphan is a cluster that has lost its controller's node. Nothing new starts beside one, since its workers hold
    memory and nobody could stop them.
    """
    ports = [router.grpc_port, router.http_port]
    here = ray.get_runtime_context().get_node_id()
    other_orphan = None
    for entry in _latest_entries():
        if entry.node_id == here:
            if entry.ports != ports or not all(ports) or _is_serve_alive(entry):
                continue
        elif not _is_orphan(entry):
            continue
        if not _has_processes(entry.namespace):
            kill_controllers(entry.namespace)
            internal_kv._internal_kv_del("", del_by_prefix=True, namespace=entry.namespace)
            forget(entry.namespace)
        elif entry.version != __version__:
            raise ConfigError(
                f"a cluster of Moesaic {entry.version} still runs on this Ray, and {__version__} cannot take it over:"
                f" stop it with {entry.version}, or run `ray stop` on its nodes"
            )
        elif entry.ports == ports:
            return entry
        else:
            other_orphan = entry
    if other_orphan:
        grpc_port, http_port = other_orphan.ports
        raise ConfigError(
            "a cluster still runs on this Ray without its controller: to take it over, serve with"
            f" router.grpc_port={grpc_port} and router.http_port={http_port}"
        )
    return None


def _latest_entries() -> list[Entry]:
    keys = internal_kv._internal_kv_list("", namespace=_REGISTRY)
    values = [internal_kv._internal_kv_get(key, namespace=_REGISTRY) for key in keys]
    entries = sorted((Entry(**json.loads(value)) for value in values if value), key=lambda entry: entry.number)
    return list({entry.namespace: entry for entry in entries}.values())


def _is_serve_alive(entry: Entry) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(entry.pid)
        is_same = abs(process.create_time() - entry.pid_started_s) < _CLOCK_STEP_S
        return is_same and process.status() != psutil.STATUS_ZOMBIE
    return False


def _is_orphan(entry: Entry) -> bool:
    """Wait until the controller answers, or Ray has given up its node."""
    list_nodes: Any = ray.nodes
    deadline_s = time.monotonic() + _VERDICT_TIMEOUT_S
    while entry.node_id in {node["NodeID"] for node in list_nodes() if node["Alive"]}:
        names = [name for name in actor_names(entry.namespace) if name == entry.controller_name]
        if not names or _any_answers(entry.namespace, names) or time.monotonic() > deadline_s:
            return False
    return True


def _has_processes(namespace: str) -> bool:
    """Wait until a worker or a router answers, or Ray has given up all. A new head first lists dead ones too."""
    deadline_s = time.monotonic() + _VERDICT_TIMEOUT_S
    while names := [name for name in actor_names(namespace) if not name.startswith(CONTROLLER)]:
        if _any_answers(namespace, names) or time.monotonic() > deadline_s:
            return True
    return False


def _any_answers(namespace: str, names: list[str]) -> bool:
    calls: list[Any] = []
    for name in names:
        with contextlib.suppress(ValueError):  # it has just died
            calls.append(ray.get_actor(name, namespace).__ray_ready__.remote())
    deadline_s = time.monotonic() + _ANSWER_S
    while calls and (left_s := deadline_s - time.monotonic()) > 0:
        ended, calls = ray.wait(calls, timeout=left_s)
        with contextlib.suppress(RayError):
            if ray.get(ended):
                return True
    time.sleep(max(deadline_s - time.monotonic(), 0))
    return False
