"""The chat formats that the router knows, a family in each file. To add one, see docs/tool-formats.md."""

from collections.abc import Mapping

from moesaic.router.chat.format import ChatFormat
from moesaic.router.chat_formats import (
    deepseek,
    gemma,
    glm,
    granite,
    harmony,
    hermes,
    kimi,
    llama,
    minimax,
    mistral,
    plain,
    qwen_xml,
)

# A model has the first format that matches it. The last one matches every model.
FORMATS: tuple[type[ChatFormat], ...] = (
    harmony.HarmonyFormat,
    granite.GraniteFormat,
    hermes.HermesFormat,
    qwen_xml.QwenXmlFormat,
    glm.GlmFormat,
    glm.GlmLinesFormat,
    deepseek.DsmlV32Format,
    deepseek.DsmlV4Format,
    deepseek.DeepSeekV3Format,
    deepseek.DeepSeekV31Format,
    kimi.KimiFormat,
    minimax.MiniMaxFormat,
    mistral.MistralIdFormat,
    mistral.MistralFormat,
    mistral.MistralListFormat,
    gemma.GemmaFormat,
    llama.LlamaFormat,
    plain.PlainFormat,
)


def detect_format(template: str, added_ids: Mapping[str, int]) -> ChatFormat:
    return next(kind(template, added_ids) for kind in FORMATS if kind.matches(template, added_ids))
