import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

from moesaic.cluster.config.loader import load_config
from moesaic.cluster.config.schema import Config
from moesaic.cluster.layout.initial import lay_out
from moesaic.cluster.layout.node_assignment import Node
from moesaic.workers.models.model import open_model
from tests.support.plans import plan

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


@pytest.mark.parametrize("provider", ["local", "aws", "gcp"])
def test_ray_accepts_the_file_and_it_installs_this_project_and_ends_serving(provider, monkeypatch):
    from ray.autoscaler._private.util import prepare_config, validate_config

    monkeypatch.chdir(ROOT)
    validate_config(config := prepare_config(yaml.safe_load((DEPLOY / "ray" / f"{provider}.yaml").read_text())))
    for kind in ("head", "worker"):
        assert "install.sh" in config[f"{kind}_setup_commands"][-1]
        assert "ray-wheels" not in str(config[f"{kind}_setup_commands"])
    assert "serve.sh" in config["head_start_ray_commands"][-1]
    assert all((ROOT / source).exists() for source in config["file_mounts"].values())


@pytest.mark.parametrize("path", sorted((DEPLOY / "configs").iterdir()), ids=lambda path: path.stem)
def test_an_example_config_can_be_laid_out(path, tiny):
    config = load_config(path, ["router.keys_file=", "max_model_len=auto"])
    nodes = [Node(name, name, 8, 64 << 30, gpus=8 * (config.attention.device == "cuda")) for name in "abc"]
    assert lay_out(config, open_model(tiny), nodes).workers
    assert (load_config(path) == Config()) == (path.stem == "default")


def test_deepseeks_experts_fit_the_gpus_of_its_config():
    options = ["--hardware", "H800", "--gpus", 8, "--nodes", 3, "--concurrency", 1536, "--prompt-tokens", 4489]
    figures = plan(
        ROOT / "bench" / "harness" / "deepseek_v3", "--config", DEPLOY / "configs" / "deepseek-v3.yaml", *options
    )
    assert list(figures["tiers"]) == ["hbm"]


def test_the_manifest_agrees_with_its_config_and_the_image(tmp_path):
    settings, cluster, service = yaml.safe_load_all((DEPLOY / "kubernetes" / "kuberay.yaml").read_text())
    (tmp_path / "config.yaml").write_text(settings["data"]["config.yaml"])
    router, head = load_config(tmp_path / "config.yaml").router, cluster["spec"]["headGroupSpec"]["template"]
    controller = head["spec"]["containers"][1]
    ports = {port["name"]: port["containerPort"] for port in controller["ports"]}
    assert ports == {"grpc": router.grpc_port, "http": router.http_port}
    assert ports == {port["name"]: port["port"] for port in service["spec"]["ports"]}
    assert service["spec"]["selector"] == head["metadata"]["labels"]
    dockerfile = (DEPLOY / "kubernetes" / "Dockerfile").read_text()
    assert f"=={cluster['spec']['rayVersion']}'" in dockerfile
    assert all((ROOT / name).exists() for line in re.findall(r"COPY (.*) \S+", dockerfile) for name in line.split())


@pytest.fixture
def ray_cluster():
    _, cluster, _ = yaml.safe_load_all((DEPLOY / "kubernetes" / "kuberay.yaml").read_text())
    return cluster["spec"]


def test_the_image_looks_for_the_driver_where_gke_mounts_it():
    dockerfile = (DEPLOY / "kubernetes" / "Dockerfile").read_text()
    assert re.search(r"^ENV .*LD_LIBRARY_PATH=/usr/local/nvidia/lib64\b", dockerfile, re.MULTILINE)


def test_a_worker_pod_is_never_restarted_and_the_controller_is(ray_cluster):
    assert {group["template"]["spec"].get("restartPolicy") for group in ray_cluster["workerGroupSpecs"]} == {"Never"}
    assert ray_cluster["headGroupSpec"]["template"]["spec"].get("restartPolicy", "Always") == "Always"
    assert "version" not in ray_cluster["autoscalerOptions"]  # KubeRay would give the head Never too


def test_workers_find_a_head_that_is_not_ready_until_they_serve(ray_cluster):
    service = ray_cluster["headGroupSpec"].get("headService", {})
    assert service.get("spec") == {"clusterIP": "None", "publishNotReadyAddresses": True}


def test_rays_state_is_in_the_shipped_redis_and_a_worker_pods_router_serves_without_the_head(ray_cluster):
    redis, redis_service = yaml.safe_load_all((DEPLOY / "kubernetes" / "redis.yaml").read_text())
    options = ray_cluster["gcsFaultToleranceOptions"]
    [container] = redis["spec"]["template"]["spec"]["containers"]
    assert options["redisAddress"] == f"{redis_service['metadata']['name']}:{redis_service['spec']['ports'][0]['port']}"
    assert options["redisPassword"]["valueFrom"] == container["env"][0]["valueFrom"]
    assert redis_service["spec"]["selector"] == redis["spec"]["template"]["metadata"]["labels"]

    settings, _, service = yaml.safe_load_all((DEPLOY / "kubernetes" / "kuberay.yaml").read_text())
    [worker] = [group["template"] for group in ray_cluster["workerGroupSpecs"]]
    assert yaml.safe_load(settings["data"]["config.yaml"])["router"]["replicas"] == 2
    assert worker["metadata"]["labels"] == service["spec"]["selector"]
    assert worker["spec"]["containers"][0]["readinessProbe"]["tcpSocket"] == {"port": 8000}
    assert not service["spec"].get("publishNotReadyAddresses")
    assert "serve --detach" in ray_cluster["headGroupSpec"]["template"]["spec"]["containers"][1]["command"][-1]


def test_every_container_that_downloads_takes_a_hub_token_if_there_is_one(ray_cluster):
    groups = [ray_cluster["headGroupSpec"], *ray_cluster["workerGroupSpecs"]]
    for container in (own for group in groups for own in group["template"]["spec"]["containers"]):
        variables = {own["name"]: own for own in container["env"]}
        assert variables.keys() >= {"HF_TOKEN", "RAY_AUTH_MODE", "RAY_AUTH_TOKEN"}
        assert variables["HF_TOKEN"]["valueFrom"]["secretKeyRef"]["optional"]


def test_no_machine_on_gcp_gets_the_default_hard_disk():
    types = yaml.safe_load((DEPLOY / "ray" / "gcp.yaml").read_text())["available_node_types"]
    for disk in (own for node in types.values() for own in node["node_config"]["disks"]):
        assert disk["initializeParams"].get("diskType", "pd-standard").endswith("/pd-balanced")


@pytest.mark.parametrize(
    ("name", "tested", "untested"), [("ray", ["2.61.0"], "2.62.0"), ("torch", ["2.11.0", "2.13.0+cpu"], "2.14.0")]
)
def test_the_package_takes_only_tested_releases_of_libraries_whose_private_parts_it_uses(name, tested, untested):
    requirements = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    [allowed] = [own.specifier for own in requirements if own.name == name]
    assert list(allowed.filter([*tested, untested])) == tested


@pytest.mark.skipif(not shutil.which("promtool"), reason="it needs promtool")
@pytest.mark.parametrize("command", ["check config prometheus.yaml", "test rules rules_test.yaml"])
def test_promtool_accepts(command):
    result = subprocess.run(["promtool", *command.split()], cwd=DEPLOY / "monitoring", capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
