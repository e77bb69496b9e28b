"""The types of settings. They take a value as a string too, so quoting it or giving it with --set changes nothing."""

import datetime
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from moesaic.cluster.user_io.byte_sizes import parse_size
from moesaic.cluster.user_io.paths import typed_path


def from_text(convert: Callable[[str], Any]) -> BeforeValidator:
    """A validator that applies `convert` to a string before pydantic checks the field's type and bounds."""
    return BeforeValidator(lambda value: convert(value) if isinstance(value, str) else value)


def _split_origins(value: Any) -> Any:
    """Commas and spaces separate origins too, in a single value and inside a list's items."""
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str | None) for item in items):
        return value
    return " ".join(filter(None, items)).replace(",", " ").split()


def _as_browsers_spell(origin: str) -> str:
    """Browsers send an origin in lower case, without a final slash, and without its scheme's usual port."""
    return re.sub(r"^(http://.+):80$|^(https://.+):443$", r"\1\2", origin.lower().removesuffix("/"))


ANY_CASE = from_text(str.lower)
MAX_INT32 = 2**31 - 1  # the largest number that the gRPC messages hold

Auto = Annotated[Literal["auto"], ANY_CASE]
# pydantic's own conversion would read 1.000, which is a thousand in much of the world, as 1.
Integer = Annotated[int, from_text(lambda text: int(text.replace("_", "")))]
Count = Annotated[Integer, Field(ge=1, le=MAX_INT32)]
CountFromZero = Annotated[Integer, Field(ge=0, le=MAX_INT32)]
Port = Annotated[Integer, Field(ge=0, le=65535)]
Version = Annotated[Integer, Field(ge=1, le=1, description="1 (a later format needs a later Moesaic)")]
Number = Annotated[float, Field(allow_inf_nan=False), from_text(float)]
Positive = Annotated[Number, Field(gt=0)]
# pydantic's ByteSize is not used, because it reads "1,5 GB" as 1 byte and refuses "1.5Gi".
Size = Annotated[int, Field(ge=0, description="a size such as 512MiB or 1.5GB"), from_text(parse_size)]
Name = Annotated[str, from_text(lambda text: text or None), Field(description="a name")]
File = Annotated[
    Path | None, Field(description="a path"), from_text(lambda text: typed_path(text).absolute() if text else None)
]
Date = Annotated[datetime.date, Field(description="a date such as 2026-01-31"), from_text(datetime.date.fromisoformat)]
Address = Annotated[
    Annotated[str, Field(pattern=r"^[^\s/]+:\d{1,5}$")] | None,
    Field(description="a gRPC address, as HOST:PORT"),
    from_text(lambda text: text or None),
]
_Origin = Annotated[str, Field(pattern=r"^(\*|[a-z][a-z0-9+.-]*://[^/*?#@]+)$"), from_text(_as_browsers_spell)]
Origins = Annotated[
    tuple[_Origin, ...],
    Field(description="a list of origins such as https://chat.example.com, or '*'"),
    BeforeValidator(_split_origins),
]
