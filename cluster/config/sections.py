"""What every settings file's schema is built from, and the messages for what pydantic refuses."""

from collections.abc import Callable, Collection
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import pydantic
from pydantic import BeforeValidator, Field, ValidationError
from pydantic.fields import FieldInfo

from moesaic.cluster.user_io.byte_sizes import parse_size
from moesaic.protos.suggestions import did_you_mean

_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", tuple: "a list"}


def from_text(convert: Callable[[str], Any]) -> BeforeValidator:
    """Convert a string before pydantic checks it, so that quoting a value or giving it with --set changes nothing."""
    return BeforeValidator(lambda value: convert(value) if isinstance(value, str) else value)


# pydantic's own conversion would read 1.000, which is a thousand in much of the world, as 1.
Integer = Annotated[int, from_text(lambda text: int(text.replace("_", "")))]
Version = Annotated[Integer, Field(ge=1, le=1, description="1 (a later format needs a later Moesaic)")]
Number = Annotated[float, Field(allow_inf_nan=False), from_text(float)]
Positive = Annotated[Number, Field(gt=0)]
# pydantic's ByteSize is not used, because it reads "1,5 GB" as 1 byte and refuses "1.5Gi".
Size = Annotated[int, Field(ge=0, description="a size such as 512MiB or 1.5GB"), from_text(parse_size)]


class NotAllowedError(ValueError):
    """A field was given a value that it does not take. The message says what it takes, as in "a number above 0"."""


class Section(pydantic.BaseModel):
    """A group of settings. Spaces around a value are ignored, and a key without a value keeps its default."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """In a controller's saved state, a section may lack the keys that were added since. They get their defaults."""
        super().__setstate__(state)
        for name, field in type(self).model_fields.items():
            self.__dict__.setdefault(name, field.default)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_empty_values(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if value is not None or key not in cls.model_fields}

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _check(cls, value: Any, validate: Callable[[Any], Any], info: pydantic.ValidationInfo) -> Any:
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
    kind: Any = get_origin(field.annotation) or field.annotation
    members = [member for member in get_args(field.annotation) if member is not NoneType]
    if kind is Literal:
        return " or ".join(members)
    if kind in (Union, UnionType):
        return " or ".join(_describe(FieldInfo.from_annotation(member)) for member in members)
    name = _TYPE_NAMES.get(kind, "a section")
    match {key: getattr(rule, key) for rule in field.metadata for key in ("gt", "ge", "le") if hasattr(rule, key)}:
        case {"gt": low}:
            return f"{name} above {low}"
        case {"ge": low, "le": high}:
            return f"{name} from {low} to {high}"
        case {"ge": low}:
            return f"{name} from {low} up"
    return name
