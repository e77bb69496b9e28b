"""What to send, and when."""

import itertools
import random
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from moesaic.cluster.batch.input_lines import read_lines
from moesaic.protos.errors import ConfigError

DEFAULT_CONCURRENCY = 8
MAX_REQUESTS = 1_000_000
MAX_TOKENS = 1 << 24  # of a prompt or of an answer

Entry = TypeVar("Entry")


@dataclass(frozen=True, slots=True)
class Shape:
    """A request of which only the lengths matter. Its text is made up just before it is sent."""

    prompt_tokens: int
    output_tokens: int
    shared: tuple[tuple[str, int], ...] = ()  # the key and the tokens of each piece that other prompts have too


@dataclass(frozen=True, slots=True)
class Request:
    """A request as it is sent."""

    route: str  # after /v1/
    body: dict[str, Any]


@dataclass(frozen=True)
class Workload:
    """With `due_s` the load is an open loop: each request arrives at its time, whether or not others have finished."""

    requests: list[Shape] | list[Request]
    due_s: list[float] | None
    concurrency: int | None  # the most requests at once


def parse_lengths(text: str, option: str) -> tuple[int, int]:
    """Return the least and the most of `128` or `64-256`."""
    if given := re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text.strip()):
        least, most = int(given[1]), int(given[2] or given[1])
        if 1 <= least <= most <= MAX_TOKENS:
            return least, most
    raise ConfigError(f"{option} must be a number from 1 to {MAX_TOKENS:,}, or a range such as 64-256, not {text!r}")


def synthetic_shapes(
    count: int, prompt_tokens: tuple[int, int], output_tokens: tuple[int, int], prefix_tokens: int, seed: int
) -> list[Shape]:
    if prefix_tokens > prompt_tokens[0]:
        raise ConfigError("--prefix-tokens is a part of the prompt, so it cannot be above --prompt-tokens")
    draws = random.Random(seed)
    shared = (("prefix", prefix_tokens),) if prefix_tokens else ()
    return [Shape(draws.randint(*prompt_tokens), draws.randint(*output_tokens), shared) for _ in range(count)]


def file_requests(path: Path, limit: int | None) -> list[Request]:
    """A bad line stops the run before it starts, since a measurement of the other lines would mislead."""
    requests = []
    for line in first_requests(read_lines(path), limit, path):
        if line.error:
            raise ConfigError(f"{path}, {line.error}")
        requests.append(Request(line.url.removeprefix("/v1/"), line.body))
    return requests


def first_requests(entries: Iterable[Entry], limit: int | None, path: Path) -> Iterator[Entry]:
    """Yield up to `limit` of a file's requests. Raise if it has none, or too many."""
    count = 0
    for count, entry in enumerate(itertools.islice(entries, limit), 1):
        if count > MAX_REQUESTS:
            raise ConfigError(f"{path} has over {MAX_REQUESTS:,} requests: take its first ones with --requests")
        yield entry
    if not count:
        raise ConfigError(f"{path} has no requests")


def paced(requests: list[Shape] | list[Request], per_s: float | None, concurrency: int | None, seed: int) -> Workload:
    if per_s:
        return Workload(requests, poisson_arrivals(len(requests), per_s, seed), concurrency)
    return Workload(requests, None, concurrency or DEFAULT_CONCURRENCY)


def poisson_arrivals(count: int, per_s: float, seed: int) -> list[float]:
    draws = random.Random(seed)
    return list(itertools.accumulate(draws.expovariate(per_s) for _ in range(count)))
