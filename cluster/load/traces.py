"""Reading published traces of requests: Azure's CSV files and Mooncake's JSON lines."""

import csv
import itertools
import math
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from moesaic.cluster.batch.input_lines import parse_object
from moesaic.cluster.load.workloads import MAX_TOKENS, Shape, first_requests
from moesaic.cluster.user_io.text_files import read_text
from moesaic.protos.errors import ConfigError
from moesaic.protos.wording import excerpt

BLOCK_TOKENS = 512  # for which one of Mooncake's hash_ids stands

_AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_MOONCAKE_FIELDS = ("timestamp", "input_length", "output_length")
_MOST_TITLE_LINES = 20
_COUNT = re.compile(r"([0-9]{1,9})([.,]00?)?")  # 4.000 could be four or four thousand
_DATE_WITH_SECONDS = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d")

_Lines = Iterator[tuple[int, str]]
_Arrivals = Iterator[tuple[float, Shape]]


class _LineError(Exception):
    def __init__(self, number: int, cause: str) -> None:
        super().__init__(f"line {number}: {cause}")


def read_trace(path: Path, limit: int | None) -> tuple[list[float], list[Shape]]:
    """Return the file's first requests in the order of their arrival, and their times in seconds from the earliest."""
    text = read_text(path, "trace")
    read = _mooncake_arrivals if re.match(r"\s*[{\[]", text) else _azure_arrivals
    try:
        arrivals = sorted(first_requests(read(_lines(text)), limit, path), key=lambda arrival: arrival[0])
    except _LineError as error:
        raise ConfigError(f"{path}, {error}") from None
    return [round(time_s - arrivals[0][0], 6) for time_s, _ in arrivals], [shape for _, shape in arrivals]


def _lines(text: str) -> _Lines:
    """The lines that are not empty, with their numbers. A spreadsheet writes an empty row as its delimiters."""
    for number, line in enumerate(re.finditer(r"^.*$", text, re.MULTILINE), 1):
        content = line[0].removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")  # joined files have one at each start
        if content.strip(',;" \t\N{NO-BREAK SPACE}'):
            yield number, content


def _azure_arrivals(lines: _Lines) -> _Arrivals:
    delimiter, header = _find_header(lines)
    columns = [header.index(name.lower()) for name in _AZURE_COLUMNS]
    for number, line in lines:
        cells = _cells(number, line, delimiter)
        if len(cells) <= max(columns) or any(cells[len(header) :]):
            raise _LineError(number, f"it has {len(cells)} cells, and the header has {len(header)}")
        time, prompt, output = (cells[column] for column in columns)
        if _plain(time) != "timestamp":  # or else it is the header again, in files that were joined
            prompt_tokens = _count(number, _AZURE_COLUMNS[1], prompt)
            yield _seconds(number, time), Shape(prompt_tokens, _count(number, _AZURE_COLUMNS[2], output))


def _find_header(lines: _Lines) -> tuple[str, list[str]]:
    """Consume the lines up to the header, and return its delimiter and its names."""
    for number, line in itertools.islice(lines, _MOST_TITLE_LINES):
        for delimiter in ",;\t|":
            header = list(map(_plain, _cells(number, line, delimiter)))
            if all(header.count(name.lower()) == 1 for name in _AZURE_COLUMNS):
                return delimiter, header
    raise _LineError(
        1,
        f"a trace must be a CSV file with the columns {', '.join(_AZURE_COLUMNS)}, "
        f"or JSON lines with {', '.join(_MOONCAKE_FIELDS)}",
    )


def _cells(number: int, line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error as error:
        raise _LineError(number, f"it is not CSV: {error}") from None


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _seconds(number: int, text: str) -> float:
    try:
        time = datetime.fromisoformat(text if _DATE_WITH_SECONDS.match(text) else "")
    except ValueError:
        raise _LineError(
            number,
            f"TIMESTAMP must be like 2023-11-16 18:17:03.979, not {excerpt(text, 60)};"
            " a spreadsheet may have changed it",
        ) from None
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def _count(number: int, name: str, value: object) -> int:
    """A length of 0, which real traces have, becomes 1."""
    given = _COUNT.fullmatch(str(value).strip())
    if not given or int(given[1]) > MAX_TOKENS:
        raise _LineError(
            number, f"{name} must be a whole number in plain digits, up to {MAX_TOKENS}, not {excerpt(value, 60)}"
        )
    return max(1, int(given[1]))


def _mooncake_arrivals(lines: _Lines) -> _Arrivals:
    for number, line in lines:
        entry, error = parse_object(line)
        if error:
            raise _LineError(number, f"{error}; a trace has one whole object on each line")
        if missing := [name for name in _MOONCAKE_FIELDS if entry.get(name) is None]:
            raise _LineError(
                number, f"it has no {missing[0]}" + ("; use --file for requests" if "body" in entry else "")
            )
        time_ms = entry["timestamp"]
        if type(time_ms) not in (int, float) or not 0 <= time_ms < 1e15:
            raise _LineError(number, f"timestamp must be a number of milliseconds, not {excerpt(time_ms, 60)}")
        prompt_tokens = _count(number, "input_length", entry["input_length"])
        output_tokens = _count(number, "output_length", entry["output_length"])
        yield time_ms / 1000, Shape(prompt_tokens, output_tokens, _blocks(number, entry.get("hash_ids"), prompt_tokens))


def _blocks(number: int, ids: object, prompt_tokens: int) -> tuple[tuple[str, int], ...]:
    if ids is None:
        return ()
    if not isinstance(ids, list) or not {*map(type, ids)} <= {int}:
        raise _LineError(number, f"hash_ids must be a list of whole numbers, not {excerpt(ids, 60)}")
    if len(ids) > math.ceil(prompt_tokens / BLOCK_TOKENS):
        raise _LineError(number, f"it has {len(ids)} hash_ids, but each must stand for {BLOCK_TOKENS} of its tokens")
    return tuple((str(block_id), BLOCK_TOKENS) for block_id in ids)
