"""For each chat template in a folder: whether tool calls that it renders come back through the grammar and parser."""

import argparse
import tempfile
from pathlib import Path

from bench.harness.misses import exit_if_missed
from bench.harness.round_trip import ambiguous_texts, check_model
from bench.harness.template_model import TemplateModel, usual_tokens
from moesaic.protos.errors import InvalidRequestError
from moesaic.router.chat.templates.probes import shows_tools
from moesaic.router.chat_formats import detect_format


def check_template(path: Path, cuts: int, seed: int) -> bool:
    """Print how the template does with tokens for its markers, and without them if its format allows that."""
    template = path.read_text()
    tokens = usual_tokens(template)
    if not detect_format(template, dict.fromkeys(tokens, 0)).has_tools and not shows_tools(template):
        print(f"{path.stem}: it has no tools, so requests with tools are refused")
        return True
    is_good = True
    for vocabulary, markers in (("markers as tokens", tokens), ("markers as text", [])):
        if not markers and not detect_format(template, {}).has_tools:
            continue
        with tempfile.TemporaryDirectory() as folder:
            model = TemplateModel(Path(folder), template, markers)
        title = f"{path.stem}, {type(model.format).__name__}, {vocabulary}"
        try:
            outcomes = list(check_model(model, cuts, seed))
        except InvalidRequestError as error:
            print(f"{title}: FAILED: {error}")
            is_good = False
            continue
        problems = [outcome for outcome in outcomes if outcome.problem]
        print(f"{title}: {len(outcomes) - len(problems)} of {len(outcomes)} cases come back")
        for outcome in problems:
            if outcome.is_ambiguous:
                ends = " or ".join(map(repr, ambiguous_texts(model.format)))
                print(f"  ambiguous: {outcome.case}, since a string ends at {ends}")
            else:
                print(f"  FAILED: {outcome.case}: {outcome.problem:.300}")
                is_good = False
    return is_good


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with chat templates, as files that end in .jinja")
    parser.add_argument("--cuts", type=int, default=50, help="how often each answer is cut into pieces, and cut off")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.glob("*.jinja"))
    if not paths:
        parser.error(f"{arguments.folder} has no files that end in .jinja")
    exit_if_missed([path.stem for path in paths if not check_template(path, arguments.cuts, arguments.seed)])


if __name__ == "__main__":
    main()
