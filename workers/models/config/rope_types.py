"""The types of RoPE that a config.json may name."""

import math
from collections.abc import Callable
from dataclasses import replace

from moesaic.workers.models.config.values import Values
from moesaic.workers.models.layers.rope import FrequencyScaling, Rope, Yarn


def read_rope(own: Values, kind: object, head_dim: int, theta: float, share: float | None) -> Rope:
    """`own` has RoPE's settings over the model's. `theta` and `share` are the family's defaults."""
    if not isinstance(kind, str) or kind not in _TYPES:
        raise own.wrong("the RoPE type", kind, f"one of {', '.join(_TYPES)}")
    if share is None and kind != "proportional":
        own.require("partial_rotary_factor", 1)
    dim = head_dim if kind == "proportional" else int(head_dim * own.number("partial_rotary_factor", share or 1))
    return _TYPES[kind](own, Rope(dim, own.number("rope_theta", theta)))


def _yarn(own: Values) -> Yarn:
    positions = own.count("max_position_embeddings")
    original = own.count("original_max_position_embeddings", positions)
    factor = own.number("factor", positions / original if positions > original else 0)

    def growth(key: str) -> float:
        return 1 + 0.1 * math.log(max(factor, 1)) * (own.number(key, 0) if own.values.get(key) else 0)

    has_both = own.values.get("mscale") and own.values.get("mscale_all_dim")
    amplitude = growth("mscale") / growth("mscale_all_dim") if has_both else 1 + 0.1 * math.log(max(factor, 1))
    return Yarn(
        factor=factor,
        original_positions=original,
        beta_fast=own.number("beta_fast", 32),
        beta_slow=own.number("beta_slow", 1),
        truncates=own.flag("truncate", True),
        amplitude=own.number("attention_factor", amplitude),
        latent_scale=growth("mscale_all_dim") ** 2,
    )


def _linear(own: Values, rope: Rope) -> Rope:
    return replace(rope, scaling=FrequencyScaling((own.number("factor", 0),) * (rope.dim // 2)))


def _proportional(own: Values, rope: Rope) -> Rope:
    """The frequencies are those of a whole head, and the slowest stand still."""
    turning = int(own.number("partial_rotary_factor", 1) * rope.dim // 2)
    factor = own.number("factor", 1)
    divisors = (factor if pair < turning else math.inf for pair in range(rope.dim // 2))
    return replace(rope, scaling=FrequencyScaling(tuple(divisors)))


def _llama3(own: Values, rope: Rope) -> Rope:
    """Pairs that turn seldom in the original context are slowed, frequent ones are not, and a ramp lies between."""
    factor, low, high = (own.number(key, 0) for key in ("factor", "low_freq_factor", "high_freq_factor"))
    if high <= low:
        raise own.wrong("high_freq_factor", high, "above low_freq_factor")
    original = own.count("original_max_position_embeddings")

    def divisor(pair: int) -> float:
        turns = original / (2 * math.pi * math.pow(rope.theta, 2 * pair / rope.dim))
        kept = min(max((turns - low) / (high - low), 0), 1)
        return 1 / ((1 - kept) / factor + kept)

    return replace(rope, scaling=FrequencyScaling(tuple(map(divisor, range(rope.dim // 2)))))


def _longrope(own: Values, rope: Rope) -> Rope:
    """transformers picks one of the two lists by a sequence's length so far, which would change its earlier tokens."""
    original = own.count("original_max_position_embeddings", least=2)
    factor = own.number("factor", own.count("max_position_embeddings") / original)
    amplitude = own.number("attention_factor", math.sqrt(1 + math.log(max(factor, 1)) / math.log(original)))

    def divisors(key: str) -> tuple[float, ...]:
        listed = own.items(key)
        if len(listed) != rope.dim // 2 or not all(type(one) in (int, float) and one > 0 for one in listed):
            raise own.wrong(key, listed or None, f"{rope.dim // 2} positive numbers")
        return tuple(map(float, listed))

    return replace(
        rope, scaling=FrequencyScaling(divisors("long_factor"), amplitude, divisors("short_factor"), original)
    )


_TYPES: dict[str, Callable[[Values, Rope], Rope]] = {
    "default": lambda own, rope: rope,
    "dynamic": lambda own, rope: rope,  # it differs only past max_position_embeddings, which is the longest context
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": lambda own, rope: replace(rope, yarn=_yarn(own)),
}
