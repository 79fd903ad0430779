"""The layout that docs/architecture.md describes."""

import ast
import graphlib
import subprocess
import sys

import pytest

from tests.helpers import ROOT

ROOMS = ["commands", "legacy", "outputs", "evaluation", "data", "synthetic", "models", "io"]
"""Each may import those after it, and `common`."""
LEAVES = ("common.check", "common.compare", "common.sweep", "common.hub")
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("common", "recipes")
    for path in (ROOT / package).rglob("*.py")
}


def imports_of(path):
    """The modules that a file imports anywhere, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{x.name}" for x in node.names)
            yield from (name if name in FILES else node.module for name in names)
        elif isinstance(node, ast.Import):
            yield from (x.name for x in node.names)


IMPORTS = {name: set(imports_of(path)) for name, path in FILES.items()}


def level(module):
    """0 for a recipe, and then the rooms and `common`."""
    package, room, *_ = f"{module}.".split(".")
    if package == "common":
        return len(ROOMS) + 2
    return [*ROOMS, ""].index(room) + 1 if room in [*ROOMS, ""] else 0


def reached_from(module):
    found = set()
    waiting = [module]
    while waiting:
        new = IMPORTS.get(waiting.pop(), set()) - found
        found |= new
        waiting += new
    return found


def test_imports_run_down_the_rooms_and_nothing_imports_a_recipe():
    pairs = [(module, name) for module, names in IMPORTS.items() for name in names if name in FILES]
    assert [(module, name) for module, name in pairs if level(name) < max(1, level(module))] == []


def test_there_is_no_circle():
    graphlib.TopologicalSorter(IMPORTS).prepare()


@pytest.mark.parametrize("room", ROOMS[1:])
def test_only_recipes_and_commands_see_a_run_or_accelerate(room):
    modules = [module for module in FILES if module.startswith(f"recipes.{room}")]
    assert modules
    for module in modules:
        assert reached_from(module) & {"accelerate", "common.run"} == set(), module
        assert room == "legacy" or "common.checkpoints" not in IMPORTS[module], module


def test_plain_training_imports_no_leaf():
    program = "import sys, recipes.starter as x; x.main(['--spec=demo', '--set=steps=2']); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    modules = done.stdout.splitlines()[-1].split()
    assert "common.run" in modules
    assert [name for name in modules if ".".join(name.split(".")[:2]) in LEAVES] == []
