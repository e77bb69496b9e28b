"""A step from 20 to 200 QPS and back, on real processes with paced steps and a tiny model."""

import argparse
import random
import statistics
import sys
import threading
import time
from pathlib import Path

import numpy as np

from bench.harness import grpc_load
from bench.harness.autoscale_plot import plot
from bench.paced import TARGET_QPS, TOKENS, paced_serving
from moesaic.router.client import Client

PHASES = ((20, 8), (200, 15), (20, 25))  # QPS, seconds
DECISION_S, IN_SERVICE_S = 1.0, 0.2
_SETTINGS = {
    "autoscale": f"{{enabled: true, down_after_s: 10, attention: {{max: 6, standby: 2, target_qps: {TARGET_QPS}}}}}"
}


def arrivals(seed: int) -> list[float]:
    rng, times_s, start_s = random.Random(seed), [], 0.0
    for qps, length_s in PHASES:
        now_s = start_s
        while (now_s := now_s + rng.expovariate(qps)) < start_s + length_s:
            times_s.append(now_s)
        start_s += length_s
    return times_s


class Watcher(threading.Thread):
    """The router is given a worker before it is given the status that shows it."""

    def __init__(self, client: Client) -> None:
        super().__init__(daemon=True)
        self.counts: list[tuple[float, int, int]] = []
        self.start_ups_s: list[float] = []
        self.is_ending = False
        self._client = client

    def run(self) -> None:
        starting: dict[str, float] = {}
        while not self.is_ending:
            workers, now_s = self._client.status().workers, time.time()
            states = [worker.state for worker in workers]
            self.counts.append((now_s, states.count("ready"), states.count("standby")))
            for worker in workers:
                if worker.state == "starting":
                    starting.setdefault(worker.id, now_s)
                elif worker.id in starting:
                    self.start_ups_s.append(now_s - starting.pop(worker.id))
            time.sleep(0.025)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the absolute path of a tiny one: python -m tests.support.checkpoints FOLDER")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with (
        paced_serving(arguments.model, _SETTINGS) as serving,
        Client(serving.wait_until_ready().address) as client,
    ):
        (watcher := Watcher(client)).start()
        while watcher.counts[-1:] == [] or watcher.counts[-1][2] < 2:
            time.sleep(0.1)
        due_s = arrivals(arguments.seed)
        run = grpc_load.send(serving.address, [[5, 6, 7]] * len(due_s), TOKENS, due_s)
        origin_s, watcher.is_ending = time.time() - run.wall_s, True
        watcher.join()
        decisions = client.status().scaling.decisions

    for decision in decisions:
        print(f"{decision.time_s - origin_s:5.1f} s: {decision.before} to {decision.after}: {decision.reason}")
    decided_s = decisions[0].time_s - origin_s - PHASES[0][1]
    in_service_s = next(time_s for time_s, ready, _ in watcher.counts if ready > 1) - decisions[0].time_s
    step_s = statistics.median(gap for trace in run.traces for gap in np.diff(trace.token_times_s))
    print(
        f"Decided {decided_s:.2f} s after the step; a standby worker was in service {in_service_s * 1000:.0f} ms later."
        f" {watcher.counts[-1][1]} ready at the end, and {run.errors.total()} of {len(due_s)} requests failed.\n"
        f"A step took {step_s * 1000:.1f} ms, and a start-up at most {max(watcher.start_ups_s):.1f} s."
    )
    if arguments.plot:
        served = [(trace.due_s, trace.token_times_s[0] - trace.due_s) for trace in run.traces if not trace.error]
        counts = [(time_s - origin_s, *rest) for time_s, *rest in watcher.counts if time_s > origin_s]
        plot(arguments.plot, "Real processes, with paced steps", served, counts)  # type: ignore[arg-type]
    sys.exit(
        not 0 < decided_s <= DECISION_S or in_service_s > IN_SERVICE_S or watcher.counts[-1][1] != 1 or bool(run.errors)
    )


if __name__ == "__main__":
    main()
