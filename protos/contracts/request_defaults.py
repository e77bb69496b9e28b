"""What an operator decides about prompts and answers, where a request does not."""

import datetime
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class SamplingDefaults:
    """What fills the sampling fields that a request leaves unset."""

    from_checkpoint: bool = True  # whether generation_config.json counts
    values: Mapping[str, float] = field(default_factory=dict)  # by field; they win over the checkpoint's


@dataclass(frozen=True)
class ChatSettings:
    """The config's `chat` section."""

    special_tokens: str = "text"
    stop_strings: str = "answer"
    date: datetime.date | None = None  # None is today
