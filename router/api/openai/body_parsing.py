"""Parsing the JSON body of any OpenAI route.

Null means unset. A field that is not implemented is refused by name, unless it is empty or cannot change the output.
"""

import abc
from typing import Any, ClassVar, Generic

import pydantic_core
from pydantic import BaseModel, ConfigDict, ValidationError

from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.suggestions import did_you_mean
from moesaic.router.messages.checked import Result
from moesaic.router.messages.json_fields import json_shape
from moesaic.router.messages.served_models import ServedModel, find_model, key_of_body
from moesaic.router.messages.validation import (
    MAX_BAD_WORDS,
    MAX_MESSAGES,
    MAX_STOPS,
    MAX_TEXT_CHOICES,
    MAX_TOKEN_ENTRIES,
    MAX_TOOLS,
    check_count,
)

MAX_CONTAINERS = 1 << 18  # the JSON objects and arrays of a body

_MOST_ENTRIES = {
    "messages": MAX_MESSAGES,
    "tools": MAX_TOOLS,
    "stop": MAX_STOPS,
    "logit_bias": MAX_TOKEN_ENTRIES,
    "stop_token_ids": MAX_TOKEN_ENTRIES,
    "allowed_token_ids": MAX_TOKEN_ENTRIES,
    "bad_words": MAX_BAD_WORDS,
    "guided_choice": MAX_TEXT_CHOICES,
}
# Fields that cannot change the output.
_IGNORED_FIELDS = {
    "guided_decoding_backend",
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# Fields that are not implemented, with the values at which they ask for nothing and are accepted.
_NEUTRAL_VALUES: dict[str, list[Any]] = {
    "add_generation_prompt": [True],
    "best_of": [1],
    "cache_prompt": [True],
    "continue_final_message": [False],
    "echo": [False],
    "function_call": ["none"],
    "include_stop_str_in_output": [False],
    "length_penalty": [1],
    "modalities": [["text"]],
    "skip_special_tokens": [True],
    "suffix": [""],
    "typical_p": [1],
    "use_beam_search": [False],
    "verbosity": ["medium"],
    "web_search_options": [],  # it asks for something even when it is empty
}


class Body(BaseModel, Generic[Result]):
    """What every JSON body has. Each route has a subclass, whose `read` is that route's `Reader`."""

    model_config = ConfigDict(extra="allow")

    is_split: ClassVar[bool] = True  # among its name's deployments, or else given to the one with the largest share

    model: str | None = None

    @abc.abstractmethod
    def checked(self, model: ServedModel) -> Result:
        """What the body asks for, once it has passed the checks that need no tokenizer."""

    @classmethod
    def read(cls, content: bytes, models: list[ServedModel]) -> tuple[str, Result]:
        if content.count(b"[") + content.count(b"{") > MAX_CONTAINERS:
            check_count("the body", json_shape(content).containers, "JSON objects and arrays", MAX_CONTAINERS)
        try:
            value = pydantic_core.from_json(content.removeprefix(b"\xef\xbb\xbf"))
        except ValueError as cause:
            raise InvalidRequestError(f"the body is not valid JSON: {cause}") from None
        if not isinstance(value, dict):
            raise InvalidRequestError("the body must be a JSON object")
        for name, limit in _MOST_ENTRIES.items():  # first, since validating them takes long
            if isinstance(value.get(name), list | dict):
                check_count(name, len(value[name]), "entries", limit)
        try:
            body = cls.model_validate({name: field for name, field in value.items() if field is not None})
        except ValidationError as errors:
            error = errors.errors()[0]
            raise InvalidRequestError(f"{error['loc'][0]}: {error['msg']}", str(error["loc"][0])) from None
        for name, field in (body.model_extra or {}).items():
            if name not in _IGNORED_FIELDS and field not in _NEUTRAL_VALUES.get(name, ([], {})):
                hint = "" if name in _NEUTRAL_VALUES else did_you_mean(name, cls.model_fields)
                raise InvalidRequestError(f"'{name:.200}' is not supported{hint}", name[:200])
        key = key_of_body(value, value.get("messages") or value.get("input")) if cls.is_split else None
        model = find_model(models, body.model, key)
        return model.id, body.checked(model)
