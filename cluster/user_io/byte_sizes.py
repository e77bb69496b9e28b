"""Sizes as people write them."""

import re
from decimal import Decimal

_PREFIXES = ["", "k", "m", "g", "t", "p"]
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgtp])(i?))?(?:b|bytes?)?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Bytes, from "512MiB", "2 gb", "1.5G" or "4096". GB is 10^9 and GiB is 2^30, in any case of letters."""
    if not (match := _SIZE.fullmatch(text.strip())):
        raise ValueError("a size such as 512MiB or 1.5GB")
    number, prefix, binary = match.groups("")
    return int(Decimal(number) * (1024 if binary else 1000) ** _PREFIXES.index(prefix.lower()))


def format_size(size_bytes: float) -> str:
    power = min(max(int(size_bytes).bit_length() - 1, 0) // 10, len(_PREFIXES) - 1)
    return f"{size_bytes / 1024**power:.1f} {_PREFIXES[power].upper()}iB" if power else f"{int(size_bytes)} bytes"
