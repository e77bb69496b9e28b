"""Revokes keys and replaces routers under load, and reports how soon every router refuses a key, and what failed."""

import argparse
import contextlib
import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.chaos.tiny import write_tiny_granite
from bench.harness.checked_streams import Streams, await_true, varied_requests
from bench.harness.http_callers import HttpCallers
from bench.harness.misses import exit_if_missed
from bench.serving import Serving
from moesaic.cluster.config.schema import DEFAULT_MODEL
from moesaic.router.client import AuthenticationError, Client, InvalidRequestError

TARGET_S = 1.0
_ADMIN_KEY = "sk-operator"
_STEADY_KEY = "sk-steady-tenant"
_GIVE_UP_S = 30


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.reload", description=__doc__)
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--model", default=DEFAULT_MODEL)
    model.add_argument("--tiny", action="store_true", help="Granite's layers, experts and tokenizer, with tiny weights")
    parser.add_argument("--routers", type=int, choices=range(1, 9), default=3, metavar="1..8")
    parser.add_argument("--revocations", type=int, default=10)
    parser.add_argument("--no-targets", action="store_true", help="check only that nothing fails or changes")
    return parser.parse_args()


def _rotated_key(number: int) -> str:
    return f"sk-rotated-{number}"


def _write_keys(path: Path, number: int) -> None:
    path.write_text(
        "tenants:\n"
        f"  operator: {{key: {_ADMIN_KEY}, admin: true}}\n"
        f"  steady: {{key: {_STEADY_KEY}}}\n"
        f"  rotating: {{key: {_rotated_key(number)}}}\n"
    )


def _is_accepted(client: Client) -> bool:
    try:
        client.describe()
    except AuthenticationError:
        return False
    return True


def _refused_at_s(client: Client) -> float:
    deadline_s = time.monotonic() + _GIVE_UP_S
    while _is_accepted(client) and time.monotonic() < deadline_s:
        time.sleep(0.005)
    return time.monotonic()


def revoke(admin: Client, addresses: Sequence[str], keys_file: Path, number: int) -> tuple[float, float]:
    """Return how long after the call of `reload` the last router refused the key, and how long the call took."""
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Client(address, api_key=_rotated_key(number))) for address in addresses]
        if not all(map(_is_accepted, clients)):
            raise RuntimeError("a router lacks the key of the last reload")
        _write_keys(keys_file, number + 1)
        refusals = stack.enter_context(ThreadPoolExecutor(len(clients))).map(_refused_at_s, clients)
        started_s = time.monotonic()
        admin.reload()
        returned_s = time.monotonic()
        return max(refusals) - started_s, returned_s - started_s


def try_bad_file(admin: Client, addresses: Sequence[str], keys_file: Path, number: int) -> list[str]:
    good = keys_file.read_text()
    keys_file.write_text(good.replace(f"key: {_rotated_key(number)}", "key: sk-misplaced, share: sk-misplaced"))
    problems = []
    try:
        admin.reload()
        problems.append("a bad keys file was accepted")
    except InvalidRequestError as error:
        print(f"a bad keys file: {error}")
        if "sk-" in str(error).replace(str(keys_file), ""):
            problems.append("the refusal quotes a key")
    keys_file.write_text(good)
    for address in addresses:
        with Client(address, api_key=_rotated_key(number)) as client:
            if not _is_accepted(client):
                problems.append(f"a bad keys file changed the keys at {address}")
    return problems


def replace_routers(admin: Client) -> list[str]:
    before = admin.status().routers

    def have_changed() -> bool:
        status = admin.status()
        return bool(status.router_replacement_failure or (status.routers and not status.routers_to_replace))

    with HttpCallers([router.http_address for router in before], _STEADY_KEY) as callers:
        started_s = time.monotonic()
        admin.reload(routers=True)
        await_true(have_changed, timeout_s=900)
        print(f"{len(before)} routers were replaced in {time.monotonic() - started_s:.1f} s")
    print(f"meanwhile, {callers.answered} HTTP requests were answered, and {len(callers.faults)} failed or changed")
    stayed = {router.pid for router in before} & {router.pid for router in admin.status().routers}
    return [*callers.faults[:10], *(["a router was not replaced"] if stayed else [])]


def measure(admin: Client, addresses: Sequence[str], keys_file: Path, arguments: argparse.Namespace) -> list[str]:
    """Print the results, and return the faults and missed targets."""
    requests = varied_requests(["The history of the bicycle begins", "Rain falls when", "A prime number"], 48)
    refusals_s = []
    with Client(addresses, api_key=_STEADY_KEY) as steady, Streams(steady, requests) as streams:
        for number in range(arguments.revocations):
            refused_s, returned_s = revoke(admin, addresses, keys_file, number)
            print(f"revocation {number + 1}: refused after {refused_s:.3f} s, returned after {returned_s:.3f} s")
            refusals_s.append(refused_s)
        longest_s = max(refusals_s, default=0)
        print(f"longest {longest_s:.3f} s (target {TARGET_S:.3f}), median {statistics.median(refusals_s or [0]):.3f} s")
        problems = try_bad_file(admin, addresses, keys_file, arguments.revocations)
        problems += replace_routers(admin)
    print(f"{streams.whole} streams of another tenant ended whole; {len(streams.faults)} failed or changed.")
    is_missed = longest_s >= (_GIVE_UP_S / 2 if arguments.no_targets else TARGET_S)
    return [*problems, *streams.faults, *(["the time until a revoked key is refused"] if is_missed else [])]


def main() -> None:
    arguments = _parse_arguments()
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_granite(Path(folder, "model")) if arguments.tiny else arguments.model
        model = Path(model).resolve() if Path(model).exists() else model  # `serve` runs in another folder
        _write_keys(keys_file := Path(folder, "keys.yaml"), 0)
        settings = {"router.replicas": arguments.routers, "router.keys_file": keys_file}
        with Serving(str(model), settings=settings) as serving:
            with Client(serving.wait_until_ready().address, api_key=_ADMIN_KEY) as first:
                await_true(lambda: len(first.status().routers) == arguments.routers)
                addresses = [router.grpc_address for router in first.status().routers]
            with Client(addresses, api_key=_ADMIN_KEY) as admin:
                problems = measure(admin, addresses, keys_file, arguments)
    exit_if_missed(problems)


if __name__ == "__main__":
    main()
