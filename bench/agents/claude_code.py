"""The Claude Code command line completes a turn with a tool call, against a scripted engine with Granite's template.

Both run in a network namespace that has only loopback, so this needs root.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from bench.agents.trial import (
    FINAL_ANSWER,
    LEAST_HIT_RATE,
    NOTE,
    TIMEOUT_S,
    isolate,
    report_shared_prefix,
    scripted_turn,
)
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


def run_trial(claude: Path, folder: Path) -> list[str]:
    """Returns what was missed."""
    home, project = folder / "home", folder / "project"
    home.mkdir()
    project.mkdir()
    (project / "note.txt").write_text(NOTE)
    calls = [{"name": "Read", "arguments": {"file_path": str(project / "note.txt")}}]
    with scripted_turn(folder, calls) as turn:
        result = run_claude_code(claude, home, project, turn.model, turn.url)
    print(f"Claude Code says: {result.get('result')}")
    if len(turn.prompts) != 2 or result["is_error"]:
        return [f"Claude Code made {len(turn.prompts)} requests, and did not complete a turn of two"]
    first, second = turn.prompts
    shared = report_shared_prefix(first, second)
    cached = min(result["usage"]["cache_read_input_tokens"], shared)  # the first answer was cached too
    print(f"{cached:,} of those came from the cache, which is {cached / len(first):.2%} of the first prompt.")
    checks = {
        "the file's text did not reach the model": NOTE in turn.tokenizer.decode(second),
        "the billing line reached the model": "x-anthropic-billing-header" not in turn.tokenizer.decode(second),
        "Claude Code did not show the answer": result["result"] == FINAL_ANSWER,
        f"under {LEAST_HIT_RATE:.0%} of the first prompt was cached": cached >= LEAST_HIT_RATE * len(first),
    }
    return [miss for miss, has_passed in checks.items() if not has_passed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("claude", type=Path, help="the program, from `npm install @anthropic-ai/claude-code`")
    arguments = isolate(__spec__.name, parser)
    with tempfile.TemporaryDirectory() as folder:
        misses = run_trial(arguments.claude.absolute(), Path(folder))
    exit_if_missed(misses)


if __name__ == "__main__":
    main()
