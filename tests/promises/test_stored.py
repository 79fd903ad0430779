"""Runs of release 0.2 go on as they began, also where a key now means something else."""

import json
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from recipes import deepsdf, nerf
from tests.helpers import DATA, ROOT, TINY, call, losses, results

STORED = ROOT / "tests" / "stored" / "0.2"


def spec():
    return json.loads(Path("run/spec.json").read_text())


@pytest.mark.parametrize("name", TINY)
def test_it_continues_with_the_same_losses_and_scan_method(name, request):
    shutil.copytree(STORED / name / "run", "run")
    call(import_module(f"recipes.{name}"), "--run", "run", data=request.getfixturevalue(DATA[name]))
    np.testing.assert_allclose(losses("run"), json.loads((STORED / name / "losses.json").read_text()), rtol=1e-3)
    assert spec().get("scan", {"method": "original"})["method"] == "original"
    assert [change["key"] for change in spec()["provenance"]["changes"]] == ["data"]


def test_the_command_that_began_it_keeps_its_size_of_photos(tiny_spec):
    shutil.copytree(STORED / "nerf" / "run", "run")
    for steps in (10, 12):
        call(nerf, *tiny_spec(nerf), "--run", "run", max_image_side=12, steps=steps)
    np.testing.assert_allclose(losses("run"), json.loads((STORED / "nerf" / "losses.json").read_text()), rtol=1e-3)
    call(nerf, *tiny_spec(nerf), "--run", "new", max_image_side=12, steps=1)
    assert [nerf.load_run(run)[1].scene.image_size for run in ("run", "new")] == [[8, 8], [12, 12]]


def test_a_best_checkpoint_that_the_test_split_chose_is_marked(prepared):
    shutil.copytree(STORED / "deepsdf" / "run", "run")
    call(deepsdf, "evaluate", "--run", "run", "--resume", "best", data=prepared)
    assert results("run")["held_out"] is False
    call(deepsdf, "evaluate", "--run", "run", "--resume", 8, data=prepared)
    assert "held_out" not in results("run")
