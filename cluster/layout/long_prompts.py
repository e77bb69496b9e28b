"""What `attention.split` and the prefill pool mean for a deployment, and what they cannot be combined with."""

from moesaic.cluster.config.schema import Config, or_auto
from moesaic.cluster.layout.speculation import speculation_method
from moesaic.protos.errors import ConfigError

_AUTO_SPLIT = 4


def check_long_prompts(config: Config) -> None:
    """Refuse the settings that contradict each other, whatever the model."""
    if most_split(config) > 1 and (method := speculation_method(config)) in ("mtp", "draft"):
        raise ConfigError(
            f"attention.split cannot be combined with speculation.method={method}, whose own cache siblings do not"
            " fill: use suffix, or a prefill pool"
        )
    if config.prefill.workers and not config.attention.prefix_cache:
        raise ConfigError(
            "prefill.workers hands prompts over through the prefix cache, but attention.prefix_cache is false"
        )


def most_split(config: Config) -> int:
    return or_auto(config.attention.split, _AUTO_SPLIT)


def least_pooled_tokens(config: Config, step_tokens: int) -> int:
    """The uncached tokens from which a prompt goes to a prefill pool."""
    return or_auto(config.prefill.min_tokens, max(step_tokens // 2, 1))
