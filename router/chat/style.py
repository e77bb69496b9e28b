"""How an answer is to be read."""

from dataclasses import dataclass

from moesaic.router.chat.formats import ChatFormat
from moesaic.router.chat.harmony import HarmonyParser
from moesaic.router.chat.parser import AnswerParser, Opening, Parser


@dataclass(frozen=True)
class AnswerStyle:
    is_chat: bool
    opening: Opening
    tool_names: tuple[str, ...]
    text_is_json: bool

    def new_parser(self, chat: ChatFormat) -> Parser | None:
        """None if the answer is all text."""
        if chat.is_harmony and self.is_chat:
            return HarmonyParser(chat, bool(self.tool_names))
        is_plain = self.opening is Opening.TEXT and not self.tool_names
        return None if is_plain else AnswerParser(chat, self.opening, self.tool_names, self.text_is_json)
