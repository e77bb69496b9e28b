"""A model that consists of a chat template and a made-up vocabulary, behind the router's own code for prompts."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Unpack

import tokenizers
from llguidance import LLMatcher

from moesaic.protos.contracts.grammar_vocabulary import grammar_tokenizer, parser_limits
from moesaic.protos.contracts.settings import DeploymentSettings
from moesaic.protos.inference_pb2 import GenerateReply
from moesaic.router.chat_formats import FORMATS, detect_format
from moesaic.router.messages.build_request import RequestOptions, build_request
from moesaic.router.messages.join_replies import join_replies
from moesaic.router.prompts.builder import PreparedPrompt, PromptBuilder
from moesaic.router.text.detokenizer import Detokenizer

QUESTION = {"role": "user", "content": "Go on."}
_CONTEXT_TOKENS = 1 << 17
_ENDS = ("<s>", "</s>")
_PROBE = "probe-of-an-answer"


def usual_tokens(template: str) -> list[str]:
    """The markers of the template's format. The family's real vocabulary has a token for each that it uses."""
    every_marker = (marker for kind in FORMATS for marker in kind.marker_texts)
    chat_format = detect_format(template, dict.fromkeys(every_marker, 0))
    return list(filter(None, [*chat_format.marker_texts, getattr(chat_format, "result_marker", "")]))


class TemplateModel:
    """Its vocabulary has a token for each byte, and one for each of `markers`. Its files are written to `folder`."""

    def __init__(self, folder: Path, template: str, markers: Sequence[str]) -> None:
        byte_level = tokenizers.pre_tokenizers.ByteLevel
        pieces = [*_ENDS, *sorted(byte_level.alphabet())]
        backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
        backend.pre_tokenizer = byte_level(add_prefix_space=False, use_regex=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens([*_ENDS, *markers])
        backend.save(str(folder / "tokenizer.json"))
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": _ENDS[0], "eos_token": _ENDS[1]}
        (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
        self.builder = PromptBuilder(DeploymentSettings("m", "m", folder, backend.get_vocab_size(), _CONTEXT_TOKENS))
        self.tokenizer = self.builder.tokenizer
        self.format = detect_format(template, self.tokenizer.added_ids)

    def prepare(self, messages: list[Any], **options: Unpack[RequestOptions]) -> PreparedPrompt:
        return self.builder.prepare([build_request(messages, options).SerializeToString()], "", _CONTEXT_TOKENS)[0]

    def tokens(self, messages: list[Any], **options: Unpack[RequestOptions]) -> list[int]:
        return self.builder.tokenize(build_request(messages, options).SerializeToString())

    def text(self, messages: list[Any], **options: Any) -> str:
        return self.tokenizer.decode(self.tokens(messages, **options))

    def answer_tokens(self, message: dict[str, Any], **options: Any) -> list[int]:
        """The tokens that the template gives an answer to `QUESTION`, without those that end the turn."""
        prompt = self.tokens([QUESTION], **options)
        options["add_generation_prompt"] = False
        whole = self.tokens([QUESTION, message], **options)
        differences = (index for index, token in enumerate(prompt) if whole[index : index + 1] != [token])
        answer = whole[next(differences, len(prompt)) :]
        stops = [index for index, token in enumerate(answer) if token in self.builder.vocabulary.eos_ids]
        if stops:
            return answer[: stops[0]]
        plain = self.text([QUESTION, {"role": "assistant", "content": _PROBE}], **options)
        turn_end = self.tokenizer.encode(plain.partition(_PROBE)[2], add_special_tokens=False).ids
        return answer[: -len(turn_end)] if turn_end and answer[-len(turn_end) :] == turn_end else answer

    def pieces(self, prompt: PreparedPrompt, tokens: Sequence[int]) -> list[str]:
        """What each token gives the parser."""
        return list(map(Detokenizer(self.tokenizer, prompt.tokens, (), prompt.stops.placeholders).push, tokens))

    def parse(self, prompt: PreparedPrompt, pieces: Sequence[str]) -> GenerateReply:
        parser = self.builder.new_parser(prompt)
        if not parser:
            return GenerateReply(text="".join(pieces))
        replies = [GenerateReply() for _ in pieces]
        for count, (piece, reply) in enumerate(zip(pieces, replies, strict=True), 1):
            parser.push(piece, reply, last=count == len(pieces))
        return join_replies(replies)

    def matcher(self, prompt: PreparedPrompt) -> LLMatcher:
        return LLMatcher(
            grammar_tokenizer(self.builder.vocabulary), prompt.grammar, log_level=0, limits=parser_limits()
        )

    def places_to_end(self, prompt: PreparedPrompt, tokens: Sequence[int]) -> Iterator[int]:
        """The counts of tokens after which the grammar lets the answer end, up to the first token that it forbids."""
        matcher = self.matcher(prompt)
        end = self.tokenizer.added_ids[_ENDS[1]]
        for count, token in enumerate([*tokens, end]):
            mask = matcher.compute_bitmask()
            if mask[end // 8] >> end % 8 & 1 and not matcher.is_error():
                yield count
            if not (mask[token // 8] >> token % 8 & 1 and matcher.consume_token(token)):
                return
