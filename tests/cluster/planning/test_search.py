"""Properties of the search, over seeded models, hardware and workloads."""

import contextlib
import json
import math
import random

import pytest

from moesaic.cluster.config.loader import load_config
from moesaic.cluster.planning.estimates.model_sizes import ModelSizes
from moesaic.cluster.planning.estimates.queueing import LatencyTarget
from moesaic.cluster.planning.estimates.scenario import Scenario, Workload
from moesaic.cluster.planning.goals import BurstGoal, Traffic, TrafficGoal
from moesaic.cluster.planning.hardware.hardware_file import GPUS, load_hardware
from moesaic.cluster.planning.search import Search
from moesaic.cluster.planning.shapes import list_shapes
from moesaic.protos.errors import ConfigError
from tests.support.checkpoints import TINY

SETTINGS = [
    [],
    [],
    ["experts.workers=2"],
    ["attention.workers=2"],
    ["experts.copies=2"],
    ["experts.device=cpu"],
    ["groups=2"],
    ["attention.max_running=16"],
    ["autoscale.enabled=true"],
]


class Case:
    """A random model, kind of node, config and workload. An odd seed has a latency target."""

    def __init__(self, seed, folder):
        draw = random.Random(seed)
        experts = draw.choice([8, 32, 128])
        model = {"hidden_size": draw.choice([1024, 4096]), "intermediate_size": draw.choice([512, 2048])}
        model |= {"num_hidden_layers": draw.choice([12, 48]), "num_attention_heads": 16, "num_key_value_heads": 4}
        model |= {"num_local_experts": experts, "num_experts_per_tok": draw.choice([2, 8]), "vocab_size": 50_000}
        (folder / "config.json").write_text(json.dumps(TINY | model | {"model_type": "granitemoe"}))
        self.has_gpus = draw.random() < 0.75
        node = {"gpu": draw.choice(list(GPUS))} if self.has_gpus else {"cores": 32}
        if not self.has_gpus or draw.random() < 0.4:  # these do not grow with the number of GPUs
            node |= {"memory": draw.choice(["48GiB", "512GiB"]), "network_rate": draw.choice(["10Gbps", "400Gbps"])}
        self.file = folder / "hardware.yaml"
        self.file.write_text(json.dumps(node))
        self.config = load_config(None, draw.choice(SETTINGS))
        self.sizes = ModelSizes.of(folder, self.config)
        self.workload = Workload(draw.choice([1, 32, 700, 20_000]), draw.choice([16, 2000]), draw.choice([1, 300]))
        target = LatencyTarget(draw.choice([0.3, 5, math.inf]), draw.choice([0.02, 0.2, math.inf]))
        self.traffic = Traffic(draw.choice([0.5, 30]), target) if seed % 2 else None
        self.node_counts = sorted(draw.sample(range(1, 7), 3))
        self.gpu_counts = sorted(draw.sample(range(1, 9), 2)) if self.has_gpus else [None]

    def hardware(self, gpus):
        return load_hardware(str(self.file), self.sizes.weights.dtype, "auto", None, gpus, None)

    def goal(self):
        return TrafficGoal(self.traffic) if self.traffic else BurstGoal()

    def search(self, gpus):
        return Search(self.config, self.sizes, self.hardware(gpus), self.workload, self.goal())


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, quick + slow))]


def figures(search, nodes):
    with contextlib.suppress(ConfigError):
        plan = search.choose(nodes)
        assert plan.scenario.nodes <= nodes
        assert plan.scenario.gpus <= plan.scenario.nodes * plan.scenario.hardware.gpus
        return plan.max_qps, plan.speed.tokens_per_s
    return -1, -1


@pytest.mark.parametrize("seed", seeds(6, 40))
def test_more_nodes_or_gpus_never_give_less(seed, tmp_path):
    case = Case(seed, tmp_path)
    node_counts = case.node_counts + [125] * (seed >= 30)
    table = [[figures(search, nodes) for nodes in node_counts] for search in map(case.search, case.gpu_counts)]
    for line in [*table, *zip(*table, strict=True)]:
        for figure in zip(*line, strict=True):
            assert list(figure) == sorted(figure)


@pytest.mark.parametrize("seed", seeds(2, 20))
def test_the_bounds_pass_over_nothing_better(seed, tmp_path):
    case = Case(seed, tmp_path)
    nodes = case.node_counts[0]
    hardware = case.hardware(case.gpu_counts[0])
    goal = case.goal()
    rates = [-1]
    for shape in list_shapes(case.config, case.sizes, case.has_gpus):
        for density, most in shape.placements(nodes, hardware.gpus).items():
            for groups in range(shape.groups.start, most + 1):
                scenario = Scenario(shape.config, case.sizes, hardware, case.workload, shape.pools, groups, density)
                with contextlib.suppress(ConfigError):
                    score = goal.score(scenario)
                    rates.append(max(score, 0) if case.traffic else score / case.workload.output_tokens)
    assert figures(case.search(case.gpu_counts[0]), nodes)[0] == max(rates)


@pytest.mark.parametrize("seed", seeds(1, 10))
def test_the_fewest_nodes_serve_the_traffic_and_one_less_does_not(seed, tmp_path):
    case = Case(2 * seed + 1, tmp_path)
    search = case.search(case.gpu_counts[0])
    smallest = search.smallest(case.traffic)
    too_few = smallest.scenario.nodes - 1 if smallest else 1024
    assert figures(search, too_few)[0] < case.traffic.qps
    if smallest:
        assert smallest.max_qps >= case.traffic.qps
        assert smallest.speed.first_token_p95_s <= case.traffic.target.first_token_s
        assert smallest.speed.between_tokens_s <= case.traffic.target.between_tokens_s
