"""A run's summary as text."""

from collections.abc import Iterator

from moesaic.cluster.load.summary import Json
from moesaic.protos.wording import counted

LATENCY_NAMES = {
    "ttft_ms": "time to first token",
    "tpot_ms": "time per token",
    "longest_pause_ms": "longest pause",
    "e2e_ms": "end to end",
}
_RANKS = ("p50", "p90", "p99", "max")


def describe(summary: Json) -> str:
    targets = ", ".join(f"{LATENCY_NAMES[name]} {most:,g} ms" for name, most in summary["targets"].items())
    lines = [f"{summary['model'] or 'Requests'} at {summary['url']}, for {summary['duration_s']:,.1f} s"]
    lines.append(f"Latency targets: {targets}")
    deployments = summary["deployments"]
    if len(deployments) != 1:
        lines += _section("All", summary["all"])
    for name, figures in deployments.items():
        lines += _section(f"Deployment {name}", figures)
    return "\n".join(lines)


def _section(title: str, figures: Json) -> Iterator[str]:
    yield ""
    yield f"{title}: {counted(figures['requests'], 'request')}, {figures['failed']:,} failed"
    for cause, count in figures["errors"].items():
        yield f"  {count:>7,}  {cause}"
    served = figures["requests"] - figures["failed"]
    if not served:
        return
    lengths = [f"{figures['output_tokens'] / served:,.0f} output tokens"]
    if prompt_tokens := figures["prompt_tokens"]:
        cached = "" if figures["cached_tokens"] is None else f" ({figures['cached_tokens'] / prompt_tokens:.0%} cached)"
        lengths.insert(0, f"{prompt_tokens / served:,.0f} prompt tokens{cached}")
    within = figures["within_targets"]
    yield f"  {'mean request':<21}{', '.join(lengths)}"
    yield f"  {'throughput':<21}{_rates(figures)}"
    yield f"  {'within the targets':<21}{_rates(within)} ({within['share']:.1%} of the requests)"
    yield f"  {'latency in ms':<19}" + "".join(f"{rank:>11}" for rank in _RANKS)
    for name, label in LATENCY_NAMES.items():
        if figures[name]:
            yield f"  {label:<19}" + "".join(f"{figures[name][rank]:>11,.1f}" for rank in _RANKS)


def _rates(figures: Json) -> str:
    return f"{figures['requests_per_s']:,.2f} requests/s, {figures['output_tokens_per_s']:,.1f} output tokens/s"
