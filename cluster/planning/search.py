"""Finding the best groups for some hardware, and the fewest nodes that serve some traffic."""

import bisect
import contextlib
import math
from dataclasses import replace
from fractions import Fraction

from moesaic.cluster.config.schema import Config
from moesaic.cluster.layout.config_to_settings import max_model_len
from moesaic.cluster.layout.pool_sizes import size_pools
from moesaic.cluster.planning.estimates.model_sizes import ModelSizes
from moesaic.cluster.planning.estimates.scenario import Scenario, Workload
from moesaic.cluster.planning.goals import Goal, Plan, Traffic
from moesaic.cluster.planning.hardware.devices import FP8_CAPABILITY, MAX_NODES, Hardware
from moesaic.cluster.planning.shapes import Shape, list_shapes
from moesaic.protos.errors import ConfigError

_NO_FIT = -math.inf


def check_workload(config: Config, sizes: ModelSizes, workload: Workload) -> None:
    context = max_model_len(config, sizes.spec)
    tokens = workload.prompt_tokens + workload.output_tokens
    if tokens > context:
        raise ConfigError(f"a request of {tokens} tokens does not fit the context of {context}")


class Search:
    """Plans for any number of nodes of one kind."""

    def __init__(self, config: Config, sizes: ModelSizes, hardware: Hardware, workload: Workload, goal: Goal) -> None:
        _check_activations(config, sizes, hardware)
        self._sizes = sizes
        self._sizes_on_gpus = sizes.on_gpus(config)
        self._hardware = hardware
        self._workload = workload
        self._goal = goal
        self._shapes = list_shapes(config, sizes, hardware.gpus > 0, hardware.numa_nodes)

    def choose(self, nodes: int) -> Plan:
        """The plan with the best score, and among equals the smallest. Raises `ConfigError` if none fits."""
        score, winners = self._best(nodes)
        if not winners:
            raise ConfigError(f"nothing fits {nodes} x ({self._hardware.name}). {self._refusal(nodes)}")
        shape, scenario = min(
            ((shape, self._fewest_groups(shape, scenario, score)) for shape, scenario in winners),
            key=lambda own: _size(own[1]),
        )
        scenario = replace(scenario, hardware=replace(self._hardware, nodes=nodes))
        return self._goal.plan(_as_one_pool(scenario) if shape.is_one_pool else scenario)

    def smallest(self, traffic: Traffic) -> Plan | None:
        """The plan for the fewest nodes that serve the traffic, or None if `MAX_NODES` do not."""

        def is_enough(nodes: int) -> bool:
            return traffic.is_met_by(self._best(nodes)[0])

        enough = 1
        while not is_enough(enough):
            if enough == MAX_NODES:
                return None
            enough = min(2 * enough, MAX_NODES)
        return self.choose(bisect.bisect_left(range(enough), True, lo=enough // 2 + 1, key=is_enough))

    def _best(self, nodes: int) -> tuple[float, list[tuple[Shape, Scenario]]]:
        """The best score, and all that have it. Dense layers stream only if nothing fits otherwise."""
        best, winners = self._best_that_may(nodes, may_stream=False)
        return (best, winners) if winners else self._best_that_may(nodes, may_stream=True)

    def _best_that_may(self, nodes: int, may_stream: bool) -> tuple[float, list[tuple[Shape, Scenario]]]:
        """Score the shapes in the order of their upper bounds, until no other can beat the best."""
        placed = [(shape, shape.placements(nodes, self._hardware.gpus)) for shape in self._shapes]
        bounded = [(self._bound(shape, own, may_stream), shape, own) for shape, own in placed if own]
        best = _NO_FIT
        winners: list[tuple[Shape, Scenario]] = []
        for bound, shape, placements in sorted(bounded, key=lambda own: -own[0]):
            if bound < best or bound == _NO_FIT:
                break
            for groups_per_node, groups in placements.items():
                scenario = self._scenario(shape, groups_per_node, groups, may_stream)
                score = self._score(scenario)
                if score > best:
                    best = score
                    winners = []
                if score == best != _NO_FIT:
                    winners.append((shape, scenario))
        return best, winners

    def _bound(self, shape: Shape, placements: dict[Fraction, int], may_stream: bool) -> float:
        """No placement beats the most groups with a node for each worker, or with a node for each group."""
        densities = {Fraction(1, sum(pool.workers for pool in shape.pools))}
        if any(density.denominator == 1 for density in placements):
            densities.add(Fraction(1))
        groups = max(placements.values())
        return max(self._score(self._scenario(shape, density, groups, may_stream)) for density in densities)

    def _scenario(self, shape: Shape, groups_per_node: Fraction, groups: int, may_stream: bool) -> Scenario:
        sizes = self._sizes_on_gpus if shape.pools.are_on_gpus else self._sizes
        return Scenario(
            shape.config, sizes, self._hardware, self._workload, shape.pools, groups, groups_per_node, may_stream
        )

    def _score(self, scenario: Scenario) -> float:
        with contextlib.suppress(ConfigError):
            return self._goal.score(scenario)
        return _NO_FIT

    def _fewest_groups(self, shape: Shape, scenario: Scenario, score: float) -> Scenario:
        def is_enough(groups: int) -> bool:
            return self._score(replace(scenario, groups=groups)) >= score

        groups = bisect.bisect_left(range(scenario.groups), True, lo=shape.groups.start, key=is_enough)
        if shape.numa_nodes > 1 and not scenario.gpus:  # on a node with fewer groups, `serve` would bind them otherwise
            on_node = math.ceil(scenario.groups_per_node)
            groups = min(math.ceil(groups / on_node) * on_node, scenario.groups)
        return replace(scenario, groups=groups)

    def _refusal(self, nodes: int) -> str:
        """Why the scenario with the most attention workers does not fit, since it has the best chance."""
        scenarios = [
            self._scenario(shape, *placement, may_stream=True)
            for shape in self._shapes
            for placement in shape.placements(nodes, self._hardware.gpus).items()
        ]
        first = self._shapes[0]
        unplaced = self._scenario(first, Fraction(1), first.groups.start, may_stream=True)
        scenario = max(scenarios, key=lambda own: (own.attention_workers, own.nodes), default=unplaced)
        reason = "they cannot be spread evenly over the nodes"
        try:
            if scenarios:
                self._goal.score(scenario)
            else:
                size_pools(first.config, nodes * self._hardware.gpus)
        except ConfigError as error:
            reason = str(error)
        attention, experts = (scenario.groups * pool.workers for pool in scenario.pools)
        return f"With {attention} attention and {experts} expert workers, {reason}"


def _check_activations(config: Config, sizes: ModelSizes, hardware: Hardware) -> None:
    """Refuse what `serve` would."""
    uses_gpus = bool(hardware.gpus) and (config.attention.device != "cpu" or config.experts.device == "cuda")
    sizes.foretold.activations.check(config.activations, uses_gpus)
    is_old_gpu = uses_gpus and hardware.gpu_capability and hardware.gpu_capability < FP8_CAPABILITY
    if config.activations == "fp8" and is_old_gpu:
        raise ConfigError(f"activations is fp8, which needs compute capability 8.9, and {hardware.name} has less")


def _size(scenario: Scenario) -> tuple[int, ...]:
    workers = scenario.groups * (scenario.attention.workers + scenario.experts.workers)
    return scenario.nodes, scenario.gpus, workers, -scenario.batch_tokens


def _as_one_pool(scenario: Scenario) -> Scenario:
    """Colocated workers have no links, so one group can hold them all."""
    pools = scenario.pools._replace(attention=scenario.attention._replace(workers=scenario.groups))
    return replace(scenario, pools=pools, groups=1, groups_per_node=scenario.groups_per_node / scenario.groups)
