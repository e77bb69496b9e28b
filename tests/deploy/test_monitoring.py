"""One cluster on a real Ray, under load, as Prometheus, a browser and `status --watch` see it."""

import contextlib
import functools
import json
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from bench.harness.checked_streams import Streams
from bench.serving import Serving
from moesaic.protos.errors import InvalidRequestError
from moesaic.router.client import Client
from tests.support.browser import needs_chromium, open_page
from tests.support.clusters import LOOPBACK, http_get, wait_for
from tests.support.exactness import REQUESTS

pytestmark = pytest.mark.slow
MONITORING = Path(__file__).parents[2] / "deploy" / "monitoring"
KEY = "ann-key-123"
SETTINGS = {
    "experts": "{workers: 1, threads: 1, dram: 400KiB}",
    "attention": "{kv_cache: 64MiB, threads: 1}",
    "autoscale": "{enabled: true, attention: {max: 1}, experts: {max: 1}}",
    "log.level": "warning",
}


@pytest.fixture(scope="module")
def serving(tiny, tmp_path_factory):
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache"))}
    keys = tmp_path_factory.mktemp("keys") / "keys.yaml"
    keys.write_text(f"version: 1\ntenants: {{ann: {{key: {KEY}}}}}")
    with Serving(str(tiny), settings=SETTINGS | {"router.keys_file": keys}, env=env) as serving:
        yield serving.wait_until_ready()


@pytest.fixture
def load(serving):
    with Client(serving.address, api_key=KEY) as client, Streams(client, REQUESTS[:1]):
        yield client


@pytest.fixture
def query(serving, tmp_path):
    """Of a Prometheus with the shipped files, changed only in the target's port and the intervals."""
    text = (MONITORING / "prometheus.yaml").read_text().replace("15s", "1s")
    (tmp_path / "prometheus.yaml").write_text(text.replace("127.0.0.1:8000", serving.http_url.removeprefix("http://")))
    shutil.copy(MONITORING / "rules.yaml", tmp_path)
    with socket.create_server((LOOPBACK, 0)) as free:
        address = f"{LOOPBACK}:{free.getsockname()[1]}"

    def values(expression):
        with contextlib.suppress(OSError):
            status, body = http_get(f"http://{address}/api/v1/query?{urlencode({'query': expression})}")
            assert status in (200, 503), body
            results = json.loads(body)["data"]["result"] if status == 200 else []
            return [value for result in results if not math.isnan(value := float(result["value"][1]))]
        return []

    options = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with subprocess.Popen(["prometheus", *options], cwd=tmp_path, stderr=subprocess.DEVNULL) as prometheus:
        yield values
        prometheus.kill()


@pytest.mark.skipif(not shutil.which("prometheus"), reason="it needs Prometheus")
def test_every_query_of_the_dashboard_and_the_alerts_has_a_series(load, query):
    panels = [own for own in json.loads((MONITORING / "dashboard.json").read_text())["panels"] if own["type"] != "row"]
    shown = [target["expr"] for panel in panels for target in panel["targets"]]
    groups = yaml.safe_load((MONITORING / "rules.yaml").read_text())["groups"]
    alerts = [rule["expr"] for group in groups for rule in group["rules"] if "alert" in rule]
    assert len(shown) >= len(panels) > 10
    assert len(alerts) == 11
    # With `bool`, a comparison gives its series whether or not it holds.
    left = [
        text.replace(" >", " >\0").replace(" <", " <\0").replace("\0=", "=\0").replace("\0", " bool") for text in alerts
    ]
    left += [
        text.replace("$job", "moesaic").replace("$model", ".*").replace("$__rate_interval", "1m") for text in shown
    ]

    def are_all_answered():
        with pytest.raises(InvalidRequestError):  # for the panels about refusals
            load.generate("a", temperature=-1)
        left[:] = [expression for expression in left if not query(expression)]
        return not left

    try:
        wait_for(are_all_answered, 90, interval_s=0.5)
    finally:
        print(*left, sep="\n")


@needs_chromium
def test_the_page_shows_the_cluster(serving, load):
    with open_page(serving.http_url) as page:
        page.wait_for_selector("#heat")
        assert page.eval_on_selector("#heat", "canvas => [canvas.height, canvas.width]") == [3, 8]
        assert page.inner_text("#state") == "ready"
        for part, text in [("#workers", "expert-0"), ("#nodes", LOOPBACK), ("#tiers", "%"), ("#pools", "1 to 1")]:
            assert text in page.inner_text(part)
        page.wait_for_selector("#tenants >> text=ann")
        assert float(page.inner_text("dd")) > 0


def test_watch_follows_an_expert_that_loses_its_holder_and_outlasts_the_cluster(serving):
    command = [sys.executable, "-m", "moesaic.cluster", "status", "--watch", "--json", "--address", serving.address]
    heed_ctrl_c = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=heed_ctrl_c) as watch:
        try:
            statuses = map(json.loads, watch.stdout)
            os.kill(pid := next(statuses)["workers"][1]["pid"], signal.SIGSTOP)
            assert next(filter(None, (status["experts_without_holder"] for status in statuses))) == 24
            os.kill(pid, signal.SIGCONT)
            serving.process.terminate()
            assert not next(status for status in statuses if "error" in status)["ready"]
        finally:
            watch.send_signal(signal.SIGINT)
            watch.communicate(timeout=30)
    assert watch.returncode == 0
