"""docs/api.md has what the recipes import and use, and all that it has exists."""

import ast
import inspect
import re
import runpy
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest
import torch

from tests.helpers import ROOT, call, losses

PAGE = (ROOT / "docs" / "api.md").read_text()
ENTRIES = {
    name: (arguments, dict(re.findall(r"`\.(\w+)(?:\((.*?)\))?`", text)))
    for name, arguments, text in re.findall(r"(?m)^- `([\w.]+)(?:\((.*?)\))?`(.*(?:\n  .*)*)", PAGE)
}
"""By dotted name: the arguments that the page shows, and those of each member."""
RECIPES = sorted((ROOT / "recipes").glob("[a-z]*.py"))
MOST_NAMES = 30


def imported_by(recipe):
    names = set()
    for node in ast.walk(ast.parse(recipe.read_text())):
        if isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{x.name}" for x in node.names}
        elif isinstance(node, ast.Import):
            names |= {x.name for x in node.names}
    return {name for name in names if name.startswith(("common.", "recipes."))}


def keys_of(owner):
    return set(getattr(owner, "model_fields", ()))


def members_of(owner):
    """Those that our code defines, without a spec's keys, which --help lists."""
    if inspect.ismodule(owner):
        return set(getattr(owner, "__all__", vars(owner)))
    names = set()
    for kind in getattr(owner, "__mro__", ()):
        if kind.__module__.startswith(("common.", "recipes.")):
            names |= {*vars(kind), *inspect.get_annotations(kind)}
            names |= set(re.findall(r"self\.(\w+)(?::.*)? = ", inspect.getsource(kind)))
    return names - keys_of(owner)


def assert_begins_with(function, arguments):
    parameters = [name for name in inspect.signature(function).parameters if name != "self"]
    assert parameters[: len(arguments.split(", "))] == arguments.split(", ")


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_imports_a_few_names_and_only_those_of_the_page(recipe):
    names = imported_by(recipe)
    assert names - ENTRIES.keys() == set()
    assert len(names) <= MOST_NAMES


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_it_uses_no_member_of_theirs_that_the_page_lacks(recipe):
    """Members are matched by name alone, so those that tensors and keys also have are passed over."""
    used = {node.attr for node in ast.walk(ast.parse(recipe.read_text())) if isinstance(node, ast.Attribute)}
    ours = set().union(*(members_of(resolve_name(name)) for name in imported_by(recipe) if name != "common.threads"))
    shown = {member for _, members in ENTRIES.values() for member in members}
    keys = {key for kind in vars(resolve_name(f"recipes.{recipe.stem}")).values() for key in keys_of(kind)}
    assert (used & ours) - shown - keys - {*dir(torch), *dir(torch.Tensor), *dir(torch.nn.Module)} == set()


@pytest.mark.parametrize("name", ENTRIES)
def test_what_the_page_shows_exists_with_those_arguments(name):
    owner = resolve_name(name)
    arguments, members = ENTRIES[name]
    if arguments:
        assert_begins_with(owner, arguments)
    assert members.keys() - members_of(owner) == set()
    for member, arguments in members.items():
        if arguments:
            assert_begins_with(getattr(owner, member), arguments)


def test_a_copy_of_the_released_starter_runs_unchanged():
    Path("my_method.py").write_bytes((ROOT / "tests" / "stored" / "0.2" / "starter.py.txt").read_bytes())
    copy = SimpleNamespace(**runpy.run_path("my_method.py"))
    call(copy, "--spec", "demo", "--run", "run", steps=150)
    call(copy, "evaluate", "--run", "run")
    call(copy, "predict", "--run", "run", "--output", "torus.ply", resolution=16)
    assert losses("run")[-1] < 0.2 * losses("run")[0]
    assert Path("torus.ply").exists()
