"""Poses and lenses that are not exact, on a wall whose true ones are known."""

import json

import numpy as np
import pytest
import torch

from common import cli
from common.checkpoints import Checkpoint
from recipes import splats
from recipes.commands.views import refinement_in
from recipes.evaluation.alignment import aligned
from recipes.models.cameras import Camera
from recipes.models.refinement import Refinement, corrected
from tests import wall
from tests.helpers import call, results


def camera_of(pose):
    return Camera(np.array(pose)[:3], 64, 48, wall.FOCAL, wall.FOCAL, 32, 24)


def shift_in_pixels(camera, truth):
    points = truth.rays().at(torch.from_numpy(wall.seen(truth.camera_to_world)[0]).view(-1, 1))[:, 0]
    return (torch.stack(camera.locate(points)[:2]) - torch.stack(truth.locate(points)[:2])).flatten().numpy()


def test_a_pose_is_aligned_by_the_marked_half_alone():
    truth = camera_of(wall.pose(1))
    given = corrected(truth, np.array([0.01, -0.012, *[0] * 8]))
    depth, image = wall.seen(given.camera_to_world)
    photo, left = 0.8 * wall.seen(wall.pose(1))[1], np.indices((48, 64))[1] < 32
    found, same = (aligned(given, image, depth, x, left) for x in (photo, np.where(left[..., None], photo, 1)))
    assert shift_in_pixels(found, truth).std() < 0.4 * shift_in_pixels(given, truth).std()
    np.testing.assert_array_equal(found.camera_to_world, same.camera_to_world)


def test_views_share_their_lens_and_keep_their_own_pose_when_others_come_and_go():
    refinement, camera = Refinement(["a", "b", "c"], ["wide", "wide", "long"]), camera_of(wall.pose(0))
    refinement.step(torch.tensor([[1.0], [0], [0]]).expand(3, 10), 0.01)
    later = Refinement(["new", "a"], ["wide", "wide"])
    later.load_state_dict(refinement.state_dict())
    a, b, c = (refinement.camera(*x, camera) for x in zip("abc", refinement.lenses, strict=True))
    new, kept = (later.camera(name, "wide", camera) for name in later.names)
    assert a.fx == b.fx == new.fx < c.fx == camera.fx
    np.testing.assert_allclose((a.position + b.position + c.position) / 3, camera.position, atol=1e-12)
    np.testing.assert_array_equal([kept.position, new.position], [a.position, camera.position])
    assert (a.position < camera.position).all()


@pytest.mark.slow
def test_shaken_poses_are_mended_and_the_scene_is_the_better_for_it():
    file = wall.write_wall("wall", count=17) / "transforms.json"
    content, random, given = json.loads(file.read_text()), np.random.default_rng(0), {}
    for index, frame in enumerate(content["frames"]):
        if index % 8:
            given[index] = corrected(camera_of(wall.pose(index)), np.pad(random.normal(0, 0.015, 3), (0, 7)))
            frame["transform_matrix"] = [*given[index].camera_to_world.tolist(), [0, 0, 0, 1]]
    file.write_text(json.dumps(content))
    for run, rate in (("refined", 0.1), ("given", 0)):
        call(splats, "--spec=fast", "--run", run, data="wall", steps=600, splats__rates__cameras=rate)
    refinement = refinement_in(cli.open_run(splats.Spec, "refined")[1])
    before, after = (
        np.std([shift_in_pixels(change(k, x), camera_of(wall.pose(k))) for k, x in given.items()], axis=0).mean()
        for change in (lambda _, x: x, lambda k, x: refinement.camera(f"{k}.png", refinement.lenses[0], x))
    )
    assert after < 0.5 * before
    scores = results("refined")["metrics"]
    assert scores["psnr_aligned"] > results("given")["metrics"]["psnr_aligned"] + 1
    call(splats, "evaluate", "--run=refined")
    assert results("refined")["metrics"] == pytest.approx(scores)


def test_reading_the_refinement_does_not_count_as_loading_other_weights(tmp_path):
    checkpoint = Checkpoint({}, {}, {}, tmp_path)
    stored = Refinement(["a"], ["lens"]).state_dict()
    checkpoint.set_extra_state({"weights": {"gain": torch.ones(1)}, "registered": [["Refinement", stored]]})
    assert refinement_in(checkpoint).names == ["a"] and not checkpoint.extras_were_read
