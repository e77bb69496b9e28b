"""A real router and real workers, on real sockets, in this process and without Ray."""

import contextlib
import os
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from bench.harness.checked_streams import bits as bits
from moesaic.cluster.config.loader import load_config
from moesaic.cluster.layout.config_to_settings import router_settings
from moesaic.cluster.layout.initial import Layout, lay_out
from moesaic.cluster.layout.node_assignment import Node
from moesaic.protos.contracts.settings import RouterSettings
from moesaic.protos.process.network import Address
from moesaic.router.client import Client
from moesaic.router.server import RouterServer
from moesaic.workers.attention.worker import AttentionWorker
from moesaic.workers.encoder.worker import EncoderWorker
from moesaic.workers.experts.worker import ExpertWorker
from moesaic.workers.models.model import open_model

LOOPBACK = "127.0.0.1"


def wait_for(condition, timeout_s=30, interval_s=0.01):
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, "the condition never held"
        time.sleep(interval_s)
    return result


def http_get(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


@dataclass(frozen=True)
class LocalLayout(Layout):
    router: RouterSettings  # with the workers' secret


def local_layout(folder, settings=None):
    settings = {"recovery_timeout_s": 30} | (settings or {})  # so that a broken worker fails a test soon
    config = load_config(None, [f"{key}={value}" for key, value in settings.items()])
    draft = config.speculation.draft_model and open_model(Path(config.speculation.draft_model))
    layout = lay_out(
        config, replace(open_model(folder), draft=draft), [Node("node", LOOPBACK, os.cpu_count(), 1 << 40)]
    )
    router = router_settings(config, layout.deployment, layout.workers[0].settings.secret)
    return LocalLayout(**vars(layout), router=router)


class Cluster(contextlib.ExitStack):
    """A router and a client. Whatever is added is closed on exit."""

    def __init__(self, router_settings):
        super().__init__()
        self.router = RouterServer(router_settings, Address(LOOPBACK, 0), Address(LOOPBACK, 0))
        self.callback(self.router.close)
        self.router.load_tokenizer()
        self.workers, self.addresses, self.groups, self.owners = {}, {}, {}, {}
        self.address = str(self.router.grpc_address)
        self.client = self.enter_context(Client(self.address))
        self.url = f"http://{self.router.http_address}"

    def serve_from(self, name, address):
        self.addresses[name] = address
        self.router.set_workers(dict(self.addresses), list(self.addresses), self.groups, self.owners)
        wait_for(lambda: name in self.router.poll().open_jobs)

    def openai(self, api_key="none", url=None, **transport):
        import openai

        http = openai.DefaultHttpxClient(trust_env=False, **transport)
        return self.enter_context(
            openai.OpenAI(base_url=f"{url or self.url}/v1", api_key=api_key, max_retries=0, http_client=http)
        )

    def get(self, path):
        return http_get(self.url + path)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        samples = [sample for family in families for sample in family.samples]
        [value] = [s.value for s in samples if s.name == f"moesaic_{name}" and s.labels == labels]
        return value

    def generate_all(self, requests):
        """Send (prompt, options) pairs at once."""
        with ThreadPoolExecutor(len(requests)) as threads:
            return list(threads.map(lambda request: self.client.generate(request[0], **request[1]), requests))

    def wait_until_idle(self):
        def idle():
            status = self.client.status()
            return not (status.requests_running or status.requests_waiting or status.kv_cache_usage)

        wait_for(idle)


def start_cluster(folder, settings=None):
    """Colocated, unless `settings` (dotted config keys) say otherwise."""
    # All share one interpreter lock here, so heartbeats can be late.
    usual = {"experts.workers": 0, "attention.kv_cache": "256MiB", "peer_timeout_s": 10}
    layout = local_layout(folder, usual | (settings or {}))
    cluster, experts, encoders = Cluster(layout.router), {}, {}
    cluster.layout, cluster.expert_addresses = layout, experts
    for worker in sorted(layout.workers, key=lambda worker: worker.need.role.attends):
        name = worker.settings.id
        if worker.need.role == "expert":
            started = ExpertWorker(worker.settings, layout.placement.held_by(name))
            experts[name] = started.info.address
        elif worker.need.role == "encoder":
            started = EncoderWorker(worker.settings, layout.deployment.images)
            encoders[name] = started.info.address
        else:
            started = AttentionWorker(worker.settings, layout.attention, experts, layout.placement)
            if encoders:
                started.use_encoders(encoders)
            cluster.serve_from(name, started.info.address)
        cluster.callback(started.close)
        cluster.workers[name] = started
    return cluster


def place(cluster, peers, placement):
    """Give the first attention worker these expert workers, and wait until it uses them."""
    worker = cluster.workers["attention-0"]
    worker.place(peers, placement)
    wait_for(
        lambda: set(worker.measure().links) == set(peers) and worker.measure().placement_version == placement.version
    )
