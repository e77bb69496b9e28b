"""What Moesaic 0.1.0 wrote."""

import json
from pathlib import Path

import pytest

STORED = Path(__file__).parent / "v0_1_0"
USER_KEY, LIMITED_KEY, ADMIN_KEY = "sk-search-test", "sk-trial-test", "sk-operator-test"


def stored_json(name):
    return json.loads((STORED / name).read_text())


def key_paths(value, prefix=""):
    """Every key of a JSON value with the kind of its value, through objects and lists."""
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, f"{prefix}[]")}
    if isinstance(value, dict):
        return {
            f"{prefix}: object",
            *(path for key, own in value.items() for path in key_paths(own, f"{prefix}.{key}")),
        }
    return {f"{prefix}: {'number' if type(value) in (int, float) else type(value).__name__}"}


def assert_answers_as_stored(client, checkpoint):
    stored = stored_json("answers.json")[checkpoint]
    reply = client.generate(stored["prompt"], max_tokens=8, temperature=0, ignore_eos=True, prompt_logprobs=0)
    assert list(reply.token_ids) == stored["token_ids"]
    # Kernel sets round differently, and this machine's may not be the one that made the file.
    logprobs = [entry.logprob for entry in reply.prompt_logprobs[1:]]
    assert logprobs == pytest.approx(stored["prompt_logprobs"], abs=1e-3)
