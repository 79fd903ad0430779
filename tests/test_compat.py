"""Programs written against an earlier release keep working. `tests/stored` has its interface and its recipes."""

import ast
import inspect
import json
import runpy
import shutil
import sys
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.processes import Job
from tests.helpers import DATA, ROOT, TINY, arguments, call, losses, results

STORED = ROOT / "tests" / "stored"


def test_every_name_is_still_there_and_takes_its_arguments():
    broken = []
    for module, names in json.loads((STORED / "interface.json").read_text()).items():
        for name, listed in names.items():
            found = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), import_module(module))
            if found is None:
                broken.append(f"{module}.{name} is gone")
            elif listed is not None:
                now = [x for x in inspect.signature(found).parameters.values() if x.name not in ("self", "cls")]
                now = [x for x in now if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
                old, new = now[: len(listed.split())], now[len(listed.split()) :]
                if [x.name for x in old] != listed.split() or any(x.default is x.empty for x in new):
                    broken.append(f"{module}.{name} took ({listed})")
    assert not broken


@pytest.mark.parametrize("name", TINY)
def test_an_unchanged_copy_of_an_old_recipe_continues_its_run_with_the_same_losses(name, request):
    shutil.copytree(STORED / name / "run", "run")
    copy = SimpleNamespace(**runpy.run_path(shutil.copy(STORED / name / "recipe.py", "my_copy.py")))
    call(copy, "--run", "run", data=request.getfixturevalue(DATA[name]), steps=12)
    np.testing.assert_allclose(losses("run"), json.loads((STORED / name / "losses.json").read_text()), rtol=1e-3)
    call(import_module(f"recipes.{name}"), "--run", "run", steps=13)
    call(copy, "--run", "run", steps=14)
    assert len(losses("run")) == results("run")["step"] == 14


@pytest.mark.slow
@pytest.mark.parametrize("name", TINY)
def test_an_old_copy_scores_and_predicts_and_sums_over_processes(name, tiny_spec, streets):
    script, today = STORED / name / "recipe.py", import_module(f"recipes.{name}")
    settings = {"eval_every": 6} | {"deepsdf": {"test_share": 0.1}, "nerf": {}}.get(name, {"val_share": 0.1})
    call(today, *tiny_spec(today), "--run", "today", **settings)
    with Job(script, arguments([*tiny_spec(today), "--run", "run"], settings), 2) as job:
        assert job.wait() == [0, 0], job.printed
    np.testing.assert_allclose(losses("run"), losses("today"), rtol=1e-4)
    copy = SimpleNamespace(**runpy.run_path(str(script)))
    if name != "metasdf":
        call(copy, "evaluate", "--run", "run")
        assert results("run")["metrics"] == pytest.approx(results("today")["metrics"], rel=1e-2)
    if name == "sceneflow":
        call(copy, "predict", "--run", "run", "--input", streets / "00000.npz")
        assert Path("run/predictions/00000.npy").is_file()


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
def test_imports_run_one_way_and_never_through_compat(folder, forbidden):
    old_paths = tuple(f"{path}." for finder in sys.meta_path for path in getattr(finder, "moved", ()))
    assert old_paths
    for path in (path for path in (ROOT / folder).rglob("*.py") if "compat" not in path.parts):
        for name in imports_of(path):
            assert not f"{name}.".startswith((*forbidden, *old_paths, "common.compat", "recipes.compat")), (path, name)
