"""The layout that docs/architecture.md describes."""

import ast

import pytest

from tests.helpers import ROOT, TINY


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{x.name}" for x in node.names)
        elif isinstance(node, ast.Import):
            yield from (x.name for x in node.names)


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("common", ("recipes",)),
        ("recipes/models", ("recipes.data", "recipes.outputs", "recipes.evaluation", "recipes.legacy", "accelerate")),
        ("recipes/data", ("recipes.outputs", "recipes.evaluation", "recipes.legacy", "common.run", "common.cli")),
        ("recipes/evaluation", ("recipes.legacy", "common.run")),
        ("recipes/outputs", ("recipes.legacy", "common.run")),
        *((f"recipes/{name}", ("recipes.commands",)) for name in ("models", "data", "evaluation", "outputs", "legacy")),
        ("recipes", tuple(f"recipes.{name}." for name in (*TINY, "starter"))),
    ],
)
def test_imports_run_one_way(folder, forbidden):
    for path in (ROOT / folder).rglob("*.py"):
        for name in imports_of(path):
            assert not f"{name}.".startswith(forbidden), (path, name)
