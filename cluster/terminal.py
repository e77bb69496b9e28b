"""What the command line prints."""

import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from moesaic.cluster.sizes import format_size
from moesaic.protos.admin_pb2 import StatusReply, WorkerStatus


def say(text: str) -> None:
    print(text, flush=True)


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr, flush=True)


def invocation() -> str:
    """How to run this installation's command from the current folder."""
    script = Path(sys.executable).with_name("moesaic")
    if not script.exists() or shutil.which("moesaic") == str(script):
        return "moesaic"
    return shlex.quote(str(script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script))


def describe_workers(workers: Iterable[WorkerStatus]) -> str:
    fields = ("id", "state", "node", "pid", "device", "kernels", "threads", "experts")
    rows = [["worker", *fields[1:]], *([str(getattr(worker, field) or "-") for field in fields] for worker in workers)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def describe_links(workers: Iterable[WorkerStatus]) -> Iterator[str]:
    for worker in workers:
        for transport in sorted(set(worker.links.values())):
            peers = sorted(peer for peer, used in worker.links.items() if used == transport)
            yield f"{worker.id} to {', '.join(peers)}: {transport}"


def describe_tiers(workers: Iterable[WorkerStatus]) -> Iterator[str]:
    """A line for each worker whose experts do not all fit its first tier."""
    for worker in workers:
        if "ssd" in worker.tiers:
            parts = []
            for name in (name for name in ("hbm", "dram") if name in worker.tiers):
                tier = worker.tiers[name]
                rate = f" ({tier.hits / (tier.hits + tier.misses):.0%} hits)" if tier.hits + tier.misses else ""
                parts.append(f"{format_size(tier.resident_bytes)} in {name.upper()}{rate}")
            yield f"{worker.id}'s experts: {', '.join(parts)}, the rest on SSD"


def describe_status(status: StatusReply) -> str:
    tiers = "".join(f"\n{line}" for line in describe_tiers(status.workers))
    return (
        f"{status.model}: {'ready' if status.ready else 'not ready'}\n"
        f"{status.requests_running} requests running, {status.requests_waiting} waiting,"
        f" {status.kv_cache_usage:.0%} of the KV cache in use\n\n{describe_workers(status.workers)}{tiers}"
    )
