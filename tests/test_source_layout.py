"""The rules about folders that import-linter cannot state."""

import ast
import graphlib
from collections import Counter, defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = [path for top in ("cluster", "protos", "router", "workers") for path in (ROOT / top).rglob("*.py")]


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_no_folder_has_more_than_twelve_modules():
    sizes = Counter(path.parent for path in SOURCES if path.name != "__init__.py")
    assert not [folder for folder, size in sizes.items() if size > 12]


def test_no_folders_import_each_other_not_even_a_parent_and_its_child():
    imports = defaultdict(set)
    for path in SOURCES:
        for name in imported_names(path):
            if name.startswith("moesaic."):
                target = ROOT.joinpath(*name.split(".")[1:])
                imports[path.parent] |= {next(own for own in (target, *target.parents) if own.is_dir())} - {path.parent}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 40  # which raises on a cycle


def test_tests_import_neither_other_tests_nor_the_commands_of_benchmarks():
    commands = {f"bench.{path.stem}" for path in (ROOT / "bench").glob("*.py") if "__main__" in path.read_text()}
    for path in (ROOT / "tests").rglob("*.py"):
        for name in imported_names(path):
            assert not (name.startswith("tests.") and ".test_" in name), path
            assert ".".join(name.split(".")[:2]) not in commands, path
