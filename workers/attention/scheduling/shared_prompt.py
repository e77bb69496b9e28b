"""What the answers to one prompt have in common. A worker holds it once, however many answers there are."""

import bisect
from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import overload

from moesaic.protos.contracts.kv_blocks import extend_block_keys
from moesaic.protos.inference_pb2 import Sampling
from moesaic.protos.worker_pb2 import Job


class SharedPrompt:
    """A prompt with its sampling options and grammar, and the tables that follow from them."""

    def __init__(self, job: Job, grammar: str = "") -> None:
        self.tokens = array("i", job.prompt)
        self.grammar = grammar
        self.tenant = job.tenant
        self.sampling = Sampling()
        self.sampling.CopyFrom(job.sampling)  # a part of the job would keep all of it in memory
        self.stop_ids = array("i", sorted(job.sampling.stop_token_ids))

    def is_stop(self, token: int) -> bool:
        place = bisect.bisect_left(self.stop_ids, token)
        return place < len(self.stop_ids) and self.stop_ids[place] == token

    @cached_property
    def block_keys(self) -> list[bytes]:
        return extend_block_keys([], self.tokens, self.tenant)


class Tokens(Sequence[int]):
    """A shared prompt and one answer's output, read as one list."""

    def __init__(self, prompt: "array[int]", output: "array[int]") -> None:
        self._prompt = prompt
        self._output = output

    def __len__(self) -> int:
        return len(self._prompt) + len(self._output)

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> list[int]: ...

    def __getitem__(self, index: int | slice) -> int | list[int]:
        length = len(self._prompt)
        places = range(length + len(self._output))[index]
        if isinstance(places, int):
            return self._prompt[places] if places < length else self._output[places - length]
        if places.step != 1:
            return [self[place] for place in places]
        in_output = self._output[max(places.start - length, 0) : max(places.stop - length, 0)]
        return (self._prompt[places.start : places.stop] + in_output).tolist()
