"""A `Runtime` without Ray. As on Ray, a call that has been sent takes effect even if its caller dies or gives up."""

import asyncio

from moesaic.cluster.controller.processes.interfaces import AttentionWorkerApi, SupersededError
from moesaic.cluster.controller.processes.waits import Changes, start_task
from moesaic.protos.errors import MoesaicError, UnavailableError
from moesaic.protos.version import __version__
from tests.cluster.controller.fake_processes import FAKES, LOAD_S

BOOT_S = 0.3
LATENCY_S = 0.001
RUNTIME = "the runtime"
HOST_METHODS = {
    "pid": lambda host: host.pid,
    "version": lambda host: __version__,
    "progress": lambda host: host.progress,
    "bind": lambda host, nodes: (",".join(str(node.number) for node in nodes), ""),
    "fetch": lambda host, model, folder, *options: folder,
    "info": lambda host: host.object and host.object.info,
    "settings": lambda host: host.object.settings,
}


class Host:
    """A simulated process."""

    def __init__(self, world, name, node, group):
        self.world, self.name, self.node = world, name, node
        self.group = group  # None for a router
        self.deployment = int(name.partition("@")[2] or 1)
        self.pid = next(world.ports)
        self.object = None
        self.epoch = self.progress = 0
        self.is_alive = True
        self.is_frozen = self.has_crashed = False
        self.was_hurt = False  # by a fault, so it may lag behind, and the controller may give it up
        self.changes = Changes()
        self._tasks, self._replies = set(), set()
        self._boot = self.spawn(asyncio.sleep(BOOT_S))

    @property
    def is_running(self):
        return self.is_alive and not self.is_frozen

    def spawn(self, coroutine):
        self._tasks.add(task := start_task(coroutine))
        task.add_done_callback(self._tasks.discard)
        return task

    def freeze(self, is_frozen=True):
        self.is_frozen = is_frozen
        self.was_hurt = True
        self.changes.notify()

    def die(self, is_killed=False):
        self.has_crashed = not is_killed
        self.is_alive = False
        for task in self._tasks:
            task.cancel()
        for reply in self._replies:
            if not reply.done():
                reply.set_exception(self._death())

    async def work(self, seconds):
        await asyncio.sleep(seconds)
        while self.is_frozen:
            await self.changes.next()
        self.progress += 1

    def call(self, epoch, effect):
        async def answer():
            try:
                if not self._boot.done():
                    await asyncio.wait([self._boot])
                await asyncio.sleep(LATENCY_S)
                await self.changes.until(lambda: not self.is_frozen)
                self.check_epoch(epoch)
                result = effect()
                result = await result if asyncio.iscoroutine(result) else result
                await self.changes.until(lambda: not self.is_frozen)
                if not reply.done():
                    reply.set_result(result)
            except Exception as error:
                if not isinstance(error, MoesaicError | SupersededError):
                    self.world.violations.append(f"a call to {self.name} raised {error!r}")
                if not reply.done():
                    reply.set_exception(error)

        if not self.is_alive:
            raise self._death()
        self._replies.add(reply := asyncio.get_running_loop().create_future())
        reply.add_done_callback(self._replies.discard)
        reply.add_done_callback(lambda reply: reply.cancelled() or reply.exception())
        self.spawn(answer())
        return reply

    def check_epoch(self, epoch):
        if epoch < self.epoch:
            raise SupersededError(f"{self.name} follows controller {self.epoch}, not {epoch}")
        if epoch > self.epoch:
            self.epoch = epoch
            self.changes.notify()

    def _death(self):
        return UnavailableError(f"{self.name} has died: its process has exited")


class FakeProcess:
    def __init__(self, runtime, name, started, epoch):
        self.name = name.partition("#")[0]
        self._runtime, self._world = runtime, runtime.world
        self._name, self._started, self._epoch = name, started, epoch

    async def create(self, log, api, *arguments):
        async def create(host):
            if api is AttentionWorkerApi:
                self._world.check_loaded(host, *arguments[2:4])
            await host.work(self._world.load_s.get(host.name, LOAD_S))
            host.object = FAKES[api](host, *arguments)

        await self._call("create", create)

    async def call(self, method, *arguments):
        name = method.__name__
        if name in HOST_METHODS:
            return await self._call(name, lambda host: HOST_METHODS[name](host, *arguments))
        return await self._call(name, lambda host: getattr(host.object, name)(*arguments))

    async def call_in_pieces(self, method, *arguments):
        return await self.call(method, *arguments)

    async def raise_when_lost(self):
        await self._call("raise_when_lost", lambda host: host.changes.until(lambda: host.check_epoch(self._epoch)))

    async def _call(self, call, effect):
        host = self._started.result() if self._started.done() else await asyncio.shield(self._started)
        await self._runtime.take_step(self._name, call)
        return await host.call(self._epoch, lambda: effect(host))


class FakeRuntime:
    """One controller's connection to the `world`."""

    def __init__(self, world, is_detached=True):
        self.world, self.is_detached = world, is_detached
        self.is_dead = False
        self.connected = asyncio.Event()
        self.connected.set()
        self._in_order = asyncio.Lock()

    async def take_step(self, target, call):
        await self.connected.wait()
        await self.world.take_step(self, target, call)
        await self.connected.wait()

    def start(self, name, epoch, node, need):
        started = self._run(f"start {name}", lambda: self.world.start_process(name, node, epoch, need and need.group))
        return FakeProcess(self, name, started, epoch)

    async def find(self, name, epoch):
        found = self._run(f"find {name}", lambda: self.world.alive.get(name))
        return FakeProcess(self, name, found, epoch) if await found else None

    async def kill(self, name):
        await self._ask(f"kill {name}", lambda: self.world.kill(name))

    async def nodes(self, known):
        return await self._ask("nodes", lambda: list(self.world.nodes))

    async def node_request(self):
        return await self._ask("node_request", lambda: self.world.node_request)

    async def request_nodes(self, full, unmet, others):
        await self._ask("request_nodes", lambda: setattr(self.world, "node_request", [*others, *unmet]))

    async def load(self, key):
        return await self._ask(f"load {key}", lambda: self.world.store.get(key))

    async def save(self, key, value):
        await self.world.store_works.wait()
        await self._ask(f"save {key}", lambda: self.world.save(key, value))

    async def _ask(self, call, effect):
        return await asyncio.shield(self._run(call, effect))

    def _run(self, call, effect):
        async def run():
            async with self._in_order:
                if self.is_dead:  # the call was still queued in the controller's process
                    return None
                await self.take_step(RUNTIME, call)
                await asyncio.sleep(LATENCY_S)
                return effect()

        return start_task(run())
