"""A simulated cluster under the real controller. It checks what must always hold, and injects one scripted fault."""

import asyncio
import contextlib
import functools
import itertools
import pickle
from dataclasses import replace
from enum import Enum

from moesaic.cluster.cli.reports.status_text import of_deployment
from moesaic.cluster.config.deployments import listed_deployments
from moesaic.cluster.config.loader import load_config
from moesaic.cluster.controller.lifecycle import Controller
from moesaic.cluster.controller.processes.interfaces import SupersededError
from moesaic.cluster.controller.processes.waits import now_s, start_task
from moesaic.cluster.controller.state.cluster import ClusterState
from moesaic.cluster.controller.state.store import save_first, take_over
from moesaic.cluster.layout.beside import lay_out_all
from moesaic.cluster.layout.node_assignment import Node
from moesaic.protos.admin_pb2 import DeployRequest, ReloadRequest, ScaleRequest
from moesaic.protos.contracts.grammar_vocabulary import LARGE_VOCABULARY
from moesaic.protos.contracts.router_report import PortState
from moesaic.protos.errors import MoesaicError, UnavailableError
from tests.cluster.controller.fake_processes import FakeAttentionWorker, FakeExpertWorker, FakeRouter
from tests.cluster.controller.fake_runtime import RUNTIME, FakeRuntime, Host

API_KEY = "sk-not-to-be-saved"
NODES = [Node(f"node-{number}", f"host-{number}", cpus=8, memory_bytes=4 << 30) for number in range(2)]
RESTART_S = 0.5  # until Ray has started a dead controller's successor
OUTAGE_S = 15  # longer than `replace_after_s`


class Fault(Enum):
    RAISES = "the call raises"
    HANGS = "the call to the runtime hangs for a while"
    DIES = "the called process dies"
    FREEZES = "the called process freezes"
    PAUSES = "the called process freezes, and wakes before it is given up"
    OTHER_DIES = "some worker dies"
    CONTROLLER_DIES = "the controller dies"
    CONTROLLER_CUT_OFF = "the controller is cut off, and comes back after a successor has taken over"

    def applies_to(self, steps, index):
        target, _ = steps[index]
        if self is Fault.CONTROLLER_CUT_OFF and (RUNTIME, "save epoch") in steps[index : index + 2]:
            return False  # two controllers never raise the epoch at once
        if target == RUNTIME:
            return self not in (Fault.DIES, Fault.FREEZES, Fault.PAUSES)
        return self is not Fault.HANGS


def first_state(model, folder, nodes=tuple(NODES), **settings):
    """Returns it pickled, so that each run can take a copy. Attention workers need a router's vocabulary."""
    (folder / "keys.yaml").write_text(f"tenants: {{only: {{key: {API_KEY}}}}}")
    usual = {"model": model.folder, "router.model_name": "tiny"}
    usual |= {"router.keys_file": folder / "keys.yaml", "router.grpc_port": 0, "attention.kv_cache": "64MiB"}
    config = load_config(None, [f"{key}={value}" for key, value in (usual | settings).items()])
    layout, *others = lay_out_all([(own, model) for own, _ in listed_deployments(config)], nodes)
    layout = replace(layout, deployment=replace(layout.deployment, vocab_size=LARGE_VOCABULARY + 1))
    return pickle.dumps(ClusterState.first(config, [layout, *others], list(nodes)))


@functools.lru_cache
def _names_in(saved):
    state = pickle.loads(saved)
    workers = [worker.id for worker in state.workers]
    return {*workers, *(slot.process_name for slot in state.router_slots)}


class FakeCluster:
    """Everything outside the controller: processes, nodes, the store, and Ray's restarts of a dead controller."""

    def __init__(self, pickled_state, is_detached=True):
        self.nodes = pickle.loads(pickled_state).nodes
        self.node_request = ["another job's"]
        self.store = {}
        self.store_works = asyncio.Event()
        self.store_works.set()
        self.hosts = {}  # all that were ever started
        self.ports = itertools.count(1000)
        self.keys = [API_KEY]  # that routers should have
        self.revoked = set()  # by a reload that has returned
        self.kernels = "fake"  # of the workers that load from now on
        self.load_s = {}  # by process, where it is not the usual
        self.stream_s = 0.4  # how long a worker's streams go on once it is out of service
        self.unreadable = set()  # the deployments that routers cannot load
        self.qps = 0
        self.busy_workers = 0  # how many expert workers the load would keep busy
        self.busy_encoders = 0  # and how many encoder workers
        self.expert_rows = [[0]]
        self.violations = []
        self.steps = None  # (target, call), while they are recorded
        self.started = self.failure = None
        self.has_ended = False
        self._first, self._is_detached = pickle.loads(pickled_state), is_detached
        self._fault = self._fault_step = self._stop_drains = None
        self._controllers = {}  # the task of each, by its runtime
        self._controller = None
        self._faults_end_s = 0
        self._ever_saved = set()
        self._groups_that_served = set()
        self.prompt_tokens_per_s = 0  # that each attention worker asks the prefill pool for

    # What a test does

    async def launch(self):
        if self._is_detached:
            await save_first(FakeRuntime(self), self._first)
        self._start_controller()

    async def start(self):
        await self.launch()
        await self.settle()
        assert self.started
        return self

    def record(self, fault=None, at_step=None):
        self.steps, self._fault, self._fault_step = [], fault, at_step

    async def order(self, order):
        """Give it to a router, and again if it is not answered. Returns the refusal."""
        while True:
            await self.until(lambda: self.listening)
            with contextlib.suppress(TimeoutError):
                return await self.listening[0].give(order)

    async def scale(self, **sizes):
        assert await self.order(ScaleRequest(**sizes)) == ""
        await self.settle()

    async def deploy(self, model, **options):
        """Returns the rollout, once the cluster has settled."""
        order = DeployRequest(model=str(model), rollout_id=str(next(self.ports)), **options)
        assert await self.order(order) == ""
        await self.settle()
        return next(own for own in self.status.rollouts if own.id == order.rollout_id)

    async def change_key(self, key, path):
        """Write a keys file with only this key, and reload until every router has it."""
        path.write_text(f"tenants: {{only: {{key: {key}}}}}")
        while refusal := await self.order(ReloadRequest(settings=f"router.keys_file: {path}")):
            assert "is silent" in refusal
        self.revoked.update(self.keys)
        self.keys = [key]
        for host in self.alive.values():
            if isinstance(host.object, FakeRouter):
                self.check_keys(host.object, host.object.settings)

    @property
    def runtime(self):
        """The latest controller's."""
        return list(self._controllers)[-1]

    def kill_controller(self, runtime=None):
        runtime = runtime or self.runtime
        runtime.is_dead = True
        self._controllers.pop(runtime).cancel()
        self._start_controller(after_s=RESTART_S)
        self._faults_end_s = now_s() + 2 * RESTART_S

    async def stop(self, drain=True):
        """As `serve` does on a signal. Checks that nothing is left."""
        self._stop_drains = drain
        if self._controller:
            self._controller.stop(drain)
        await self.until(lambda: self.has_ended and not self._controllers)
        assert (list(self.alive), self.store, self.node_request) == ([], {}, ["another job's"])
        secrets = {API_KEY, *self.keys, *(host.object.settings.secret for host in self.hosts.values() if host.object)}
        assert not [secret for secret in secrets for saved in self._ever_saved if secret.encode() in saved]
        assert not self.violations, self.violations

    async def until(self, condition, timeout_s=600):
        deadline_s = now_s() + timeout_s
        while not condition():
            assert not self.violations, self.violations
            assert now_s() < deadline_s, f"it never happened; {self._unsettled()}"
            await asyncio.sleep(0.25)

    async def settle(self):
        """Wait until the cluster is as it is wanted, or has ended."""
        await self.until(lambda: self.has_ended or not self._unsettled())

    # What a test sees

    @property
    def alive(self):
        return {name: host for name, host in self.hosts.items() if host.is_alive}

    def running(self, kind):
        return [host.object for host in self.hosts.values() if host.is_running and isinstance(host.object, kind)]

    @property
    def listening(self):
        return [own for own in self.running(FakeRouter) if own.ports is PortState.OPEN]

    @property
    def status(self):
        return self.running(FakeRouter)[0].status

    @property
    def sizes(self):
        return len(self.running(FakeAttentionWorker)), len(self.running(FakeExpertWorker))

    @property
    def placement(self):
        return self.running(FakeAttentionWorker)[0].placement

    def _unsettled(self):
        """Returns what differs from a cluster that is as it is wanted."""
        routers = self.running(FakeRouter)
        if now_s() < self._faults_end_s or len(self._controllers) != 1 or not self.started:
            return "it has not started, a fault goes on, or it has not exactly one controller"
        if len(routers) != len(self._first.router_slots) or any(router.status != self.status for router in routers):
            return "the routers are not all there, or disagree"
        status = self.status
        if status.controller.epoch != int(self.store.get("epoch", 1)):
            return "the status is from an earlier controller"
        if (status.routers_to_replace and not status.router_replacement_failure) or routers != self.listening:
            return "a router is being replaced"
        if any(own.state == "running" for own in status.rollouts):
            return "a rollout is running"
        if any(own.state != "serving" for own in status.deployments):
            return "a deployment is starting or draining"
        shares = {own.id: own.share for own in status.deployments}
        if any(own.shares != shares or own.deployments != shares.keys() for own in routers):
            return "a router has the wrong deployments"
        shown = {own.pid for own in (*status.workers, *status.routers)}
        if shown != {host.pid for host in self.alive.values()} or any(own.is_frozen for own in self.alive.values()):
            return "a process is frozen, or the status shows other processes than there are"
        ready = {own.id for own in status.workers if own.role in ("attention", "prefill") and own.state == "ready"}
        used = [own.in_service for own in routers]
        if set().union(*used) != ready or (len(ready) <= 64 and any(own != ready for own in used)):
            return "a router has the wrong workers"
        if any([tenant.key for tenant in own.settings.tenants] != self.keys for own in routers):
            return "a router has the wrong keys"
        return next(filter(None, (self._unsettled_in(own.id) for own in status.deployments)), "")

    def _unsettled_in(self, deployment):
        status = of_deployment(self.status, deployment)
        ids = {own.id for own in status.workers}
        attention, experts = (
            [own for own in self.running(kind) if own.settings.id in ids]
            for kind in (FakeAttentionWorker, FakeExpertWorker)
        )
        wanted = [(role, "ready") for role, pool in status.scaling.pools.items() for _ in range(pool.wanted)]
        wanted += [("attention", "standby")] * status.scaling.pools["attention"].standby
        if [own.state for own in status.groups.members] != ["ready"] * status.groups.count.wanted:
            return "the groups are not those that are wanted"
        groups = [own.number for own in status.groups.members] or [0]
        wanted = [(group, *own) for group in groups for own in wanted]
        if sorted((own.group, own.role, own.state) for own in status.workers if not own.suspect) != sorted(wanted):
            return "the workers are not those that are wanted"
        for group in groups:
            callers, holders = ([own for own in pool if own.host.group == group] for pool in (attention, experts))
            names = {own.settings.id for own in holders}
            placement = callers[0].placement
            if any(set(own.links) != names or own.placement != placement for own in callers):
                return "an attention worker has the wrong links or placement"
            if placement.worker_ids != names:
                return "the placement is for other workers"
            if any(own.loaded != set(placement.held_by(own.settings.id)) for own in holders):
                return "an expert worker does not hold exactly its share"
        return ""

    # What the fakes call

    def start_process(self, name, node, epoch, group):
        if name in self.hosts:
            self.violations.append(f"the name {name} is used again")
        self.hosts[name] = Host(self, name, node, group)
        if epoch == int(self.store.get("epoch", 0)) and name not in self._saved_names():
            self.violations.append(f"{name} is started before it is saved")
        return self.hosts[name]

    def kill(self, name):
        if not (host := self.alive.get(name)):
            return
        is_in_use = any(
            router.open_requests(own) and own.endswith(f"@{host.deployment}")
            for router in self.running(FakeRouter)
            for own in router.deployments
            if not router.host.was_hurt
        )
        may_serve = isinstance(host.object, FakeRouter) and host.object.ports is not PortState.CLOSED
        if may_serve and host.object.workers and not host.was_hurt and not self._is_ending:
            self.violations.append(f"{name} is killed before it has drained")
        if not host.was_hurt and not self._is_ending and is_in_use:
            if isinstance(host.object, FakeExpertWorker):
                host.object.loaded = set()
                self.check_copies_in_use()
                self._check_streams_keep_experts(host)
            has_streams = any(router.open_jobs(name) for router in self.running(FakeRouter) if not router.host.was_hurt)
            if has_streams and self.stream_s < self._first.config.drain_timeout_s:
                self.violations.append(f"{name} is killed before it has drained")
        host.die(is_killed=True)

    def save(self, key, value):
        known = self._saved_names()
        if value is None:
            self.store.pop(key, None)
        else:
            self.store[key] = value
            self._ever_saved.add(value)
        forgotten = (known & self.alive.keys()) - self._saved_names()
        if forgotten and self._fault is not Fault.CONTROLLER_CUT_OFF:  # which kills a process that it started too late
            self.violations.append(f"{forgotten} still run, but a successor would not know of them")

    def connects(self, caller, name, address):
        peer = self.hosts[name]
        return peer.is_running and (peer.object.address, peer.object.settings.secret) == (
            address,
            caller.settings.secret,
        )

    def check_keys(self, router, settings):
        if self.revoked.intersection(tenant.key for tenant in settings.tenants):
            self.violations.append(f"{router.host.name} has a key that was revoked")

    def check_may_leave(self, router):
        """Another router must accept its connections and be able to serve them, unless a fault has just struck."""
        able = [own for own in router.twins if own.ports is PortState.OPENING and own.in_service and own.shares]
        if not able and not any(own.was_hurt or own.has_crashed for own in self.hosts.values()):
            self.violations.append(f"{router.host.name} leaves before another router can serve in its place")

    def check_loaded(self, caller, peers, placement):
        for name in peers:
            holder = self.hosts[name]
            if holder.is_alive and not caller.was_hurt and not holder.object.loaded >= set(placement.held_by(name)):
                self.violations.append(f"{caller.name} is to use copies that {name} has not loaded")

    def busy_share(self):
        sharing = [own for own in self.running(FakeExpertWorker) if own.loaded]
        return min(self.busy_workers / max(len(sharing), 1), 1)

    def check_links(self, caller, peers):
        own = caller.group, caller.deployment
        if others := [name for name in peers if (self.hosts[name].group, self.hosts[name].deployment) != own]:
            self.violations.append(f"{caller.name} is to have links to {others}, of another group")

    def check_groups_can_serve(self, entering):
        """A group that has never had requests gets none before its experts are on a whole pool, unless one was lost."""
        entering = [name for name in entering if self.hosts[name].deployment == 1]
        groups = {self.hosts[name].group for name in entering}
        for group in groups - self._groups_that_served:
            callers = [self.hosts[name].object for name in entering if self.hosts[name].group == group]
            holders = self._first.deployments[1].experts.wanted
            is_loaded = all(len(caller.placement.worker_ids) >= holders for caller in callers)
            if not is_loaded and not any(own.was_hurt or not own.is_alive for own in self.hosts.values()):
                self.violations.append(f"group {group} gets requests before it has loaded its experts")
        self._groups_that_served |= groups

    def check_traffic(self, router, traffic):
        """Each name's shares make a whole, and a deployment gets its first only once the router can reach it."""
        for name in {own.name for own in traffic}:
            if round(sum(own.share for own in traffic if own.name == name), 9) not in (0, 1):
                self.violations.append(f"the shares of {name} are {traffic}")
        for own in traffic:
            is_reached = own.id in router.deployments and any(
                router.owners[name] == own.id for name in router.in_service
            )
            if own.share and router.shares and own.id not in router.shares and not is_reached and self.steps is None:
                self.violations.append(f"{own.id} gets requests before {router.host.name} can reach it")

    def _check_streams_keep_experts(self, holder):
        routers = [router for router in self.running(FakeRouter) if not router.host.was_hurt]
        for caller in self.running(FakeAttentionWorker):
            has_streams = any(router.open_jobs(caller.settings.id) for router in routers)
            if has_streams and not caller.host.was_hurt and caller.placement.held_by(holder.name):
                self.violations.append(f"{holder.name} is killed while {caller.settings.id} has streams that use it")

    def check_copies_in_use(self):
        in_service = {name for own in self.running(FakeRouter) for name in own.in_service if own.open_jobs(name)}
        for worker in self.running(FakeAttentionWorker):
            if worker.settings.id in in_service:
                self.check_loaded(worker.host, worker.peers, worker.placement)

    async def take_step(self, runtime, target, call):
        if self.steps is None:
            return
        self.steps.append((target, call))
        if len(self.steps) - 1 != self._fault_step:
            return
        host, fault = self.hosts.get(target), self._fault
        self._faults_end_s = now_s() + 0.1
        if fault is Fault.RAISES:
            if host and call != "place":
                host.was_hurt = True
            raise (MoesaicError if host else UnavailableError)(f"{target}: a scripted failure")
        if fault is Fault.HANGS:
            self._faults_end_s = now_s() + OUTAGE_S
            await asyncio.sleep(OUTAGE_S)
        elif fault is Fault.DIES:
            host.die()
        elif fault is Fault.FREEZES:
            host.freeze()
        elif fault is Fault.PAUSES:
            host.freeze()
            asyncio.get_running_loop().call_later(4, host.freeze, False)
        elif fault is Fault.OTHER_DIES:
            if others := [own for name, own in self.alive.items() if name != target and "router" not in name]:
                others[self._fault_step % len(others)].die()
        elif fault is Fault.CONTROLLER_DIES:
            asyncio.get_running_loop().call_soon(self.kill_controller, runtime)
        elif fault is Fault.CONTROLLER_CUT_OFF:
            runtime.connected.clear()
            asyncio.get_running_loop().call_later(OUTAGE_S, runtime.connected.set)
            self._start_controller(after_s=RESTART_S)

    @property
    def _is_ending(self):
        return self._stop_drains is not None or not self.started or self._controller._state.is_stopping

    def _saved_names(self):
        keys = sorted((key for key in self.store if key != "epoch"), key=lambda key: int(key.partition("-")[2]))
        return _names_in(self.store[keys[-1]]) if keys else set()

    def _start_controller(self, after_s=0.0):
        runtime = FakeRuntime(self, self._is_detached)
        self._controllers[runtime] = start_task(self._run_controller(runtime, after_s))

    async def _run_controller(self, runtime, after_s):
        """What `runtime/controller_launch.py` and Ray do."""
        controller = None
        await asyncio.sleep(after_s)
        try:
            if state := await take_over(runtime) if self._is_detached else self._first:
                controller = Controller(state, runtime, lambda started: setattr(self, "started", started))
                if runtime is self.runtime:
                    self._controller = controller
                if self._stop_drains is not None:
                    controller.stop(self._stop_drains)
                await controller.run()
            self.has_ended = True
        except SupersededError:
            pass
        except MoesaicError as error:
            if not controller or controller.leaves_failures_to_successor:
                self._start_controller(after_s=RESTART_S)
            else:
                self.failure, self.has_ended = error, True
        except Exception as error:
            self.violations.append(error)
        runtime.is_dead = True
        self._controllers.pop(runtime, None)
