"""Photos without cameras, whose poses are found once and kept."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from common.errors import UserError
from recipes import nerf
from recipes.commands.places import choose_scene
from recipes.data.photos.captures import PhotoSpec, read_capture
from recipes.data.photos.inherited import inherit_poses
from tests.recipes.data.test_captures import write_capture


def write_photos_with_kept_poses(count):
    """As a run leaves them once COLMAP has placed them all."""
    write_capture([{}] * count)
    Path("run/prepared").mkdir(parents=True)
    Path("run/prepared/transforms.json").write_text(Path("data/transforms.json").read_text().replace("images/", ""))
    Path("data/transforms.json").unlink()
    sizes = {photo.name: photo.stat().st_size for photo in Path("data/images").iterdir()}
    Path("run/prepared/photos.json").write_text(json.dumps(sizes))


def kept_views():
    return [x.name for x in read_capture(PhotoSpec(data="data", holdout_every=None), Path("run"), True).train]


def test_photos_that_differ_from_those_that_were_trained_on_are_named_and_left_out(caplog):
    write_photos_with_kept_poses(4)
    assert kept_views() == ["00.png", "01.png", "02.png", "03.png"] and not caplog.text
    Path("data/images/01.png").rename("data/images/new.png")
    Path("data/images/02.png").write_bytes(Path("data/images/02.png").read_bytes() + b"edited")
    assert kept_views() == ["00.png", "03.png"]
    (warning,) = caplog.messages
    assert "deleted: 01.png; added: new.png; changed: 02.png" in warning


def test_another_tools_weights_on_found_poses_are_refused():
    write_photos_with_kept_poses(4)
    spec = nerf.Spec(data="data", steps=1)
    capture = replace(read_capture(spec, Path("run"), True), bounds=(2, 6))
    for state in ({}, {"step": 0, "landmark": capture.train[1].camera.position.tolist()}):
        choose_scene(spec, state, lambda: capture)
    for state in ({"step": 0}, {"step": 0, "landmark": [7, 8, 9]}):
        with pytest.raises(UserError, match="frame of their own"):
            choose_scene(spec, state, lambda: capture)


def test_kept_poses_are_refused_when_none_of_their_photos_is_left():
    write_photos_with_kept_poses(1)
    Path("data/images/00.png").rename("data/images/other.png")
    with pytest.raises(UserError, match=r"other photos.*deleted: 00\.png; added: other\.png"):
        kept_views()


@pytest.mark.parametrize("source", ["old", "old/checkpoints/step-8/model.safetensors"])
def test_a_new_run_takes_the_poses_that_its_weights_learnt_from(source):
    write_photos_with_kept_poses(2)  # Too few for COLMAP.
    Path("run").rename("old").joinpath("checkpoints/step-8").mkdir(parents=True)
    inherit_poses(Path(source).resolve(), Path("run"))
    assert kept_views() == ["00.png", "01.png"]
    Path("old/prepared/transforms.json").write_text("found again")
    inherit_poses(Path(source).resolve(), Path("run"))
    assert kept_views() == ["00.png", "01.png"]
