"""The rules of docs/architecture.md that the code could break without any other test noticing."""

import ast
import re
from dataclasses import fields, is_dataclass

import pytest

from fixtures import ROOT
from megaplato import config
from megaplato.data.layouts import STYLES
from megaplato.objectives import OBJECTIVES, objective_class

PACKAGE = ROOT / "megaplato"
# A package may import only those after it.
ORDER = [
    *("cli", "serving", "training", "planner", "tracking", "evaluation", "interop", "engine", "inference"),
    *("objectives", "storage", "model", "config_checks", "ingest", "data", "text", "parallel"),
    *("config", "folders", "permissions", "host", "terminal", "seeds", "validation", "errors"),
]
TREES = {
    path.relative_to(PACKAGE): ast.parse(path.read_text())
    for path in PACKAGE.rglob("*.py")
    if path.parent != PACKAGE or not path.name.startswith("__")
}


def package_of(path):
    return path.parts[0].removesuffix(".py")


def imports_in(tree):
    """Those inside functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


def test_no_import_points_up():
    upward = [
        (str(path), ".".join(name))
        for path, tree in TREES.items()
        for name in imports_in(tree)
        if name[0] == "megaplato" and ORDER.index(name[1]) < ORDER.index(package_of(path))
    ]
    assert upward == []


def test_the_kernels_stand_alone():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "kernels").rglob("*.py")]
    assert trees and "megaplato" not in {name[0] for tree in trees for name in imports_in(tree)}


@pytest.mark.parametrize(("library", "package"), [("deepspeed", "engine"), ("hydra", "training"), ("duckdb", "ingest")])
def test_one_package_imports_each_large_library(library, package):
    users = {package_of(path) for path, tree in TREES.items() for name in imports_in(tree) if name[0] == library}
    assert users == {package}


def test_only_the_objectives_know_which_is_which():
    """Elsewhere, nothing compares an objective's name or imports one objective's file."""
    files = {objective_class(name).__module__ for name in OBJECTIVES}
    found = []
    for path, tree in TREES.items():
        if package_of(path) != "objectives":
            found += [(str(path), name) for name in imports_in(tree) if ".".join(name[:3]) in files]
            tests = (node for node in ast.walk(tree) if isinstance(node, ast.Compare | ast.Match))
            found += [(str(path), code) for code in map(ast.unparse, tests) if "objective.name" in code]
    assert found == []


def test_only_the_sample_styles_know_which_is_which():
    """Elsewhere, nothing compares a style with a name, or imports one style's class."""
    name = re.compile("|".join(f"'{each}'" for each in STYLES) + r"|\b[A-Z]+_STYLE\b")
    found = []
    for path, tree in TREES.items():
        if path.parts[:2] != ("data", "layouts"):
            tests = map(ast.unparse, (node for node in ast.walk(tree) if isinstance(node, ast.Compare | ast.Match)))
            found += [
                (str(path), code) for code in tests if re.search(r"\b(styles?|openers)\b", code) and name.search(code)
            ]
            classes = (each[-1] for each in imports_in(tree) if each[:3] == ["megaplato", "data", "layouts"])
            found += [(str(path), each) for each in classes if each.endswith("Style") and each != "SampleStyle"]
    assert found == []


def test_only_storage_knows_the_paths_inside_a_run_or_a_model():
    names = re.compile(r"""/ f?["'](model|checkpoints|evaluator|profile)["']|metrics\.jsonl["']|curves\.png["']""")
    assert [
        str(path) for path in TREES if package_of(path) != "storage" and names.search(ast.unparse(TREES[path]))
    ] == []


def test_every_config_key_has_a_comment_and_a_place_in_the_docs():
    lines = (PACKAGE / "config.py").read_text().splitlines()
    for section in filter(is_dataclass, vars(config).values()):
        start = next(at for at, line in enumerate(lines) if re.match(rf"class {section.__name__}\b", line))
        for each in fields(section):
            if each.name in section.__annotations__ and not is_dataclass(each.type):
                at = next(at for at in range(start, len(lines)) if lines[at].startswith(f"    {each.name}:"))
                assert lines[at - 1].strip().startswith("#"), each.name
    page = (ROOT / "docs/configuration.md").read_text()
    for each in fields(config.Config):
        keys = [f"{each.name}.{inner.name}" for inner in fields(each.type)] if is_dataclass(each.type) else [each.name]
        assert [key for key in keys if f"`{key}`" not in page] == []
