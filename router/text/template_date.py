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


def fixed_date(template: str, options: dict[str, Any], default: datetime.date | None) -> datetime.date | None:
    """The date that the request or the config sets, if the template shows one."""
    if "strftime_now" not in template:
        return None
    try:
        return default if options.get("date") is None else datetime.date.fromisoformat(options["date"])
    except (TypeError, ValueError):
        message = "the template option 'date' must be like 2026-01-31"
        raise InvalidRequestError(message, "chat_template_kwargs") from None


def dated(template: str, date: datetime.date) -> dict[str, Any]:
    """The arguments with which `apply_chat_template` renders `template` at that time, or as that day begins."""
    return {"chat_template": _MACRO + template, "fixed_date": [[code, date.strftime(code)] for code in _CODES]}
