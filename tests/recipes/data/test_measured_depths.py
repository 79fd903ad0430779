"""Captures that come with a sensor's depths, on a wall whose true ones are known."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from common.errors import UserError
from recipes import splats
from recipes.data.photos.measured import read_map
from tests import wall
from tests.helpers import attempt, call, losses
from tests.recipes.data.test_captures import capture_of


def write_capture(save, name="{}.png"):
    """The wall without its points. `save` writes a file, given a view's true depths."""
    folder = Path(wall.write_wall("data"))
    content = json.loads((folder / "transforms.json").read_text())
    (folder / "depth").mkdir()
    for index, frame in enumerate(content["frames"]):
        frame["depth_file_path"] = f"depth/{name.format(index)}"
        save(folder / frame["depth_file_path"], wall.seen(wall.pose(index))[0].copy())
    (folder / "transforms.json").write_text(json.dumps({key: x for key, x in content.items() if "_path" not in key}))
    return folder


def in_steps(per_unit):
    return lambda path, depths: Image.fromarray((per_unit * depths).round().astype(np.uint16)).save(path)


def with_holes(path, depths):
    depths[:9], depths[-9:] = np.nan, np.inf
    np.save(path, depths[..., None])


@pytest.mark.parametrize(
    ("save", "name", "tolerance"),
    [
        (in_steps(1000), "{}.png", 1e-3),
        (in_steps(5000), "{}.png", 0.03),
        (in_steps(256), "{}.PNG", 0.03),
        (with_holes, "{}.npy", 1e-6),
        (lambda path, depths: Image.fromarray(np.float32(100 * depths)).resize((32, 24)).save(path), "{}.tiff", 0.01),
    ],
)
def test_depths_in_any_unit_and_size_come_out_in_the_cameras_unit(save, name, tolerance):
    view = capture_of(write_capture(save, name)).train[2]
    found = read_map(view, view.camera).numpy()
    errors = np.abs(found / wall.seen(wall.pose(3))[0] - 1)[found > 0]
    assert len(errors) > found.size / 2 and np.median(errors) < tolerance


def test_they_are_turned_with_their_photo():
    view = capture_of(write_capture(in_steps(1000))).train[2]
    upright = read_map(view, view.camera).numpy()
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 8
    Image.open(view.image).save(view.image, exif=exif)
    np.testing.assert_array_equal(read_map(view, view.camera.turned()), np.rot90(upright))


@pytest.mark.parametrize(
    ("save", "told"),
    [
        (lambda path, depths: Image.fromarray(np.uint8(40 * depths)).save(path), "is a picture, and not depths"),
        (lambda path, depths: in_steps(1000)(path, depths[:, :40]), "another shape"),
        (lambda path, depths: None, "no such file"),
    ],
)
def test_what_cannot_be_depths_of_these_photos_is_refused_and_can_be_switched_off(save, told):
    folder = write_capture(save)
    with pytest.raises(UserError, match=told):
        capture_of(folder)
    assert not any(view.depth_file for view in capture_of(folder, measured_depths=False).train)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda depths, view: depths * (1 + view % 3 / 2),
        lambda depths, view: 16 / depths,
        lambda depths, view: depths * (np.random.default_rng(view).random(depths.shape) < 0.002),
    ],
    ids=["each in its own unit", "disparities", "a few pixels"],
)
def test_depths_that_do_not_fit_the_poses_are_left_out(spoil, caplog):
    folder = write_capture(lambda path, depths: in_steps(1000)(path, spoil(depths, int(path.stem))))
    assert not any(view.depth_file for view in capture_of(folder).train) and "are not used" in caplog.text


@pytest.mark.slow
def test_splats_start_on_them_and_never_read_those_of_held_out_views(monkeypatch):
    monkeypatch.setattr("recipes.commands.scenes.LEAST_STEREO", 2)  # Or stereo would find the wall without them.
    folder = write_capture(in_steps(1000))
    for index in (0, 8):
        (folder / "depth" / f"{index}.png").unlink()
    errors = []
    for run, settings in (("with", {}), ("without", {"measured_depths": False, "splats__sketch_steps": 4})):
        attempt(splats, "--spec=fast", "--run", run, data=folder, steps=20, **settings)
        attempt(splats, "predict", "--run", run, "--input", folder / "transforms.json", "--output", f"{run}-views")
        errors.append(np.median(np.abs(np.load(f"{run}-views/depth/8.npy") / wall.seen(wall.pose(8))[0] - 1)))
    assert errors[0] < 0.02 and errors[1] > 0.1


def test_a_run_that_began_before_they_were_read_goes_on_without_them(tiny_spec):
    folder = write_capture(in_steps(1000))
    call(splats, *tiny_spec(splats), "--run", "whole", data=folder, measured_depths=False)
    shutil.copytree("whole", "old", ignore=shutil.ignore_patterns("step-12"))
    for file in [Path("old/spec.json"), *Path("old").rglob("state.json")]:
        content = json.loads(file.read_text())
        del content.get("spec", content)["measured_depths"]
        file.write_text(json.dumps(content))
    assert "Continuing from step 8" in call(splats, *tiny_spec(splats), "--run", "old", data=folder)
    assert losses("old") == losses("whole")
