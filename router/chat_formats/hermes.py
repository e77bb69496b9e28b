"""The Hermes format, which Qwen uses.

<tool_call>
{"name": ..., "arguments": {...}}
</tool_call>
"""

from moesaic.router.chat.json_calls import JsonCallFormat


class HermesFormat(JsonCallFormat):
    """A format in which each call is a JSON object between a pair of tags."""

    openers = ("<tool_call>",)
    before = ("\n",)
    between = ("\n", "</tool_call>", "\n", "<tool_call>", "\n")
    after = ("\n", "</tool_call>")
