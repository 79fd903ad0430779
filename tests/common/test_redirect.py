"""Given another recipe's spec or run, a command stops with the one to use."""

import shlex
import shutil
from itertools import permutations
from pathlib import Path

import pytest

from common.errors import UserError
from recipes import deepsdf, nerf, sceneflow, splats
from tests.helpers import ROOT, TINY, call, contents, refusal, steps

STORED = ROOT / "tests" / "stored" / "0.2"


def suggested(message, recipe):
    """The arguments of the command that a message ends with, which must be one of this recipe."""
    _, script, *arguments = shlex.split(message.rpartition(": ")[2])
    assert Path(script).resolve() == Path(recipe.__file__)
    return arguments


@pytest.mark.parametrize("words", [["--spec", "splats"], ["--spec=splats"]])
def test_nerfs_earlier_spec_for_splats_leads_to_their_recipe(words):
    arguments = suggested(refusal(nerf, *words, "--set", "data=my photos"), splats)
    assert arguments == [*(word.replace("splats", "fast") for word in words), "--set", "data=my photos"]
    assert not Path("runs").exists()


def test_a_run_in_that_specs_default_folder_is_continued():
    shutil.copytree(STORED / "splats" / "run", "runs/nerf/splats")
    assert suggested(refusal(nerf, "--spec", "splats"), splats) == ["--spec", "fast", "--run", "runs/nerf/splats"]


def test_splats_that_nerf_stored_go_on_by_the_command_that_it_suggests(photos):
    before = contents(shutil.copytree(STORED / "splats" / "run", "run"))
    message = refusal(nerf, "--run", "run", data=photos)
    assert contents("run") == before
    call(splats, *suggested(message, splats))
    assert steps("run")[-1] == 12


def test_a_users_spec_with_model_splats_serves_that_recipe(photos):
    Path("mine.yaml").write_text(f"data: {photos}\nmodel: splats\ndistortion_weight: 0\n{TINY['splats']}")
    call(splats, *suggested(refusal(nerf, "--spec", "mine.yaml", steps=1), splats))
    assert steps("runs/splats/mine") == [1]


@pytest.mark.parametrize(("own", "other"), list(permutations([deepsdf, nerf, splats, sceneflow], 2)))
def test_any_recipe_names_the_one_that_a_run_is_of(own, other):
    before = contents(shutil.copytree(STORED / Path(other.__file__).stem / "run", "run"))
    assert suggested(refusal(own, "evaluate", "--run", "run"), other) == ["evaluate", "--run", "run"]
    assert suggested(refusal(own, "--spec", "demo", "--run", "run"), other) == ["train", "--run", "run"]
    with pytest.raises(UserError, match=rf"{other.__name__}\.load_run"):
        own.load_run("run")
    assert contents("run") == before


def test_and_the_one_that_a_spec_file_is_of():
    Path("mine.yaml").write_text(TINY["sceneflow"])
    assert suggested(refusal(deepsdf, "--spec", "mine.yaml"), sceneflow) == ["--spec", "mine.yaml"]
    assert suggested(refusal(nerf, "--spec", "label_free"), sceneflow) == ["--spec", "label_free"]
