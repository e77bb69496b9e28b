"""Streams on a scripted engine that have begun, and then stand still until the script is released."""

from concurrent.futures import ThreadPoolExecutor, wait

TOKENS = 1000  # which is more than the steps that the start of a few other streams takes


def begun_stream(client, script):
    """The script must be held. The stream's first reply has been read."""
    stream = client.stream("a", max_tokens=TOKENS)
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(next, stream)
        while not wait([first], timeout=0.05).done:
            script.allow(1)
    first.result()
    return stream


def ends_whole(stream):
    return list(stream)[-1].usage.completion_tokens == TOKENS
