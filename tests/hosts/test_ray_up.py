"""A real `ray up` of the shipped file, over ssh, onto three machines. The tests are the steps of one story."""

import threading
from types import SimpleNamespace

import pytest

from bench.harness.checked_streams import Streams, await_true, ready_workers
from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.router.client import PermissionDeniedError
from tests.hosts.machines import make_machines
from tests.hosts.ray_up import MODEL, ROOT, RayUp
from tests.support.clusters import bits, start_cluster, wait_for
from tests.support.exactness import REQUESTS

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def cluster(tiny, shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("machines")
    config = (ROOT / "deploy" / "configs" / "cluster.yaml").read_text()
    config = config.replace(DEFAULT_MODEL, str(MODEL)).replace("target_qps: auto", "target_qps: 5")
    with make_machines(3, folder, shared) as machines:
        ray = RayUp(folder, machines, tiny, config)
        output = ray("up", "--yes", "--no-config-cache")
        with ray.client(machines[0], "client") as client, ray.client(machines[0], "admin") as admin:
            yield SimpleNamespace(machines=machines, ray=ray, output=output, client=client, admin=admin)


def busy_nodes(cluster):
    return {worker.node for worker in ready_workers(cluster.admin, "attention")}


def test_a_client_outside_gets_the_bits_of_a_single_process(cluster, tiny):
    assert "Ready in" in cluster.output
    assert "Traceback" not in cluster.output
    with start_cluster(tiny) as single:
        for prompt, options in REQUESTS[:4]:
            assert bits(cluster.client.generate(prompt, **options)) == bits(single.client.generate(prompt, **options))
    assert len(cluster.admin.status().nodes) == 2
    with pytest.raises(PermissionDeniedError):
        cluster.client.status()


def test_rising_load_brings_a_node_and_losing_one_loses_no_stream(cluster):
    is_over, faults = threading.Event(), []

    def offer_load():
        while not is_over.wait(0.2):
            try:
                cluster.client.generate("a", max_tokens=1)
            except Exception as error:
                faults.append(error)

    senders = [threading.Thread(target=offer_load) for _ in range(5)]
    for sender in senders:
        sender.start()
    try:
        await_true(lambda: busy_nodes(cluster) == {machine.address for machine in cluster.machines}, 400)
        assert any("QPS are offered" in decision.reason for decision in cluster.admin.status().scaling.decisions)
        holders = {worker.node for worker in ready_workers(cluster.admin, "expert")}
        victim = max(cluster.machines[1:], key=lambda machine: machine.address in holders)
        long = [(prompt, options | {"max_tokens": 200}) for prompt, options in REQUESTS[:6]]
        with Streams(cluster.client, long) as streams:
            await_true(lambda: min(streams.tokens) > 0 and max(streams.tokens) < 150)
            with victim.host.cut_off():  # so that its kernel closes no connection
                victim.power_off()
                await_true(lambda: victim.address not in {worker.node for worker in cluster.admin.status().workers})
            streams.await_turn()
    finally:
        is_over.set()
        for sender in senders:
            sender.join()
    assert not streams.faults + faults
    assert streams.longest_pause_s > 1  # some stream was on that machine


def test_stop_and_ray_down_leave_no_process(cluster):
    assert "Stopped." in cluster.ray("exec", "moesaic stop")
    cluster.ray("down", "--yes")

    def left():
        return [line for machine in cluster.machines for line in machine.processes()]

    try:
        wait_for(lambda: not left(), 90, interval_s=1)
    finally:
        print(*left(), sep="\n")
