"""Which format a template and a vocabulary are found to have."""

import pytest

from moesaic.router.chat_formats import detect_format
from moesaic.router.chat_formats.granite import GraniteFormat
from moesaic.router.chat_formats.harmony import HarmonyFormat
from moesaic.router.chat_formats.hermes import HermesFormat
from moesaic.router.chat_formats.plain import PlainFormat

HARMONY_IDS = {marker: token for token, marker in enumerate(HarmonyFormat.marker_texts)}


@pytest.mark.parametrize(
    ("template", "added_ids", "expected"),
    [
        ("", {}, PlainFormat),
        ("<think>", {"<tool_call>": 5}, PlainFormat),
        ("<tool_call>", {}, HermesFormat),
        ("<tool_call><function=", {}, PlainFormat),
        ("<tool_call><arg_key>", {}, PlainFormat),
        ('<|tool_call> <|"|>', {}, PlainFormat),
        ("<|tool_call|> <tool_call>", {}, GraniteFormat),
        ("<|channel|> <tool_call>", HARMONY_IDS, HarmonyFormat),
        ("<|channel|>", {"<|channel|>": 5}, PlainFormat),
    ],
)
def test_a_model_gets_the_first_format_that_matches_it(template, added_ids, expected):
    assert type(detect_format(template, added_ids)) is expected
