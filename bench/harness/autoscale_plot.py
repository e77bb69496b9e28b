"""A picture of load, workers and latency over time."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np


def plot(
    path: Path, title: str, requests: Sequence[tuple[float, float]], workers: Sequence[tuple[float, int, int]]
) -> None:
    """`requests` are (arrival, wait for the first token), and `workers` are (time, ready, on standby)."""
    import matplotlib.pyplot as plt

    waits = defaultdict[int, list[float]](list)
    for arrived_s, wait_s in requests:
        waits[int(arrived_s)].append(wait_s)
    seconds = sorted(waits)[:-1]
    figure, (load, pool, latency) = plt.subplots(3, sharex=True, figsize=(7, 5), layout="constrained")
    load.step(seconds, [len(waits[second]) for second in seconds], where="post")
    times_s, *counts = zip(*workers, strict=True)
    for label, own in zip(("ready", "on standby"), counts, strict=True):
        pool.step(times_s, own, where="post", label=label)
    for percent in (50, 99):
        values = [np.percentile(waits[second], percent) for second in seconds]
        latency.step(seconds, values, where="post", label=f"p{percent}")
    for axes, label in ((load, "offered QPS"), (pool, "attention workers"), (latency, "first token, s")):
        axes.set(ylabel=label, ylim=(0, None))
    pool.legend()
    latency.legend()
    latency.set_xlabel("s")
    load.set_title(title)
    figure.savefig(path, dpi=90)
