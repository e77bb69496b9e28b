"""How an answer is to be read."""

from dataclasses import dataclass

from moesaic.router.chat.formats import ChatFormat
from moesaic.router.chat.harmony import HarmonyParser
from moesaic.router.chat.parser import AnswerParser, Opening, Parser


@dataclass(frozen=True)
class AnswerStyle:
    is_chat: bool
    opening: Opening
    with_tools: bool
    text_is_json: bool

    def new_parser(self, chat: ChatFormat) -> Parser | None:
        """None if the answer is all text."""
        if chat.is_harmony and self.is_chat:
            return HarmonyParser(chat, self.with_tools)
        is_plain = self.opening is Opening.TEXT and not self.with_tools
        return None if is_plain else AnswerParser(chat, self.opening, self.with_tools, self.text_is_json)
