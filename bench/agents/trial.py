"""What the trials of coding agents share: a network with only loopback, and a scripted turn with one tool call."""

import argparse
import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

LEAST_HIT_RATE = 0.9
FINAL_ANSWER = "The note has been read."
NOTE = "The kettle is in the attic."
TIMEOUT_S = 120


class Turn(NamedTuple):
    model: str
    url: str
    tokenizer: Tokenizer
    prompts: list[list[int]]  # those that have reached the engine so far


def isolate(module: str, parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Start `module` again in a network namespace of its own, and there return its arguments."""
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.isolated:
        os.execvp("unshare", ["unshare", "--net", sys.executable, "-m", module, "--isolated", *sys.argv[1:]])
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("This network namespace has more than loopback.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    return arguments


@contextmanager
def scripted_turn(folder: Path, calls: list[dict[str, Any]]) -> Iterator[Turn]:
    """A cluster whose first answer makes these calls, and whose next answer is text."""
    from tests.support.scripted import MODEL, ScriptedCluster
    from tests.support.tokenizers import EOS, chat_tokenizer, write_tokenizer

    tokenizer = chat_tokenizer("granite")
    with ScriptedCluster(write_tokenizer(folder, tokenizer, _granite_template()), batch_tokens=8192) as cluster:
        script = cluster.script
        script.tokens = [*tokenizer.encode(f"<|tool_call|>{json.dumps(calls)}").ids, EOS]
        run_step = script.run

        def answer_by_turn(plan: object) -> object:
            outputs = run_step(plan)
            if any(token.token_id == EOS for output in outputs for token in output.tokens):
                script.tokens = [*tokenizer.encode(FINAL_ANSWER).ids, EOS]
            return outputs

        script.run = answer_by_turn
        yield Turn(MODEL, cluster.url, tokenizer, script.prompts)


def report_shared_prefix(first: list[int], second: list[int]) -> int:
    """Print and return the number of tokens with which both prompts begin."""
    shared = next((index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(first))
    print(f"Prompts of {len(first):,} and {len(second):,} one-byte tokens share their first {shared:,}.")
    return shared


def _granite_template() -> str:
    from huggingface_hub import hf_hub_download

    from moesaic.cluster.config.schema import DEFAULT_MODEL

    config = Path(hf_hub_download(DEFAULT_MODEL, "tokenizer_config.json", local_files_only=True))
    return str(json.loads(config.read_text())["chat_template"])
