"""Turning what a step has made for one sequence into entries of its router's report."""

from collections.abc import Callable

from moesaic.protos.worker_pb2 import Progress
from moesaic.workers.attention.grammars.compiler import unenforceable
from moesaic.workers.attention.scheduling.sequence import Sequence
from moesaic.workers.attention.scheduling.step import ChunkOutput
from moesaic.workers.attention.scheduling.token_rules import allows

_NO_TOKEN_LEFT = "allowed_token_ids, bad_words and the form of the answer together leave no token that may come next"


def fill_progress(
    progress: Progress, new_entry: Callable[[], Progress], sequence: Sequence, output: ChunkOutput, mask: bytes | None
) -> Progress:
    """Fill `progress` from a committed output, with a new entry for each further token. Returns the last entry."""
    progress.position = sequence.computed
    progress.prompt_logprobs.extend(output.prompt_scores)
    if output.routed_experts:
        progress.routed_experts.CopyFrom(output.routed_experts)
    if mask and output.tokens and not allows(mask, output.tokens[0].token_id):
        progress.error = _NO_TOKEN_LEFT if sequence.rules else str(unenforceable("it does not allow the next token"))
        progress.is_invalid = True
    elif output.error:
        progress.error = output.error
    for position, token in enumerate(output.tokens, sequence.length - len(output.tokens)):
        if progress.HasField("token_id"):
            progress = new_entry()
        progress.position = position
        progress.token_id = token.token_id
        if sequence.sampling.HasField("logprobs"):
            progress.logprob.CopyFrom(token)
    if finish_reason := sequence.finish_reason:
        progress.finish_reason = finish_reason
    return progress
