"""An event loop whose clock jumps to the next timer, so that minutes pass in milliseconds, and always in one order."""

import asyncio
import functools


class _VirtualTimeLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self._now_s = 0.0
        self._selector = self

    def time(self):
        return self._now_s

    def select(self, timeout_s):
        assert timeout_s is not None, "every task waits, and no timer is set"
        self._now_s += timeout_s
        return []

    def run_in_executor(self, executor, function, *arguments):
        async def run():
            return function(*arguments)

        return self.create_task(run())

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


def run_in_virtual_time(coroutine):
    """An exception that a task or a callback leaves unhandled fails the run."""
    unhandled = []
    with asyncio.Runner(loop_factory=_VirtualTimeLoop) as runner:
        runner.get_loop().set_exception_handler(lambda loop, context: unhandled.append(context))
        result = runner.run(coroutine)
    assert not unhandled
    return result


def in_virtual_time(test):
    @functools.wraps(test)
    def run(**arguments):
        run_in_virtual_time(test(**arguments))

    return run
