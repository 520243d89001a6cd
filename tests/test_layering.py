"""Imports go down the layers only, and no module shares a name with a public function."""

import ast
from pathlib import Path

import mlmap

PACKAGE = Path(mlmap.__file__).parent
# From the bottom up. A module may import from its own entry and from the lines above its own.
LAYERS = [
    {"errors", "randomness"},
    {"objective"},
    {"solvers"},
    {"inference"},
    {"families", "priors", "reading"},
    {"fitting", "batching", "together"},
    {"many", "regression"},
    {"models", "plot", "sklearn"},
    {"loading"},
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_go_down():
    upward = []
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = path.relative_to(PACKAGE).with_suffix("").parts[0]
        for name in (name for name in imported(path) if name.startswith("mlmap.")):
            other = name.split(".")[1]
            if other != own and HEIGHT[other] >= HEIGHT[own]:
                upward.append(f"{path.name} imports {name}")
    assert not upward


def test_public_names_are_documented_with_examples_and_shadow_no_module():
    modules = {path.stem for path in PACKAGE.rglob("*.py")}
    for name in set(mlmap.__all__) - {"priors"}:
        assert name not in modules
        assert ">>>" in getattr(mlmap, name).__doc__, name
