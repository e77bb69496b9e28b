"""Streams about images in a real cluster, whose processes are killed and frozen."""

import itertools
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from bench.harness.checked_streams import await_settled, await_true, ready_workers
from bench.serving import Serving
from moesaic.router.client import Client
from moesaic.router.messages.join_replies import join_replies
from tests.support.clusters import bits, http_get
from tests.support.images import OPTIONS, chats, vision_model

pytestmark = pytest.mark.slow


def test_no_stream_is_lost_or_changed():
    settings = {"experts.workers": 0, "attention.workers": 2, "encoder.workers": 2, "replace_after_s": 5}
    with (
        Serving(str(vision_model()), settings=settings) as serving,
        Client(serving.wait_until_ready().address) as client,
    ):
        salts = map(str, itertools.count())  # so that every request needs an encoder

        def ask(chat):
            return bits(client.generate(chat, **OPTIONS | {"max_tokens": 60}, cache_salt=next(salts), timeout_s=120))

        def keep_asking(index):
            while not is_over:
                assert ask(chats()[index]) == expected[index]
                answered.append(index)
                time.sleep(0.05)  # which leaves the replacements some processor time to start

        def await_answers():
            answered.clear()
            await_true(lambda: all(answered.count(own) > 1 for own in range(3)) or any(own.done() for own in streams))

        def strike(sign, *pids):
            for pid in pids:
                os.kill(pid, sign)
            await_answers()

        def pids(role):
            return [worker.pid for worker in ready_workers(client, role)]

        expected, answered, is_over = list(map(ask, chats()[:3])), [], False
        with ThreadPoolExecutor() as threads:
            streams = [threads.submit(keep_asking, index) for index in range(3)]
            try:
                await_answers()
                frozen, killed = zip(pids("encoder"), pids("attention"), strict=True)
                strike(signal.SIGSTOP, *frozen)
                strike(signal.SIGKILL, *killed)  # now both pools are empty, until replacements have loaded
                for pid in frozen:
                    await_settled(client, without=pid)
                command = [sys.executable, "-m", "moesaic.cluster", "scale", "--encoder", "1"]
                subprocess.run([*command, "--address", serving.address], check=True, timeout=120)
                await_answers()
            finally:
                is_over = True
        for stream in streams:
            stream.result()
        assert len(pids("encoder")) == 1
        assert 'moesaic_encoder_images_total{worker="encoder-' in http_get(f"{serving.http_url}/metrics")[1]

        long = OPTIONS | {"max_tokens": 400}
        whole = bits(client.generate(chats()[0], **long))
        router = client.status().routers[0].pid
        replies = client.stream(chats()[0], **long, cache_salt=next(salts), timeout_s=120)
        first = next(replies)
        os.kill(router, signal.SIGKILL)
        assert bits(join_replies([first, *replies])) == whole
