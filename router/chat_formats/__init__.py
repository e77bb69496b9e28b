"""The chat formats that the router knows, one in each file. To add one, subclass `ChatFormat` and list it here."""

from collections.abc import Mapping

from moesaic.router.chat.format import ChatFormat
from moesaic.router.chat_formats import granite, harmony, hermes, plain

# A model has the first format that matches it. The last one matches every model.
FORMATS: tuple[type[ChatFormat], ...] = (
    harmony.HarmonyFormat,
    granite.GraniteFormat,
    hermes.HermesFormat,
    plain.PlainFormat,
)


def detect_format(template: str, added_ids: Mapping[str, int]) -> ChatFormat:
    return next(kind(template, added_ids) for kind in FORMATS if kind.matches(template, added_ids))
