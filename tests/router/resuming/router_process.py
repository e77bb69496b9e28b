"""A router in a process of its own. It reads its settings and its workers' addresses, and prints its address."""

import pickle
import sys

from tests.support.clusters import Cluster

if __name__ == "__main__":
    settings, workers = pickle.load(sys.stdin.buffer)
    router = Cluster(settings)
    for name, address in workers.items():
        router.serve_from(name, address)
    print(router.address, flush=True)
    sys.stdin.read()
