"""In a process of its own, since all of a process's event loops share gRPC's polling thread."""

import subprocess
import sys

PROGRAM = """
import asyncio, time, grpc
from moesaic.router.event_loop import RouterLoop

async def main():
    arrived, go = [], asyncio.Event()

    async def echo(request, context):
        arrived.append(request)
        await go.wait()
        return request

    server = grpc.aio.server()
    handlers = {"Echo": grpc.unary_unary_rpc_method_handler(echo)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
        await channel.channel_ready()
        calls = asyncio.gather(*(channel.unary_unary("/test/Echo")(b"") for _ in range(500)))
        while len(arrived) < 500:
            await asyncio.sleep(0.01)
        go.set()
        turns = 0
        while not calls.done():
            time.sleep(0.02)  # other work
            await asyncio.sleep(0)
            turns += 1
    await server.stop(None)
    print(turns)

RouterLoop().run_until_complete(main())
"""


def test_a_busy_loop_handles_many_of_grpcs_events_in_each_turn():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=100, check=True)
    assert int(result.stdout) < 150
