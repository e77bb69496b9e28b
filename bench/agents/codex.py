"""The Codex command line completes a turn with a tool call, against a scripted engine with Granite's chat template.

Both run in a network namespace that has only loopback, so this needs root.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from bench.harness.misses import exit_if_missed

LEAST_HIT_RATE = 0.9
FINAL_ANSWER = "The note has been read."
NOTE = "The kettle is in the attic."
CALLS = [{"name": "exec_command", "arguments": {"cmd": "cat note.txt"}}]
TIMEOUT_S = 120

# Only the provider is needed to use Moesaic. The rest switches off Codex's own calls to OpenAI.
CONFIG = """\
model = "{model}"
model_provider = "moesaic"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false
features.apps = false

[model_providers.moesaic]
name = "Moesaic"
base_url = "{url}/v1"
"""


def run_codex(codex: Path, home: Path, model: str, url: str) -> list[dict[str, Any]]:
    """Run one turn, and return Codex's events."""
    (home / "config.toml").write_text(CONFIG.format(model=model, url=url))
    with tempfile.TemporaryDirectory() as project:
        Path(project, "note.txt").write_text(NOTE)
        finished = subprocess.run(
            [codex, "exec", "--json", "--skip-git-repo-check", "What does note.txt say?"],
            cwd=project,
            env={"PATH": os.environ["PATH"], "HOME": str(home), "CODEX_HOME": str(home)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            timeout=TIMEOUT_S,
        )
    print(finished.stdout.decode(), end="")
    return [json.loads(line) for line in finished.stdout.splitlines()]


def run_trial(codex: Path, template: str, folder: Path) -> list[str]:
    """Returns what was missed."""
    from tests.support.scripted import MODEL, ScriptedCluster
    from tests.support.tokenizers import EOS, chat_tokenizer, write_tokenizer

    tokenizer = chat_tokenizer("granite")
    with ScriptedCluster(write_tokenizer(folder, tokenizer, template), batch_tokens=8192) as cluster:
        script = cluster.script
        script.tokens = [*tokenizer.encode(f"<|tool_call|>{json.dumps(CALLS)}").ids, EOS]
        run_step = script.run

        def answer_by_turn(plan: object) -> object:
            """Once the call has been made, the next answer is text."""
            outputs = run_step(plan)
            if any(token.token_id == EOS for output in outputs for token in output.tokens):
                script.tokens = [*tokenizer.encode(FINAL_ANSWER).ids, EOS]
            return outputs

        script.run = answer_by_turn
        events = run_codex(codex, folder, MODEL, cluster.url)
    if len(script.prompts) != 2 or events[-1]["type"] != "turn.completed":
        return [f"Codex made {len(script.prompts)} requests, and did not complete a turn of two"]
    first, second = script.prompts
    shared = next((index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(first))
    cached = events[-1]["usage"]["cached_input_tokens"]
    print(f"Prompts of {len(first):,} and {len(second):,} one-byte tokens share their first {shared:,}.")
    print(f"Of the second, {cached:,} came from the cache, which also holds the first answer.")
    checks = {
        "the command's output did not reach the model": NOTE in tokenizer.decode(second),
        "Codex did not show the answer": any(event.get("item", {}).get("text") == FINAL_ANSWER for event in events),
        f"under {LEAST_HIT_RATE:.0%} of the first prompt was cached": cached >= LEAST_HIT_RATE * len(first),
    }
    return [miss for miss, has_passed in checks.items() if not has_passed]


def granite_template() -> str:
    from huggingface_hub import hf_hub_download

    from moesaic.cluster.config.schema import DEFAULT_MODEL

    config = Path(hf_hub_download(DEFAULT_MODEL, "tokenizer_config.json", local_files_only=True))
    return str(json.loads(config.read_text())["chat_template"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("codex", type=Path, help="the program, from `npm install @openai/codex`")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.isolated:
        os.execvp("unshare", ["unshare", "--net", sys.executable, "-m", __spec__.name, "--isolated", *sys.argv[1:]])
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("This network namespace has more than loopback.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    Path("build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="build") as folder:  # Codex does not want its home under /tmp
        misses = run_trial(arguments.codex.absolute(), granite_template(), Path(folder).absolute())
    exit_if_missed(misses)


if __name__ == "__main__":
    main()
