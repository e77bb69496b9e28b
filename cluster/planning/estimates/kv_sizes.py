"""The KV cache that a scenario's workload needs, and the budget that its attention workers get."""

import bisect
import functools
import math
import operator

from moesaic.cluster.config.schema import or_auto
from moesaic.cluster.layout.config_to_settings import max_model_len
from moesaic.cluster.planning.estimates.scenario import Scenario
from moesaic.cluster.user_io.byte_sizes import format_size
from moesaic.protos.contracts.kv_blocks import blocks_for
from moesaic.protos.contracts.settings import ELEMENT_BYTES
from moesaic.protos.errors import ConfigError
from moesaic.workers import footprint
from moesaic.workers.footprint import FootprintSettings
from moesaic.workers.models.layers.cache_spec import CacheLayout, CacheLimits, total_bytes


def table_rows(scenario: Scenario) -> int:
    config = scenario.config
    rows = footprint.table_rows(config.attention.max_running, config.router.max_requests, scenario.batch_tokens)
    return max(rows, scenario.sequences)


def least_kv_budget(scenario: Scenario, dtype: str, sequences: int, tokens: int) -> int:
    """The smallest KV cache in which a worker runs so many sequences of this length at once."""
    layout = scenario.sizes.spec.cache
    context = max_model_len(scenario.config, scenario.sizes.spec)
    limits = CacheLimits(table_rows(scenario), context, scenario.batch_tokens)
    return _budget_for(layout, ELEMENT_BYTES[dtype], tuple(_blocks_needed(layout, sequences, tokens)), limits)


def _blocks_needed(layout: CacheLayout, sequences: int, tokens: int) -> list[int]:
    """The blocks for each pool of the cache. Admission needs a whole free window, which a short sequence won't fill."""
    counts = [sequences * count for count in layout.sequence_blocks(tokens)]
    # Admission also wants a spare block for each running sequence. In a single pool, the answers' blocks serve as that.
    spare = 1 if len(layout.pools) > 1 else 0
    for index, group in enumerate(layout.groups):
        unfilled = max(group.window_blocks - blocks_for(tokens), 0)
        counts[layout.pool_of(index)] += (sequences - 1) * (spare - unfilled)
    return counts


@functools.lru_cache(maxsize=1024)
def _budget_for(layout: CacheLayout, element_bytes: int, needed: tuple[int, ...], limits: CacheLimits) -> int:
    """The smallest KV budget that gives each pool its `needed` blocks.

    A worker divides its budget among the pools without knowing the workload, so one pool may get too much.
    """
    block_bytes = layout.block_bytes(element_bytes)
    if len(needed) == 1:
        return total_bytes(needed, block_bytes)
    # A slightly larger budget can give the first pool less, since the others grow by whole blocks.
    wanted = (needed[0] + math.ceil(sum(block_bytes[1:]) / block_bytes[0]), *needed[1:])

    def is_enough(budget_bytes: int) -> bool:
        blocks = layout.divide(budget_bytes, block_bytes, limits)
        return blocks is not None and all(map(operator.ge, blocks, wanted))

    most_bytes = total_bytes(wanted, block_bytes) + 2 * total_bytes(layout.roomy_blocks(limits), block_bytes)
    return bisect.bisect_left(range(most_bytes), True, key=is_enough)


def used_kv_bytes(scenario: Scenario) -> int:
    """The memory that an attention worker's KV cache takes under the workload."""
    tokens = scenario.workload.prompt_tokens + scenario.workload.output_tokens
    used_bytes = least_kv_budget(scenario, scenario.sizes.weights.dtype, scenario.sequences, tokens)
    budget_bytes = or_auto(scenario.config.attention.kv_cache, used_bytes)
    if used_bytes > budget_bytes:
        raise ConfigError(
            f"{scenario.sequences} requests on one attention worker need {format_size(used_bytes)} of KV cache, and"
            f" attention.kv_cache is {format_size(budget_bytes)}"
        )
    return budget_bytes if scenario.attention.device == "cuda" else used_bytes  # a CPU takes pages as they are used


def kv_budget(scenario: Scenario, attention: FootprintSettings, node_free_bytes: int) -> int | None:
    """Enough for the workload, and if there is memory to spare, for one request that fills the context."""
    if attention.device == "cuda":
        return None
    allowed_bytes = footprint.cpu_kv_budget(node_free_bytes // scenario.workers_per_node(scenario.attention))
    longest_bytes = least_kv_budget(scenario, attention.weights.dtype, 1, attention.max_model_len)
    return max(attention.kv_cache_bytes, min(allowed_bytes, longest_bytes))
