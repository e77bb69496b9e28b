"""Fixing the date that a chat template sees."""

import datetime
from typing import Any

from moesaic.protos.errors import InvalidRequestError

# transformers passes a template only plain data, so its `strftime_now` is replaced from within the template.
_MACRO = (
    "{% macro strftime_now(format) %}{% set result = namespace(text=format) %}"
    "{% for code, value in fixed_date %}{% set result.text = result.text.replace(code, value) %}{% endfor %}"
    "{{ result.text }}{% endmacro %}\n"
)
_CODES = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcCdDeFfgGhHIjklmMpRSTuUVwWxXyYzZ"]


def shows_date(template: str) -> bool:
    return "strftime_now" in template


def requested_date(options: dict[str, Any]) -> datetime.date | None:
    try:
        return None if options.get("date") is None else datetime.date.fromisoformat(options["date"])
    except (TypeError, ValueError):
        raise InvalidRequestError(
            "the template option 'date' must be like 2026-01-31", "chat_template_kwargs"
        ) from None


def dated(template: str, date: datetime.date) -> dict[str, Any]:
    """The arguments with which `apply_chat_template` renders `template` as if that day had just begun."""
    return {"chat_template": _MACRO + template, "fixed_date": [[code, date.strftime(code)] for code in _CODES]}
