"""Writing the bodies of requests, after learning from the server how it counts tokens and what it accepts."""

import dataclasses
import time
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from moesaic.cluster.load.prompts import PromptWriter, random_words
from moesaic.cluster.load.server import Outcome, Server
from moesaic.cluster.load.workloads import Request, Shape
from moesaic.protos.errors import UnavailableError

_PROBE_WORDS = (8, 136)
_REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)


@dataclass(frozen=True)
class Bodies:
    """Turns a workload's entries into requests."""

    model: str | None  # for the requests that name none
    is_chat: bool
    overrides: dict[str, Any]  # they replace any other field, and None removes it
    prompts: PromptWriter
    ignores_eos: bool = True

    def request(self, entry: Shape | Request, number: int) -> Request:
        if isinstance(entry, Request):
            return self._completed(entry.route, entry.body)
        prompt = self.prompts.write(entry.prompt_tokens, entry.shared, str(number))
        return self.for_prompt(prompt, entry.output_tokens)

    def for_prompt(self, prompt: str, output_tokens: int) -> Request:
        body = {"max_tokens": output_tokens, "temperature": 0, "ignore_eos": self.ignores_eos or None}
        if self.is_chat:
            return self._completed("chat/completions", body | {"messages": [{"role": "user", "content": prompt}]})
        return self._completed("completions", body | {"prompt": prompt})

    def _completed(self, route: str, body: dict[str, Any]) -> Request:
        ours = {"model": body.get("model") or self.model, "stream_options": {"include_usage": True}}
        return Request(route, {name: v for name, v in (body | ours | self.overrides).items() if v is not None})


async def fit_to_server(bodies: Bodies, server: Server) -> Bodies:
    """Send two short requests, which are not measured. Their token counts show how long a prompt must be."""
    short = await _probe(bodies, server, _PROBE_WORDS[0])
    if short.status in _REFUSALS:  # ignore_eos is not part of OpenAI's API
        bodies = dataclasses.replace(bodies, ignores_eos=False)
        short = await _probe(bodies, server, _PROBE_WORDS[0])
    if short.error:
        has_hint = bodies.is_chat and "template" in short.error
        hint = "; a model without a chat template needs --api completions" if has_hint else ""
        raise UnavailableError(f"a first request to {server.name} failed: {short.error}{hint}")
    long = await _probe(bodies, server, _PROBE_WORDS[1])
    if not short.prompt_tokens or not long.prompt_tokens or long.prompt_tokens <= short.prompt_tokens:
        return bodies
    per_word = (long.prompt_tokens - short.prompt_tokens) / (_PROBE_WORDS[1] - _PROBE_WORDS[0])
    fixed_tokens = max(0.0, short.prompt_tokens - per_word * _PROBE_WORDS[0])
    return dataclasses.replace(bodies, prompts=PromptWriter(bodies.prompts.seed, per_word, fixed_tokens))


async def _probe(bodies: Bodies, server: Server, words: int) -> Outcome:
    request = bodies.for_prompt(random_words("probe", words), 1)
    return await server.send(request, Outcome(time.perf_counter()))
