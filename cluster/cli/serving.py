"""What `moesaic serve` does, from a config to a cluster that runs until it is told to stop."""

import asyncio
import io
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moesaic.cluster.cli.detach import is_detached, signal_ready
from moesaic.cluster.cli.reports.announcement import announce_start, describe_router
from moesaic.cluster.cli.reports.checkpoint_progress import watch_opening
from moesaic.cluster.cli.reports.model_notes import notes_on, notes_on_workers
from moesaic.cluster.cli.reports.status_text import (
    describe_workers,
)
from moesaic.cluster.config.credentials import load_fallback, load_tenants, load_tls
from moesaic.cluster.config.deployments import listed_deployments, served_name
from moesaic.cluster.config.reloading import check_fallback_model
from moesaic.cluster.config.schema import Config, RouterConfig
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.cluster.download.deployment_models import fetch_for
from moesaic.cluster.layout.beside import lay_out_all
from moesaic.cluster.runtime.ray_session import Check, embedded_ray, joined_ray, torch_has_cuda
from moesaic.cluster.user_io.terminal import say, warn
from moesaic.protos.admin_pb2 import StatusReply
from moesaic.protos.errors import MoesaicError
from moesaic.protos.process.logs import check_log_file, drain_printing, queue_printing
from moesaic.protos.process.network import Address, is_loopback, listen
from moesaic.workers.models.model import Model

if TYPE_CHECKING:
    from moesaic.cluster.runtime.controller_launch import ActorController, ThreadController

_CHECK_RAY_S = 0.25
_CLEAR_TIMEOUT_S = 3


def serve(config: Config, ray_address: str | None, min_nodes: int) -> None:
    """Run a cluster until it is stopped, and leave no process behind. On a joined Ray, it may be one that is running.

    `moesaic stop`, SIGTERM and SIGHUP drain it first. SIGINT raises KeyboardInterrupt, and so does any of those signals
    during the start.
    """
    started_s = time.monotonic()
    queue_printing("controller")
    _on_stop_signals(_interrupt)
    check_log_file(config.log.file)
    if ray_address:
        with joined_ray(ray_address) as check_ray:
            _on_stop_signals(_interrupt)  # Ray has set its own handlers
            if not _take_over(config.router, check_ray, started_s):
                _start(config, _check_and_open(config, with_weights=False), min_nodes, None, check_ray, started_s)
    else:
        if not torch_has_cuda() and Path("/dev/nvidiactl").exists():
            warn("this machine has a GPU, but the installed torch is a CPU build, so the GPU stays idle")
        models = _check_and_open(config, with_weights=True)
        with embedded_ray() as check_ray:
            _on_stop_signals(_interrupt)
            _start(config, models, min_nodes, str(Path.home()), check_ray, started_s)
    say("Stopped.")


def _check_and_open(config: Config, with_weights: bool) -> list[tuple[Config, Model]]:
    """Return each deployment's config and model."""
    _check_router(config.router)
    configs = [own for own, _ in listed_deployments(config)]
    check_fallback_model(config.router.fallback, list(map(served_name, configs)))
    say(f"Starting {', '.join(dict.fromkeys(own.model for own in configs))}")
    return [(own, _open(own, with_weights)) for own in configs]


def _start(
    config: Config,
    models: list[tuple[Config, Model]],
    min_nodes: int,
    home: str | None,
    check_ray: Check,
    started_s: float,
) -> None:
    """Start a new cluster, and follow it to its end."""
    # These import Ray, which had to be set up first.
    from moesaic.cluster.runtime.controller_launch import ActorController, ThreadController
    from moesaic.cluster.runtime.nodes import await_nodes, find_nodes
    from moesaic.cluster.runtime.ray_runtime import RayRuntime

    await_nodes(min_nodes)
    nodes = asyncio.run(find_nodes())
    layouts = lay_out_all(models, nodes)
    for note in notes_on_workers(worker.settings for layout in layouts for worker in layout.workers):
        warn(note)
    state = ClusterState.first(config, layouts, nodes)
    signals: list[int] = []
    _on_stop_signals(signals.append)
    actor = ActorController.start_cluster(state, home) if is_detached() else None

    def announce(status: StatusReply) -> None:
        announce_start(layouts[0], models[0][1], status, bool(state.router_settings.tls), time.monotonic() - started_s)

    _follow(actor or ThreadController(state, RayRuntime(None, home)), actor, check_ray, signals, announce)


def _take_over(router: RouterConfig, check_ray: Check, started_s: float) -> bool:
    """Give a running cluster that has lost its `serve` a new controller, and follow it to its end, if there is one."""
    from moesaic.cluster.runtime.controller_launch import ActorController
    from moesaic.cluster.runtime.registry import find_cluster_to_take_over

    if not (earlier := find_cluster_to_take_over(router)):
        return False
    say("Taking over the cluster that is running on this Ray. It keeps its own config and models.")
    actor = ActorController.take_cluster_over(earlier, router)
    while not wait([actor.started], timeout=_CHECK_RAY_S).done:  # a signal here must not end streams that we found
        _exit_if_ray_has_failed(check_ray, None, was_told_to_stop=False)
    if not actor.started.result():
        actor.release()
        say("It was stopping, or had never finished its start, and has now ended.")
        return False
    signals: list[int] = []
    _on_stop_signals(signals.append)

    def announce(status: StatusReply) -> None:
        say(describe_workers(status.workers))
        say("\n".join(map(describe_router, status.routers)))
        say(f"Took over in {time.monotonic() - started_s:.1f} s.")

    _follow(actor, actor, check_ray, signals, announce)
    return True


def _follow(
    controller: "ActorController | ThreadController",
    actor: "ActorController | None",
    check_ray: Check,
    signals: list[int],
    announce: Callable[[StatusReply], None],
) -> None:
    """Return once the cluster has ended, or raise what ended it. `actor` is the controller, if that is an actor."""

    def follow(event: "Future[Any]") -> None:
        """Wait, and meanwhile check on Ray and pass signals on. A second signal cuts a drain short."""
        passed = 0
        while not wait([event], timeout=_CHECK_RAY_S).done:
            _exit_if_ray_has_failed(check_ray, actor, bool(signals))
            if len(signals) > passed:
                passed = len(signals)
                controller.stop(drain=passed == 1 and signals[0] != signal.SIGINT and controller.started.done())

    try:
        follow(controller.started)
        if started := controller.started.result():
            announce(started)
            signal_ready()
            follow(controller.ended)
    finally:
        controller.stop(drain=False)
        follow(controller.ended)
        failure = controller.ended.result()
        if actor:
            actor.release()
    if failure:
        raise failure
    if signal.SIGINT in signals or not started:
        raise KeyboardInterrupt


def _open(config: Config, with_weights: bool) -> Model:
    with watch_opening(config.model, config.stall_timeout_s):
        model = fetch_for(config, with_weights)
        for note in notes_on(model, config.dtype):
            warn(note)
    return model


def _exit_if_ray_has_failed(check_ray: Check, actor: "ActorController | None", was_told_to_stop: bool) -> None:
    """Exit quickly, since a further call to Ray may hang, or end this process without a message."""
    try:
        check_ray()
    except MoesaicError as error:
        stdout, stderr = sys.stdout, sys.stderr
        sys.stdout = sys.stderr = io.StringIO()  # so that no line that Ray forwards comes after the error
        if actor and actor.can_head_return:
            print("Workers and routers on other nodes go on. Run `moesaic serve` again to take them over.", file=stdout)
            drain_printing()
        print(f"error: {error}", file=stderr)
        drain_printing()
        if actor and not actor.can_head_return:
            clearing = threading.Thread(target=actor.clean_up_after_ray_failure, daemon=True)
            clearing.start()
            clearing.join(_CLEAR_TIMEOUT_S)
        os._exit(0 if was_told_to_stop else 1)  # a service manager signals Ray's processes along with this one


def _on_stop_signals(handle: Callable[[int], None]) -> None:
    ignores_hang_up = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN  # as under nohup
    for number in (signal.SIGINT, signal.SIGTERM, *([] if ignores_hang_up else [signal.SIGHUP])):
        signal.signal(number, lambda number, frame: handle(number))


def _interrupt(number: int) -> None:
    _on_stop_signals(lambda number: None)  # a second Ctrl-C must not cut the clean-up short
    raise KeyboardInterrupt


def _check_router(router: RouterConfig) -> None:
    """Fail before the download if a port is taken, or a file of credentials is wrong."""
    with listen(Address(router.host, router.grpc_port), "router.grpc_port"):  # it stays open, in case both are the same
        listen(Address(router.host, router.http_port), "router.http_port").close()
    tenants = load_tenants(router.keys_file)
    load_tls(router.tls)
    load_fallback(router.fallback)
    if not is_loopback(router.host):
        if not tenants:
            warn(f"whoever reaches {router.host} can use the model: set router.keys_file to require API keys")
        if not any(tenant.admin for tenant in tenants):
            warn("beyond loopback, status and stop need an admin key, and there is none: stop it with SIGTERM")
