"""The set-up and start commands of the files for `ray up`, run in a home folder of their own against stub programs."""

import fcntl
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
import yaml

from moesaic.cluster.cli import app, serving
from moesaic.cluster.config.loader import load_config

ROOT = Path(__file__).parents[2]
CLOUDS = ["aws", "gcp"]
DISK_NAMES = {"aws": "nvme-Amazon_EC2_NVMe_Instance_Storage_AWS{}", "gcp": "google-local-nvme-ssd-{}"}


class Machine:
    """Each stub records its arguments. Every program that would change the real machine is one."""

    def __init__(self, folder):
        self.home, self.state, self.disks = folder / "home", folder / "home" / ".moesaic", folder / "disks"
        self._programs, self._calls = folder / "bin", folder / "calls"
        for own in (self.state / "venv" / "bin", self._programs, self._calls, self.disks / "by-id"):
            own.mkdir(parents=True)
        (self.state / "source").symlink_to(ROOT)
        for name in ("apt-get", "lsblk", "mdadm", "mkfs.ext4", "moesaic", "mount", "sleep", "systemctl", "wipefs"):
            self.stub(name)
        self.stub("sudo", 'exec env "$@"')
        self.stub("python3", f'exec {sys.executable} "$@"')
        self.stub("pip")
        (self.state / "venv" / "bin" / "pip").symlink_to(self._programs / "pip")

    def stub(self, name, body=""):
        record = f'echo "${{@@Q}}" >>{self._calls / name}'
        (self._programs / name).write_text(f"#!/bin/bash\n{record}\n{body}\n")
        (self._programs / name).chmod(0o755)

    def calls(self, name):
        path = self._calls / name
        return list(map(shlex.split, path.read_text().splitlines())) if path.exists() else []

    def start(self, command):
        command = command.replace("/dev/disk/", f"{self.disks}/")
        env = {"HOME": str(self.home), "PATH": f"{self._programs}:/usr/bin:/bin"}
        return subprocess.Popen(
            ["bash", "-c", command], env=env, cwd=self.home, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def run(self, command, status=0):
        output, _ = (process := self.start(command)).communicate(timeout=100)
        assert process.returncode == status, output
        return output

    def add_disks(self, cloud, count):
        """Each has two names, as on AWS."""
        disks = [self.disks / f"nvme{index}n1" for index in range(count)]
        for index, disk in enumerate(disks):
            disk.touch()
            for suffix in ("", "_1"):
                (self.disks / "by-id" / (DISK_NAMES[cloud].format(index) + suffix)).symlink_to(disk)
        return list(map(str, disks))


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def commands(provider, key):
    return yaml.safe_load((ROOT / "deploy" / "ray" / f"{provider}.yaml").read_text())[key]


@pytest.mark.skipif(not shutil.which("apt-get"), reason="it needs apt")
@pytest.mark.parametrize("cloud", CLOUDS)
def test_set_up_waits_for_a_new_machines_own_update_of_the_package_lists(machine, cloud, tmp_path):
    """`update` is the real one, in an empty root of its own with no sources. The first pause frees the lock."""
    for name in ("var/lib/apt/lists/partial", "var/cache/apt/archives/partial", "etc/apt/apt.conf.d"):
        (tmp_path / "apt" / name).mkdir(parents=True)
    (tmp_path / "apt.conf").write_text(f'Dir "{tmp_path}/apt/";\nDir::State::status "/dev/null";\n')
    real = f'APT_CONFIG={tmp_path}/apt.conf exec {shutil.which("apt-get")} "$@"'
    machine.stub("apt-get", f'if [[ " $* " == *" update "* ]]; then {real}; fi')
    os.mkfifo(freed := tmp_path / "freed")
    machine.stub("sleep", f"echo paused; cat {freed}")

    with (tmp_path / "apt/var/lib/apt/lists/lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        process = machine.start(" && ".join(commands(cloud, "setup_commands")))
        lines = []
        while (line := process.stdout.readline()) not in ("", "paused\n"):
            lines.append(line)
    assert "Could not get lock" in "".join(lines)
    assert line == "paused\n", lines
    freed.write_text("")
    assert process.communicate(timeout=60)
    assert process.returncode == 0
    assert {"install", "g++", "python3-venv"} <= set(machine.calls("apt-get")[-1])


def test_set_up_gives_up_on_an_apt_that_keeps_failing(machine):
    machine.stub("apt-get", "exit 100")
    assert "error: apt-get update has failed" in machine.run(commands("aws", "setup_commands")[0], status=1)
    assert all("install" not in call for call in machine.calls("apt-get"))


def install(machine):
    """Returns the constraints that pip was given."""
    machine.stub("pip", 'if [[ $1 == list ]]; then echo ray==2.61.7; else cat "$4" >~/constraints; fi')
    machine.run(commands("local", "setup_commands")[0])
    return re.findall(r"^\w+==\S+", (machine.home / "constraints").read_text(), re.MULTILINE)


def test_a_first_install_takes_the_tested_ray_and_torch_and_a_later_one_the_heads(machine):
    pins = install(machine)
    assert [pin.partition("==")[0] for pin in pins] == ["ray", "torch"]
    dockerfile = (ROOT / "deploy" / "kubernetes" / "Dockerfile").read_text().replace("[default]", "")
    assert all(pin in dockerfile for pin in pins)
    assert pins[1] in (ROOT / "Makefile").read_text()
    assert install(machine) == ["ray==2.61.7"]


def test_an_installed_node_joins_a_head_with_another_patch_release_of_python(machine, monkeypatch):
    from ray._private.utils import check_version_info, compute_version_info

    install(machine)
    for line in machine.run(". ~/.bashrc && env").splitlines():
        if line.startswith("RAY_"):
            monkeypatch.setenv(*line.split("=", 1))
    head = {"ray_version": compute_version_info()[0], "python_version": f"3.{sys.version_info.minor}.99"}
    check_version_info(head, "a worker")
    with pytest.raises(RuntimeError, match="Version mismatch"):
        check_version_info(head | {"python_version": "3.99.0"}, "a worker")


def start_head(machine, provider, status=0):
    """Returns the arguments of `ray start`, and its variables for Ray."""
    machine.stub("ray", "env | grep ^RAY_ || true")
    output = machine.run(f". ~/.bashrc; {commands(provider, 'head_start_ray_commands')[1]}", status)
    return machine.calls("ray"), dict(line.split("=", 1) for line in output.splitlines() if line.startswith("RAY_"))


@pytest.mark.parametrize("provider", ["local", *CLOUDS])
def test_the_head_uses_redis_only_if_it_is_given_one(machine, provider):
    install(machine)
    [arguments], variables = start_head(machine, provider)
    assert not [own for own in (*arguments, *variables) if "redis" in own.lower() or "reconnect" in own]

    (machine.state / "redis.env").write_text("REDIS_ADDRESS=db:6380\nREDIS_PASSWORD='two words'\nHEAD_TIMEOUT_S=900\n")
    [_, arguments], variables = start_head(machine, provider)
    assert "--redis-password=two words" in arguments
    assert (variables["RAY_REDIS_ADDRESS"], variables["RAY_gcs_rpc_server_reconnect_timeout_s"]) == ("db:6380", "900")

    (machine.state / "redis.env").write_text("REDIS_PASSWORD=alone\n")
    assert len(start_head(machine, provider, status=1)[0]) == 2


def served_config(machine, provider, arguments, monkeypatch):
    """The config that the real command line makes of what the file's last start command passes to it."""
    machine.run(f"{commands(provider, 'head_start_ray_commands')[-1]} {arguments}")
    [call], configs = machine.calls("moesaic"), []
    monkeypatch.setattr(serving, "serve", lambda config, *others: configs.append(config))
    call.remove("--detach")
    typer.main.get_command(app).main(call, standalone_mode=False)
    return configs[0]


@pytest.mark.parametrize(
    ("provider", "flag"), [("local", "--config "), ("aws", "--config "), ("gcp", "--config=")], ids=["local", *CLOUDS]
)
def test_a_config_behind_serve_sh_is_served_as_it_is_written(machine, provider, flag, monkeypatch):
    own = {"model": "my/model", "autoscale": {"attention": {"target_qps": 7}}}
    own["router"] = {"host": "127.0.0.2", "keys_file": "/my/keys.yaml"}
    (path := machine.home / "my config.yaml").write_text(json.dumps(own))
    assert served_config(machine, provider, f"{flag}'{path}'", monkeypatch) == load_config(path)


def test_a_config_without_an_address_or_keys_is_served_to_the_network_with_new_keys(machine, monkeypatch):
    config = served_config(machine, "aws", "", monkeypatch)
    assert (config.router.host, config.router.keys_file) == ("0.0.0.0", machine.state / "keys.yaml")
    assert config.autoscale.enabled
    assert (machine.state / "client.key").read_text().strip() in config.router.keys_file.read_text()


def set_up_worker(machine, cloud):
    """Returns the real folder of the hub's cache."""
    machine.run(" && ".join(commands(cloud, "worker_setup_commands")))
    return (machine.home / ".cache" / "huggingface" / "hub").resolve()


@pytest.mark.parametrize("cloud", CLOUDS)
def test_a_worker_keeps_the_checkpoint_on_its_blank_local_disks_and_formats_them_once(machine, cloud):
    disks = machine.add_disks(cloud, 3)
    cache = set_up_worker(machine, cloud)
    assert cache.is_dir()
    assert set_up_worker(machine, cloud) == cache
    [raid], [mkfs], [mount] = map(machine.calls, ("mdadm", "mkfs.ext4", "mount"))
    assert raid[-4:] == ["--raid-devices=3", *disks]
    assert [raid[1], str(cache.parent)] == [mkfs[-1], mount[-1]] == mount[-2:]


def test_local_disks_that_the_image_has_mounted_are_used_as_they_are(machine, tmp_path):
    machine.add_disks("aws", 2)
    machine.stub("lsblk", f"printf '\\n{tmp_path}/scratch\\n\\n{tmp_path}/scratch\\n'")
    assert set_up_worker(machine, "aws") == tmp_path / "scratch" / "hub"
    assert not machine.calls("mdadm") + machine.calls("mkfs.ext4")


@pytest.mark.parametrize("obstacle", ["no disks", "data on a disk", "a checkpoint in the image", "a lost mount"])
def test_otherwise_no_disk_is_touched_and_the_cache_stays_where_it_is(machine, obstacle):
    (cache := machine.home / ".cache" / "huggingface" / "hub").parent.mkdir(parents=True)
    machine.add_disks("gcp", 0 if obstacle == "no disks" else 2)
    if obstacle == "a checkpoint in the image":
        (cache / "models--my--model").mkdir(parents=True)
    elif obstacle != "no disks":
        machine.stub("wipefs", "echo nvme0n1 0x1000 linux_raid_member")
    if obstacle == "a lost mount":
        cache.symlink_to(machine.state / "nvme" / "hub")
    assert set_up_worker(machine, "gcp") == cache
    assert not machine.calls("mdadm") + machine.calls("mkfs.ext4") + machine.calls("mount")
