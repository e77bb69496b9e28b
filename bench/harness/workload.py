"""The standard workload's prompts: 128 tokens of real text in, 64 tokens out, greedy, with EOS ignored."""

import random
from pathlib import Path
from pydoc_data.topics import topics

from moesaic.router.text.tokenizer import Tokenizer

PROMPT_TOKENS, OUTPUT_TOKENS = 128, 64


class Prompts:
    """Passages of the Python language reference, which comes with Python.

    No two begin alike, so no prefix cache helps. Instances with one seed give the same prompts in the same order.
    """

    def __init__(self, model_folder: Path, length: int = PROMPT_TOKENS, seed: int | None = None) -> None:
        text = " ".join(" ".join(dict.fromkeys(topics.values())).split())
        self._tokens: list[int] = Tokenizer(model_folder).encode(text).ids
        self._length = length
        openings = {tuple(self._tokens[start : start + 8]): start for start in range(len(self._tokens) - length)}
        self._starts = random.Random(seed).sample(list(openings.values()), len(openings))

    def take(self, count: int) -> list[list[int]]:
        if count > len(self._starts):
            raise ValueError(f"the text has only {len(self._starts)} unused prompts of {self._length} tokens")
        starts = [self._starts.pop() for _ in range(count)]
        return [self._tokens[start : start + self._length] for start in starts]
