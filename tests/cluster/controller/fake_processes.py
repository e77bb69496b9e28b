"""Routers and workers that compute nothing, but take time, and keep track of what they have been told."""

import asyncio
import contextlib
import itertools
import pickle

from moesaic.cluster.controller.processes.interfaces import (
    AttentionWorkerApi,
    EncoderWorkerApi,
    ExpertWorkerApi,
    RouterApi,
)
from moesaic.cluster.controller.processes.waits import Changes, now_s
from moesaic.protos.admin_pb2 import PrefillStatus, StatusReply, WorkerStatus
from moesaic.protos.contracts.router_report import DeploymentReport, PortState, RouterInfo, RouterReport
from moesaic.protos.contracts.settings import WorkerInfo
from moesaic.protos.errors import CheckpointError, ConfigError, UnavailableError
from moesaic.protos.process.network import Address
from moesaic.protos.worker_pb2 import Load, Vocabulary

LOAD_S = 0.3
STEP_S = 0.05  # an attention worker follows a placement only after its present step


class FakeRouter:
    def __init__(self, host, settings, grpc_address, http_address, succession):
        self.host, self.world, self.settings = host, host.world, settings
        self.addresses = [Address(own.host, own.port or next(self.world.ports)) for own in (grpc_address, http_address)]
        self.is_draining = False
        self.first_settings = settings
        self.world.check_keys(self, settings)
        self.config_yaml = ""
        self.ports = PortState.WAITING if succession.waits else PortState.OPEN
        if not succession.waits and self._is_port_taken():
            raise ConfigError(f"{host.name}: cannot listen on {grpc_address}")
        self.deployments, self.shares, self.owners, self.streams_until_s = set(), {}, {}, {}
        self.workers, self.in_service, self.busy_until_s = {}, frozenset(), {}
        self.status = StatusReply()
        self._orders, self._answers, self._numbers = {}, {}, itertools.count()
        self._changes = Changes()
        self._requests = self._counted_s = 0

    @property
    def info(self):
        return RouterInfo(*self.addresses, frozenset(self.deployments))

    async def give(self, order):
        """What `Admin` does with an order. Returns the refusal."""
        number = next(self._numbers)
        self._orders[number] = order
        self._changes.notify()
        try:
            await asyncio.wait_for(self._changes.until(lambda: number in self._answers), 20)
        finally:
            self._orders.pop(number, None)
        return self._answers[number]

    def open_jobs(self, name):
        is_used = name in self.in_service or now_s() < self.busy_until_s.get(name, 0)
        return int(is_used and self.open_requests(self.owners[name]))

    async def load_tokenizer(self):
        await self.add_deployment(self.settings.deployment)

    async def add_deployment(self, settings):
        await self.host.work(LOAD_S)
        if settings.id in self.world.unreadable:
            raise CheckpointError(f"its node has no folder {settings.folder}")
        self.deployments.add(settings.id)

    async def remove_deployment(self, deployment):
        if self.open_requests(deployment) and not self.host.was_hurt:
            self.world.violations.append(f"{deployment} is removed from {self.host.name} while it has requests")
        self.deployments.discard(deployment)

    async def vocabulary(self, deployment):
        if deployment not in self.deployments:
            raise UnavailableError(f"{deployment} has been removed")
        return Vocabulary(size=1)

    def open_requests(self, deployment):
        if self.ports in (PortState.WAITING, PortState.CLOSED):
            return 0
        return int(bool(self.shares.get(deployment)) or now_s() < self.streams_until_s.get(deployment, 0))

    async def set_traffic(self, traffic):
        shares = {own.id: own.share for own in traffic if own.share}
        self.world.check_traffic(self, traffic)
        self.streams_until_s |= dict.fromkeys(self.shares.keys() - shares.keys(), now_s() + self.world.stream_s)
        self.shares = shares

    async def set_workers(self, addresses, in_service, groups, owners):
        self.owners = self.owners | owners
        self.world.check_groups_can_serve(set(in_service) - self.in_service)
        self.busy_until_s |= dict.fromkeys(self.in_service - set(in_service), now_s() + self.world.stream_s)
        self.workers, self.in_service = addresses, frozenset(in_service)
        self._changes.notify()

    async def show(self, status, answers):
        self.status = status
        for number in answers.keys() & self._orders.keys():
            self._answers[number] = answers[number]
            del self._orders[number]
        self._changes.notify()

    async def hand_over(self, worker_ids):
        self.handed_over = worker_ids

    async def show_load(self, rows):
        pass

    async def show_config(self, yaml):
        self.config_yaml = yaml

    async def current_settings(self):
        return self.settings

    async def reload_from_pieces(self, *pieces):
        settings = pickle.loads(b"".join(pieces))
        if settings.version >= self.settings.version:
            self.world.check_keys(self, settings)
            self.settings = settings
        return ""

    async def open_ports(self):
        async def bind():
            while self._is_port_taken():
                await self.host.work(STEP_S)
            self._enter(PortState.OPEN)

        if self.ports is PortState.WAITING:
            self._enter(PortState.OPENING)
            self.host.spawn(bind())

    async def leave(self, timeout_s):
        async def drain():
            await self.host.work(min(self.world.stream_s, timeout_s))
            self._enter(PortState.CLOSED)

        if self.ports not in (PortState.LEAVING, PortState.CLOSED):
            self.world.check_may_leave(self)
            self._enter(PortState.LEAVING)
            self.host.spawn(drain())

    @property
    def twins(self):
        """The other living routers with its address."""
        routers = [host.object for host in self.world.alive.values() if isinstance(host.object, FakeRouter)]
        same_node = [own for own in routers if own is not self and own.host.node == self.host.node]
        return [own for own in same_node if own.addresses == self.addresses]

    def _is_port_taken(self):
        return any(own.ports is PortState.OPEN for own in self.twins)

    def _enter(self, ports):
        self.ports = ports
        self._changes.notify()

    async def poll(self, wait_s, known):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                await self._changes.until(lambda: self._report().has_news(known))
        return self._report()

    async def drain(self, timeout_s):
        self.is_draining = True
        await self.host.work(min(self.world.stream_s, timeout_s))

    async def close(self):
        pass

    def _report(self):
        known = [name for name in self.workers if self.owners[name] in self.deployments]
        reached = [name for name in known if self.world.connects(self, name, self.workers[name])]
        self._requests += (now_s() - self._counted_s) * self.world.qps
        self._counted_s = now_s()
        return RouterReport(
            orders=dict(self._orders),
            deployments={
                name: DeploymentReport(int(self._requests), int(self._requests), self.open_requests(name), Load())
                for name in self.deployments
            },
            in_service=self.in_service,
            open_jobs={name: self.open_jobs(name) for name in reached},
            troubles={name: "it is silent" for name in known if name not in reached},
            ports=self.ports,
        )


class _FakeWorker:
    def __init__(self, host, settings):
        self.host, self.world, self.settings = host, host.world, settings
        self.address = Address(settings.host, next(self.world.ports))
        self.kernels = self.world.kernels

    @property
    def info(self):
        return WorkerInfo(self.address, self._status())

    async def measure(self):
        return self._status()

    async def take_load(self):
        return self.world.expert_rows


class FakeAttentionWorker(_FakeWorker):
    def __init__(self, host, settings, attention, expert_workers, placement, vocabulary):
        super().__init__(host, settings)
        self.peers, self.placement = expert_workers, placement
        self.attention = attention
        self.encoders = {}
        self._prefill, self._counted_s = PrefillStatus(), now_s()
        self.world.check_links(host, expert_workers)
        if expert_workers and not self.links:
            raise UnavailableError(f"{settings.id}: it reaches no expert worker")

    @property
    def links(self):
        return [name for name, address in self.peers.items() if self.world.connects(self, name, address)]

    async def place(self, expert_workers, placement):
        async def follow():
            await self.host.work(STEP_S)
            self.peers, self.placement = expert_workers, placement

        self.world.check_links(self.host, expert_workers)
        self.world.check_loaded(self.host, expert_workers, placement)
        self.host.spawn(follow())

    async def use_encoders(self, encoder_workers):
        self.encoders = encoder_workers

    def _status(self):
        links = dict.fromkeys(self.links, "fake")
        status = WorkerStatus(kernels=self.kernels, links=links, placement_version=self.placement.version)
        if self.attention.prefill_min_tokens:
            status.prefill.CopyFrom(self._count_prompts())
        return status

    def _count_prompts(self):
        """A prefill worker computes 1,000 tokens a second."""
        spent_s, self._counted_s = now_s() - self._counted_s, now_s()
        if not self.settings.id.startswith("prefill"):
            self._prefill.asked_tokens += round(spent_s * self.world.prompt_tokens_per_s)
        elif self.world.prompt_tokens_per_s:
            self._prefill.delivered_tokens += round(spent_s * 500)
            self._prefill.busy_s += spent_s / 2
        return self._prefill


class FakeExpertWorker(_FakeWorker):
    def __init__(self, host, settings, held):
        super().__init__(host, settings)
        self.loaded = set(held)
        self._changing = asyncio.Lock()
        self._busy_s, self._counted_s = 0, now_s()

    async def hold(self, held, dram_bytes, keep_old):
        async with self._changing:
            await self.host.work(LOAD_S if set(held) - self.loaded else 0)
            self.loaded = self.loaded | set(held) if keep_old else set(held)
        self.world.check_copies_in_use()

    def _status(self):
        if self.world.busy_workers and self.loaded:
            self._busy_s += (now_s() - self._counted_s) * self.world.busy_share()
        self._counted_s = now_s()
        return WorkerStatus(kernels=self.kernels, experts=len(self.loaded), busy_s=self._busy_s)


class FakeEncoderWorker(_FakeWorker):
    def __init__(self, host, settings, images):
        super().__init__(host, settings)
        self._busy_s, self._counted_s = 0, now_s()

    def _status(self):
        workers = max(len(self.world.running(FakeEncoderWorker)), 1)
        self._busy_s += (now_s() - self._counted_s) * min(self.world.busy_encoders / workers, 1)
        self._counted_s = now_s()
        return WorkerStatus(kernels=self.kernels, busy_s=self._busy_s)


FAKES = {
    RouterApi: FakeRouter,
    AttentionWorkerApi: FakeAttentionWorker,
    ExpertWorkerApi: FakeExpertWorker,
    EncoderWorkerApi: FakeEncoderWorker,
}
