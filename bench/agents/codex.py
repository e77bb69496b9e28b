"""The Codex command line completes a turn with a tool call, against a scripted engine with Granite's chat template.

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

CALLS = [{"name": "exec_command", "arguments": {"cmd": "cat note.txt"}}]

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


def run_trial(codex: Path, folder: Path) -> list[str]:
    """Returns what was missed."""
    with scripted_turn(folder, CALLS) as turn:
        events = run_codex(codex, folder, turn.model, turn.url)
    if len(turn.prompts) != 2 or events[-1]["type"] != "turn.completed":
        return [f"Codex made {len(turn.prompts)} requests, and did not complete a turn of two"]
    first, second = turn.prompts
    report_shared_prefix(first, second)
    cached = events[-1]["usage"]["cached_input_tokens"]
    print(f"Of the second, {cached:,} came from the cache, which also holds the first answer.")
    checks = {
        "the command's output did not reach the model": NOTE in turn.tokenizer.decode(second),
        "Codex did not show the answer": any(event.get("item", {}).get("text") == FINAL_ANSWER for event in events),
        f"under {LEAST_HIT_RATE:.0%} of the first prompt was cached": cached >= LEAST_HIT_RATE * len(first),
    }
    return [miss for miss, has_passed in checks.items() if not has_passed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("codex", type=Path, help="the program, from `npm install @openai/codex`")
    arguments = isolate(__spec__.name, parser)
    Path("build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="build") as folder:  # Codex does not want its home under /tmp
        misses = run_trial(arguments.codex.absolute(), Path(folder).absolute())
    exit_if_missed(misses)


if __name__ == "__main__":
    main()
