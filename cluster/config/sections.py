"""The base class of every settings file's schema, and the messages for what pydantic refuses."""

from collections.abc import Callable, Collection
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic.fields import FieldInfo

from moesaic.protos.suggestions import did_you_mean

_TYPE_NAMES: dict[Any, str] = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    tuple: "a list",
}


class NotAllowedError(ValueError):
    """A field was given a value that it does not take. The message says what it takes, as in "a number above 0"."""


class Section(BaseModel):
    """A group of settings. Spaces around a value are ignored, and a key without a value keeps its default."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_values(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value is not None or key not in cls.model_fields}

    @field_validator("*", mode="wrap")
    @classmethod
    def _check(cls, value: Any, validate: Callable[[Any], Any], info: ValidationInfo) -> Any:
        """Replace pydantic's errors for a field, one for each alternative type, by one that describes the field."""
        try:
            return validate(value.strip() if isinstance(value, str) else value)
        except ValidationError as errors:
            if any(map(_is_from_inner_section, errors.errors())):
                raise
            raise NotAllowedError(_describe(cls.model_fields[str(info.field_name)])) from None


def explain(errors: ValidationError, known_keys: Collection[str], noun: str, hint: str) -> str:
    """Describe the first mistake in one line. An unknown key gets the nearest known one, or else `hint`."""
    error = min(errors.errors(), key=lambda error: error["type"] != "extra_forbidden")  # unknown keys come first
    key = ".".join(map(str, error["loc"]))
    given = error["input"]
    if error["type"] == "extra_forbidden":
        while isinstance(given, dict) and given:  # name a whole key, such as `expert.workers` for `expert`
            inner_key, given = next(iter(given.items()))
            key += f".{inner_key}"
        return f"unknown {noun} '{key}'" + (did_you_mean(key, known_keys) or f"; {hint}")
    if error["type"] == "missing":
        return f"{key} is missing"
    if inner_keys := [known for known in known_keys if known.startswith(f"{key}.")]:
        return f"{key} is a section, and takes keys such as {inner_keys[0]}, not a value"
    return f"{key} must be {error['ctx']['error']}, not {'a section' if isinstance(given, dict) else repr(given)}"


def _is_from_inner_section(error: Any) -> bool:
    cause = error.get("ctx", {}).get("error")
    return error["type"] in ("extra_forbidden", "missing") or isinstance(cause, NotAllowedError)


def _describe(field: FieldInfo) -> str:
    """What a field takes: its description if it has one, or else its type and bounds in words."""
    if field.description:
        return field.description
    kind = get_origin(field.annotation) or field.annotation
    members = [member for member in get_args(field.annotation) if member is not NoneType]
    if kind is Literal:
        return " or ".join(members)
    if kind in (Union, UnionType):
        return " or ".join(_describe(FieldInfo.from_annotation(member)) for member in members)
    name = _TYPE_NAMES.get(kind, "a section")
    match {
        bound: getattr(rule, bound) for rule in field.metadata for bound in ("gt", "ge", "le") if hasattr(rule, bound)
    }:
        case {"gt": low}:
            return f"{name} above {low}"
        case {"ge": low, "le": high}:
            return f"{name} from {low} to {high}"
        case {"ge": low}:
            return f"{name} from {low} up"
    return name
