"""Rendering tool calls through a chat template, and checking that the grammar and the parser give them back."""

import itertools
import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from bench.harness.template_model import QUESTION, TemplateModel
from moesaic.protos.inference_pb2 import GenerateReply
from moesaic.router.chat.calls.described_format import DescribedFormat
from moesaic.router.chat.calls.syntax import TaggedArguments
from moesaic.router.chat.format import ChatFormat

Call: TypeAlias = tuple[str, dict[str, Any]]

THOUGHT = "Let me look."
_TEXT = {"type": "string"}
_EDIT = {"type": "object", "properties": {"old": _TEXT, "new": _TEXT}, "required": ["old"]}
_PARAMETERS: dict[str, dict[str, Any]] = {
    "write_file": {"properties": {"path": _TEXT, "code": _TEXT}, "required": ["path"]},
    "search.v2": {
        "properties": {
            "limit": {"type": "integer", "minimum": 1},
            "ratio": {"type": "number"},
            "is_exact": {"type": "boolean"},
            "order": {"type": "string", "enum": ["new", "newest"]},
            "after": {"anyOf": [_TEXT, {"type": "null"}]},
            "edits": {"type": "array", "items": {"$ref": "#/$defs/edit"}},
            "extra": {"type": "object"},
        },
        "$defs": {"edit": _EDIT},
    },
    "ping": {"properties": {}, "additionalProperties": False},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": {"type": "object"} | rest}}
    for name, rest in _PARAMETERS.items()
]
STRINGS = {
    "code with leading spaces": "    def f(x):\n\treturn x  \n\n",
    "white space only": "\n \n",
    "an empty string": "",
    "quotes and backslashes": 'say "hi", \'ho\' \\n \\" {[ \\',
    "non-Latin text": "Привет, 世界 🙂 مرحبا",
    "a string that looks like a number": "007",
    "a string that looks like JSON": '{"a": [1, true]}',
}


@dataclass(frozen=True)
class Outcome:
    """How one case went."""

    case: str
    problem: str  # or "" if all is well
    is_ambiguous: bool  # whether the case has a string that the format cannot tell from its own markup


def ambiguous_texts(chat_format: ChatFormat) -> list[str]:
    """The texts that no string can contain in this format and vocabulary, since they would end it."""
    if not isinstance(chat_format, DescribedFormat) or not isinstance(chat_format.syntax.arguments, TaggedArguments):
        return []
    tags = chat_format.syntax.arguments
    ends = [tags.padding + end for end in tags.value_ends(chat_format.syntax.call_end)]
    return [end for end in ends if chat_format.markers.in_text(end) == end]


def message_with(calls: Sequence[Call]) -> dict[str, Any]:
    entries = [
        {"id": f"call_{index}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "reasoning": THOUGHT, "tool_calls": entries}


def check_model(model: TemplateModel, cuts: int, seed: int = 0) -> Iterator[Outcome]:
    """Run every case. `cuts` is how many times each answer is cut into random pieces, and cut off."""
    chooser = random.Random(seed)
    ambiguous = [json.dumps(text)[1:-1] for text in ambiguous_texts(model.format)]
    for case, calls in _cases(model).items():
        is_ambiguous = any(text in json.dumps(calls) for text in ambiguous)
        yield Outcome(case, round_trip_problem(model, calls, cuts, chooser), is_ambiguous)


def round_trip_problem(model: TemplateModel, calls: Sequence[Call], cuts: int, chooser: random.Random) -> str:
    """What goes wrong when these calls of `TOOLS` are rendered and read back, or ""."""
    options: dict[str, Any] = {"tools": TOOLS, "reasoning_effort": "high"}
    tokens = model.answer_tokens(message_with(calls), **options)
    prompt = model.prepare([QUESTION], **options)
    pieces = model.pieces(prompt, tokens)
    text = "".join(pieces)
    if model.format.stop_markers:  # which end the answer after its first call
        calls = calls[:1]
    expected = (THOUGHT if THOUGHT in text else "", "", _canonical(calls))
    for stream in [[text], pieces, *(random_pieces(text, chooser) for _ in range(cuts))]:
        reply = model.parse(prompt, stream)
        if (found := (reply.reasoning, reply.text, _canonical(read_calls(reply)))) != expected:
            return f"the parser gives {found}"

    forced = model.prepare([QUESTION], tool_choice="required", **options)
    ends = list(model.places_to_end(prompt, tokens))
    if len(tokens) not in ends or len(tokens) not in model.places_to_end(forced, tokens):
        return "the grammar refuses the call"

    for count in {*ends, *chooser.sample(range(len(pieces)), min(cuts, len(pieces)))}:
        begun = read_calls(model.parse(prompt, ["".join(pieces[:count])]))
        whole = begun[:-1] if begun and begun[-1][1] is None and count not in ends else begun
        if _canonical(whole) != _canonical(calls[: len(whole)]):
            return f"the first {count} tokens pass for the whole calls {whole}"
    return ""


def random_pieces(text: str, chooser: random.Random) -> list[str]:
    cuts = sorted(chooser.choices(range(len(text) + 1), k=chooser.randint(1, len(text) // 3 + 1)))
    return [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]


def read_calls(reply: GenerateReply) -> list[tuple[str, Any]]:
    """Each call's name and arguments. Arguments that are not valid JSON are None."""
    calls = []
    for call in reply.tool_calls:
        try:
            calls.append((call.name, json.loads(call.arguments)))
        except ValueError:
            calls.append((call.name, None))
    return calls


def _canonical(calls: Sequence[tuple[str, Any]]) -> str:
    """As JSON, in which 1 and true differ. Some templates sort keys."""
    return json.dumps(calls, sort_keys=True, ensure_ascii=False)


def _cases(model: TemplateModel) -> dict[str, list[Call]]:
    simple: Call = ("write_file", {"path": "a.py", "code": "x"})
    own_call = model.tokenizer.decode(model.answer_tokens(message_with([simple]), tools=TOOLS))
    # Each tag on a line of its own, with a word after it. So no two are in the order that would end a string.
    own_tags = own_call.replace(">", ">\nword\n").replace("]", "]\nword\n")
    markers = f"{own_tags} {' '.join(model.format.marker_texts)}"
    strings = STRINGS | {"the format's own markers": markers, "a whole call inside a string": own_call}
    cases: dict[str, list[Call]] = {
        case: [("write_file", {"path": text, "code": text})] for case, text in strings.items()
    }
    nested = [{"old": text, "new": ""} for text in (*STRINGS.values(), markers)]
    scalars = {"limit": 10, "ratio": -1.5e-07, "is_exact": False, "order": "new", "after": None}
    return cases | {
        "numbers and constants": [("search.v2", scalars)],
        "a string where null is allowed": [("search.v2", {"after": " 12 "})],
        "arrays and objects": [("search.v2", {"edits": nested, "extra": {"a b": [None, True, {}, []], "ключ": 1}})],
        "an argument that the schema does not name": [("write_file", {"path": "a", "mode": 420, "owner": "me"})],
        "no arguments": [("ping", {})],
        "several calls": [simple, ("ping", {}), ("search.v2", {"order": "newest"})],
    }
