"""An ESTIMATE of DeepSeek-V3's decode speed on H800s, from the planner's model. Nothing is run or timed."""

import argparse
import bisect
import contextlib
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

from bench.harness.misses import exit_if_missed
from moesaic.cluster.config.schema import Config
from moesaic.cluster.planning.estimates.memory import plan_memory
from moesaic.cluster.planning.estimates.model_sizes import ModelSizes
from moesaic.cluster.planning.estimates.scenario import Scenario, Workload
from moesaic.cluster.planning.goals import BurstGoal, Plan
from moesaic.cluster.planning.hardware.devices import Hardware
from moesaic.cluster.planning.hardware.hardware_file import load_hardware
from moesaic.cluster.planning.output.report import constants_of, describe_constants
from moesaic.cluster.planning.search import Search
from moesaic.cluster.planning.shapes import list_shapes
from moesaic.protos.errors import ConfigError
from moesaic.workers.models.kv_dtype import with_kv_dtype

GOAL, PUBLISHED = 9_000, 14_800  # output tokens/s for a node, in decode alone
MODEL = Path(__file__).parent / "harness" / "deepseek_v3"
NODES, GPUS = 3, 8
WORKLOAD = Workload(512 * NODES, 4489, 1000)  # its mean context is the 4,989 tokens that DeepSeek published
MOST_NODES = 18  # in DeepSeek's own unit for decode
_MOST_SEQUENCES = 1024  # on an attention worker, which is more than its KV cache holds

# None of these exists. The ceilings are those of `python -m bench.ceilings`.
WHAT_IF = {
    "a link between nodes that the GPU drives: 2 us a call": {"nccl_call_s": 2e-6},
    "running ahead on that link: no host time for a sequence": {"python_sequence_s": 0.0},
    "latent attention at its ceiling, 64% of the peak": {"latent_attention": 0.64},
    "FP8 multiplication at its ceiling, 104% of the peak": {"fp8_weights": 1.04},
}
SLOW_CALLS = {"nccl_call_s": 300e-6}  # what the planner assumes of gloo, which has the same protocol


def node_rate(plan: Plan) -> float:
    return plan.speed.decode_tokens_per_s / plan.scenario.nodes


def changed(hardware: Hardware, values: dict[str, float]) -> Hardware:
    return replace(hardware, constants=hardware.constants.changed(values, "assumed"))


def with_full_cache(scenario: Scenario) -> Scenario | None:
    """With the most sequences that leave all experts in HBM, if any do."""

    def running(sequences: int) -> Scenario:
        return replace(scenario, workload=WORKLOAD._replace(concurrency=sequences * scenario.attention_workers))

    def is_too_many(sequences: int) -> bool:
        with contextlib.suppress(ConfigError):
            return list(plan_memory(running(sequences)).tiers) != ["hbm"]
        return True

    most = bisect.bisect_left(range(1, _MOST_SEQUENCES + 1), True, key=is_too_many)
    return running(most) if most else None


def best_for_decode(sizes: ModelSizes, hardware: Hardware) -> Plan:
    """Of all groups that fill whole nodes, the one with the highest rate for a node."""
    plans = []
    for shape in list_shapes(Config(), sizes, has_gpus=True):
        nodes = Fraction(sum(pool.gpus for pool in shape.pools), GPUS)
        if nodes.denominator == 1 and nodes <= MOST_NODES:
            scenario = with_full_cache(Scenario(shape.config, sizes, hardware, WORKLOAD, shape.pools, 1, 1 / nodes))
            if scenario:
                plans.append(BurstGoal().plan(scenario))
    return max(plans, key=node_rate)


def show(title: str, plan: Plan) -> None:
    scenario = plan.scenario
    pools = f"{scenario.attention.workers} + {scenario.experts.workers}"
    print(
        f"{title:<60}{node_rate(plan):9,.0f}{scenario.nodes:7}{pools:>10}{scenario.sequences:11}"
        f"{plan.speed.between_tokens_s * 1e3:9.0f}"
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    sizes = ModelSizes.of(MODEL, Config())
    hardware = load_hardware("H800", sizes.weights.dtype, "auto", NODES, GPUS, None)
    planned = Search(Config(), sizes, hardware, WORKLOAD, BurstGoal()).choose(NODES)
    today = best_for_decode(sizes, hardware)

    print(f"ESTIMATED, not measured: DeepSeek-V3's output tokens/s for a node of {GPUS} H800s, in decode alone.")
    print(f"Requests have {WORKLOAD.prompt_tokens:,} tokens in and {WORKLOAD.output_tokens:,} out.", end=" ")
    print(f"The goal is {GOAL:,}, and DeepSeek published {PUBLISHED:,}.")
    print("Pools are attention + expert workers, and sequences are those of one attention worker.")
    print(f"\n{'Today, on nccl, since the links cross nodes':<60} tokens/s  nodes     pools  sequences  ms/step")
    show(f"`moesaic plan` for {WORKLOAD.concurrency:,} requests on {NODES} nodes", planned)
    show("the best group for decode, with a full KV cache", today)
    show("the same search, if a call takes 300 us", best_for_decode(sizes, changed(hardware, SLOW_CALLS)))

    print("\nWhat is missing. Each row adds one change to those above it, and searches again.")
    for title, values in WHAT_IF.items():
        hardware = changed(hardware, values)
        show(title, best_for_decode(sizes, hardware))
    show("an int8 KV cache", best_for_decode(replace(sizes, spec=with_kv_dtype(sizes.spec, "int8")), hardware))

    print(f"\nToday's estimates rest on these constants:\n{describe_constants(constants_of(today.scenario))}\n")
    exit_if_missed([f"the estimate is {node_rate(today):,.0f}, not {GOAL:,}"] if node_rate(today) < GOAL else [])


if __name__ == "__main__":
    main()
