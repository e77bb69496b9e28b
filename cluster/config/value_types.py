"""Reading a setting from its text."""

import datetime
import math
import re
from collections.abc import Callable
from typing import Any, TypeAlias

from pydantic import PlainValidator

# A reader takes a value's text, and raises ValueError with a description of what it expects.
Reader: TypeAlias = Callable[[str], Any]


def whole(low: int, high: int = 2**31 - 1) -> Reader:
    def read(text: str) -> int:
        if not (text.isascii() and text.replace("_", "").isdigit() and low <= int(text.replace("_", "")) <= high):
            raise ValueError(
                f"a whole number from {low} to {high}" if high < 2**30 else f"a whole number from {low} up"
            )
        return int(text.replace("_", ""))

    return read


def positive(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise ValueError("a number above 0")
    return value


def between(low: float, high: float) -> Reader:
    def read(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and low <= value <= high):
            raise ValueError(f"a number from {low} to {high}" if math.isfinite(high) else f"a number from {low} up")
        return value

    return read


def one_of(*choices: object, note: str = "") -> Reader:
    by_text = {str(choice).lower(): choice for choice in choices}

    def read(text: str) -> object:
        if text.lower() not in by_text:
            raise ValueError(" or ".join(by_text) + (f" ({note})" if note else ""))
        return by_text[text.lower()]

    return read


def flag(read: Reader) -> Reader:
    synonyms = {"yes": "true", "on": "true", "1": "true", "no": "false", "off": "false", "0": "false"}
    return lambda text: read(synonyms.get(text.lower(), text))


def any_name(text: str) -> str:
    if not text:
        raise ValueError("a name")
    return text


def grpc_address(text: str) -> str | None:
    if text and not re.fullmatch(r"[^\s/]+:\d{1,5}", text):
        raise ValueError("a gRPC address, as HOST:PORT")
    return text or None


def day(text: str) -> datetime.date:
    try:
        return datetime.date.fromisoformat(text)
    except ValueError:
        raise ValueError("a date such as 2026-01-31") from None


def origins(text: str) -> tuple[str, ...]:
    """Spelt as a browser sends them: in lower case, and without the scheme's usual port."""
    names = [name.lower().removesuffix("/") for name in text.replace(",", " ").split()]
    if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*?#@]+", name) for name in names):
        raise ValueError("a list of origins such as https://chat.example.com, or '*'")
    return tuple(re.sub(r"^(http://.+):80$|^(https://.+):443$", r"\1\2", name) for name in names)


def read_with(reader: Reader, auto: bool = False) -> PlainValidator:
    """Every value is read from its text, so quoting it, or giving it through --set, changes nothing."""

    def validate(value: object) -> Any:
        if isinstance(value, dict | list):
            raise ValueError("a single value")
        text = str(value).strip()
        if auto and text.lower() == "auto":
            return "auto"
        try:
            return reader(text)
        except ValueError as error:
            raise ValueError(f"auto or {error}" if auto else error) from None

    return PlainValidator(validate)
