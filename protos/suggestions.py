"""Suggesting the name that a user meant."""

from collections.abc import Iterable
from difflib import SequenceMatcher

_MIN_LIKENESS = 0.75  # two letters swapped in a word of four
_MAX_LENGTH = 100  # a client chooses the name, and comparing takes quadratic time


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name. It is empty unless a known name is close.

    A name may have sections before it, as in `router.tls.key`, and may stand in the wrong one.
    """
    if len(typed) > _MAX_LENGTH:
        return ""
    names = list(known)
    plain = _plain(typed)
    section, _, last = plain.rpartition(".")
    sections = {part for name in names for part in _plain(name).split(".")[:-1]}
    # `lora.enabled` is another feature's setting, and no slip for `autoscale.enabled`.
    is_in_place = not section or all(any(_is_close(part, own) for own in sections) for part in section.split("."))

    def is_candidate(name: str) -> bool:
        if _words(plain) == _words(_plain(name)):
            return True
        return is_in_place and _is_close(last, _plain(name).rpartition(".")[2])

    def closeness(name: str) -> float:
        return _likeness(plain, _plain(name)) + _likeness(last, _plain(name).rpartition(".")[2])

    nearest = max(filter(is_candidate, names), key=closeness, default=None)
    return f": did you mean '{nearest}'?" if nearest else ""


def _plain(name: str) -> str:
    return name.strip().lower().replace("-", "_").replace(" ", "_")


def _words(name: str) -> list[str]:
    return sorted(name.replace(".", "_").split("_"))


def _is_close(typed: str, known: str) -> bool:
    """Whether it is misspelt, or only lacks some of the other's words."""
    return _likeness(typed, known) >= _MIN_LIKENESS or (len(typed) > 3 and set(_words(typed)) < set(_words(known)))


def _likeness(first: str, second: str) -> float:
    return SequenceMatcher(None, first, second).ratio()
