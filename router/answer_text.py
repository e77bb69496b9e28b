"""One answer's tokens as thoughts, text and tool calls, up to a stop string."""

from moesaic.protos.inference_pb2 import FINISH_REASON_STOP, FINISH_REASON_TOOL_CALLS, FinishReason, GenerateReply
from moesaic.router.detokenizer import Detokenizer
from moesaic.router.prompts import Prompt
from moesaic.router.tokenizer import Tokenizer


class AnswerText:
    def __init__(self, prompt: Prompt, tokenizer: Tokenizer) -> None:
        self._parser = prompt.style.new_parser(tokenizer.chat)
        signs = self._parser.signs_by_token if self._parser else None
        self._detokenizer = Detokenizer(tokenizer.token_bytes, prompt.tokens, list(prompt.sampling.stop), signs)
        self._min_tokens = prompt.sampling.min_tokens
        self._count = 0

    @property
    def stopped(self) -> bool:
        """Whether a stop string has ended the answer, which its worker does not know."""
        return self._detokenizer.stopped

    def add(self, token: int, finish_reason: FinishReason, reply: GenerateReply) -> None:
        """Write to `reply` what is now certain, and why the answer ends if it does."""
        self._count += 1
        text = ""
        if finish_reason != FINISH_REASON_STOP:  # a stop token is not part of the text
            may_stop = self._count > self._min_tokens and (not self._parser or self._parser.may_stop)
            text = self._detokenizer.push(token, may_stop)
        elif self._parser and self._parser.calls:
            finish_reason = FINISH_REASON_TOOL_CALLS
        if finish_reason:
            text += self._detokenizer.flush()
        if self.stopped:
            finish_reason = FINISH_REASON_STOP
        if self._parser:
            self._parser.push(text, reply, last=bool(finish_reason))
        else:
            reply.text = text
        if finish_reason:
            reply.finish_reason = finish_reason
