"""The Claude Code command line completes a turn with a tool call, against a scripted engine with Granite's template.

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

from bench.agents.codex import FINAL_ANSWER, LEAST_HIT_RATE, NOTE, TIMEOUT_S, granite_template
from bench.harness.misses import exit_if_missed


def run_claude_code(claude: Path, home: Path, project: Path, model: str, url: str) -> dict[str, Any]:
    """Run one turn, and return Claude Code's result."""
    settings = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "made-up", "ANTHROPIC_MODEL": model}
    finished = subprocess.run(
        [claude, "--print", "--output-format", "json", "What does note.txt say?"],
        cwd=project,
        env={"PATH": os.environ["PATH"], "HOME": str(home), **settings},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        timeout=TIMEOUT_S,
    )
    return dict(json.loads(finished.stdout))


def run_trial(claude: Path, template: str, folder: Path) -> list[str]:
    """Returns what was missed."""
    from tests.support.scripted import MODEL, ScriptedCluster
    from tests.support.tokenizers import EOS, chat_tokenizer, write_tokenizer

    home, project = folder / "home", folder / "project"
    home.mkdir()
    project.mkdir()
    (project / "note.txt").write_text(NOTE)
    calls = [{"name": "Read", "arguments": {"file_path": str(project / "note.txt")}}]
    tokenizer = chat_tokenizer("granite")
    with ScriptedCluster(write_tokenizer(folder, tokenizer, template), batch_tokens=8192) as cluster:
        script = cluster.script
        script.tokens = [*tokenizer.encode(f"<|tool_call|>{json.dumps(calls)}").ids, EOS]
        run_step = script.run

        def answer_by_turn(plan: object) -> object:
            outputs = run_step(plan)
            if any(token.token_id == EOS for output in outputs for token in output.tokens):
                script.tokens = [*tokenizer.encode(FINAL_ANSWER).ids, EOS]
            return outputs

        script.run = answer_by_turn
        result = run_claude_code(claude, home, project, MODEL, cluster.url)
    print(f"Claude Code says: {result.get('result')}")
    if len(script.prompts) != 2 or result["is_error"]:
        return [f"Claude Code made {len(script.prompts)} requests, and did not complete a turn of two"]
    first, second = script.prompts
    shared = next((index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(first))
    cached = min(result["usage"]["cache_read_input_tokens"], shared)  # the first answer was cached too
    print(f"Prompts of {len(first):,} and {len(second):,} one-byte tokens share their first {shared:,}.")
    print(f"{cached:,} of those came from the cache, which is {cached / len(first):.2%} of the first prompt.")
    checks = {
        "the file's text did not reach the model": NOTE in tokenizer.decode(second),
        "the billing line reached the model": "x-anthropic-billing-header" not in tokenizer.decode(second),
        "Claude Code did not show the answer": result["result"] == FINAL_ANSWER,
        f"under {LEAST_HIT_RATE:.0%} of the first prompt was cached": cached >= LEAST_HIT_RATE * len(first),
    }
    return [miss for miss, has_passed in checks.items() if not has_passed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("claude", type=Path, help="the program, from `npm install @anthropic-ai/claude-code`")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.isolated:
        os.execvp("unshare", ["unshare", "--net", sys.executable, "-m", __spec__.name, "--isolated", *sys.argv[1:]])
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("This network namespace has more than loopback.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with tempfile.TemporaryDirectory() as folder:
        misses = run_trial(arguments.claude.absolute(), granite_template(), Path(folder))
    exit_if_missed(misses)


if __name__ == "__main__":
    main()
