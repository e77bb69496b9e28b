"""A stream's resume token, and the checks of what a client sends back with it.

The token is not signed. Its fields decide nothing that a request could not ask for itself, and each is checked.
"""

import datetime
import hashlib
import secrets
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from google.protobuf.message import DecodeError
from llguidance import LLMatcher, LLTokenizer

from moesaic.protos.contracts.grammar_vocabulary import parser_limits
from moesaic.protos.errors import InvalidRequestError
from moesaic.protos.inference_pb2 import GenerateRequest, ReceivedAnswer, Sampling
from moesaic.protos.wording import counted, excerpt
from moesaic.protos.worker_pb2 import PromptImage, ResumeToken
from moesaic.router.messages.validation import check_count, check_tokens

_VERSION = 1
MAX_TOKEN_BYTES = 8192


@dataclass(frozen=True)
class Received:
    """What a client already has of one answer."""

    tokens: "array[int]"
    prompt_logprobs: int
    routed_tokens: int


def cannot_resume(reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"the stream cannot be resumed: {reason}", "resume")


def token_for(request: GenerateRequest, deployment: str) -> ResumeToken:
    """The token that the request brings, or else a new one, which `seal` completes."""
    if not request.HasField("resume"):
        seed = secrets.randbits(63)
        now = datetime.datetime.now().isoformat()
        return ResumeToken(version=_VERSION, deployment=deployment, seed=seed, time=now, id_seed=secrets.token_hex(12))
    check_count("the resume token", len(request.resume.token), "bytes", MAX_TOKEN_BYTES)
    try:
        token = ResumeToken.FromString(request.resume.token)
        if token.version > _VERSION:
            raise cannot_resume("its token is from a later release")
        datetime.datetime.fromisoformat(token.time)
        is_whole = token.version == _VERSION and token.max_tokens > 0
    except (DecodeError, ValueError):
        is_whole = False
    if not is_whole:
        raise cannot_resume("its token is not the resume_token of a reply")
    if token.deployment != deployment:
        raise cannot_resume(f"it began on the deployment {excerpt(token.deployment, 200)}, and this is {deployment!r}")
    return token


def seal(
    token: ResumeToken, prompt: Sequence[int], images: Sequence[PromptImage], sampling: Sampling, is_resumed: bool
) -> None:
    """Tie a new token to the prepared request, or check that a resumed request has been prepared as it was before."""
    content = array("i", prompt).tobytes() + b"".join(image.digest for image in images)
    digest = hashlib.sha256(content + sampling.SerializeToString(deterministic=True)).digest()[:12]
    if is_resumed and digest != token.digest:
        raise cannot_resume("its prompt or its sampling options are not those that it began with")
    token.digest = digest
    token.max_tokens = sampling.max_tokens


def read_received(
    request: GenerateRequest, prompt_tokens: int, sampling: Sampling, vocab_size: int, most_tokens: int
) -> list[Received]:
    """What the client has of each answer. `sampling` has its defaults, so its max_tokens fits the context."""
    answers = request.resume.answers
    if len(answers) != sampling.n:
        raise cannot_resume(f"it has {counted(sampling.n, 'answer')}, and resume.answers has {len(answers):,}")
    check_count("resume", sum(len(answer.token_ids) for answer in answers), "tokens in all", most_tokens)
    for index, answer in enumerate(answers):
        count = len(answer.token_ids)
        if count > sampling.max_tokens:
            raise cannot_resume(f"answer {index} has {count:,} tokens, and max_tokens is {sampling.max_tokens:,}")
        check_tokens("resume", answer.token_ids, vocab_size)
        scores = prompt_tokens if sampling.HasField("prompt_logprobs") and not index else 0
        _check_reported(index, answer, "prompt_logprobs", scores)
        routed = prompt_tokens + count - 1 if request.return_routed_experts else 0
        _check_reported(index, answer, "routed_tokens", routed)
    return [Received(array("i", one.token_ids), one.prompt_logprobs, one.routed_tokens) for one in answers]


def check_grammar(received: Sequence[Received], sampling: Sampling, grammar: str, tokenizer: LLTokenizer) -> None:
    """Refuse received tokens that the grammar forbids, since parsers rely on it."""
    start = LLMatcher(tokenizer, grammar, log_level=0, limits=parser_limits())
    stop_ids = set(sampling.stop_token_ids)
    for index, answer in enumerate(received):
        tokens = answer.tokens.tolist()
        if tokens and tokens[-1] in stop_ids:  # which workers do not pass to the grammar either
            tokens.pop()
        if tokens and not start.deep_copy().consume_tokens(tokens):
            raise cannot_resume(f"the request's schema, grammar or tools do not allow the tokens of answer {index}")


def _check_reported(index: int, answer: ReceivedAnswer, field: str, due: int) -> None:
    """Check a count that the client reports. It must be `due` if the answer has a token, and else at most that."""
    count = getattr(answer, field)
    least = due if answer.token_ids else 0
    if not least <= count <= due:
        expected = f"{due:,}" if least == due else f"from 0 to {due:,}"
        raise cannot_resume(f"{field} of answer {index} must be {expected}, not {count:,}")
