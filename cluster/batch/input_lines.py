"""Reading and checking a batch's input file, which has one request on each line, in OpenAI's format."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moesaic.cluster.user_io.text_files import read_text
from moesaic.protos.errors import ConfigError
from moesaic.router.messages.validation import MAX_REQUEST_BYTES

URLS = ("/v1/chat/completions", "/v1/completions")
ID_PREFIX = "batch_req_"
_BYTE_ORDER_MARK = "\N{ZERO WIDTH NO-BREAK SPACE}"  # files that were joined together have one at each start


@dataclass(frozen=True)
class Line:
    """One line of the input: a request, or the reason why it cannot be sent."""

    id: str  # it depends only on the line's content, not on its position or on how the file was saved
    custom_id: str | None
    url: str
    body: dict[str, Any]
    error: str | None


def read_lines(path: Path) -> Iterator[Line]:
    copies: Counter[str] = Counter()  # how many lines so far had each digest
    first_lines: dict[str, int] = {}  # the number of the first line with each custom_id
    # A line that is not UTF-8 fails alone, and its result still needs an id and its custom_id.
    for number, raw in enumerate(read_text(path, "batch file", "surrogateescape").split("\n"), 1):
        text = raw.strip().removeprefix(_BYTE_ORDER_MARK)
        if not text:
            continue
        if not copies and (text.startswith("[") or text == "{"):
            raise ConfigError(f"{path} must have one whole JSON object on each line, not an array or indented JSON")
        entry, error = parse_object(text)
        custom_id = str(entry["custom_id"]) if type(entry.get("custom_id")) in (str, int) else None
        if re.search("[\udc80-\udcff]", text):
            error = "the text is neither UTF-8 nor UTF-16; save it as UTF-8"
        error = error or _check_request(entry, custom_id)
        if not error and custom_id and first_lines.setdefault(custom_id, number) != number:
            error = f"its custom_id is that of line {first_lines[custom_id]}"
        digest = hashlib.sha256(json.dumps(entry or text, sort_keys=True).encode()).hexdigest()[:20]
        copies[digest] += 1
        line_id = f"{ID_PREFIX}{digest}{copies[digest]}"
        if error:
            yield Line(line_id, custom_id, "", {}, f"line {number}: {error}")
        else:
            yield Line(line_id, custom_id, entry["url"].strip(), entry["body"], None)


def parse_object(text: str) -> tuple[dict[str, Any], str | None]:
    """Return the JSON object in the text, or an empty one and what is wrong with the text."""
    try:
        entry = json.loads(text)
    except (ValueError, RecursionError) as error:
        return {}, f"it is not valid JSON: {getattr(error, 'msg', error)} (column {getattr(error, 'colno', 1)})"
    return (entry, None) if isinstance(entry, dict) else ({}, "it is not a JSON object")


def _check_request(entry: dict[str, Any], custom_id: str | None) -> str | None:
    if not custom_id:
        return "it has no custom_id"
    if str(entry.get("method") or "POST").strip().upper() != "POST":
        return "its method must be POST"
    if str(entry.get("url")).strip() not in URLS:
        return f"its url must be {' or '.join(URLS)}"
    if not isinstance(entry.get("body"), dict):
        return "its body must be a JSON object"
    return f"its body is above {MAX_REQUEST_BYTES:,} bytes" if len(json.dumps(entry)) > MAX_REQUEST_BYTES else None
