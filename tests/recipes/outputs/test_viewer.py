"""The viewer, as Chromium shows it."""

import io
import json
import re
import shutil
import signal
import socket
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from benchmarks.processes import Job
from common.checkpoints import CheckpointFolder
from common.errors import UserError
from recipes import nerf
from recipes.commands.following import following
from recipes.data.photos.placement import up_direction
from recipes.data.photos.transforms import read_cameras
from recipes.models.cameras import Camera, Cameras
from recipes.models.radiance.rendering import Scene
from recipes.outputs import refining
from recipes.outputs.camera_paths import path_through, write_path
from recipes.outputs.images import Render
from recipes.outputs.viewer import Shown, Viewer
from recipes.synthetic import toy_scene
from tests.common.test_report_in_a_browser import HOSTILE
from tests.helpers import arguments, call, contents, refusal, results

# Three balls on a map, in millimetres, in a world whose up is −y as COLMAP's often is.
TURN, SIZE, PLACE = np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]]), 1000, np.array([4e7, 0, -5e8])
BALLS = np.array([[0, 0, 0.6], [0.3, -0.7, 0], [-0.2, 0.5, -0.4]]) @ TURN.T * SIZE + PLACE
RADIUS = 0.15 * SIZE
WIDTH, HEIGHT = 900, 400


def camera_at(longitude, width=40, height=30):
    pose = TURN @ toy_scene._pose(longitude, 0.3)[:3] * [1, 1, 1, SIZE] + np.outer(PLACE, [0, 0, 0, 1])
    return Camera(pose, width, height, 1.2 * height, 1.2 * height, width / 2, height / 2)


def trace(camera):
    """The balls are red, green and blue."""
    ids = torch.arange(camera.width * camera.height)
    directions = Cameras([camera], 0.5).rays(torch.zeros_like(ids), ids).directions
    offsets = torch.tensor(BALLS - camera.position).float()
    along = torch.nn.functional.normalize(directions) @ offsets.T
    hits = (along > 0) & (offsets.square().sum(dim=1) - along**2 < RADIUS**2)
    colors = torch.where(hits.any(dim=1, keepdim=True), hits.float(), 1.0).view(camera.height, camera.width, 3)
    return Render(camera, colors, colors[..., 0])


def shown(step=1, splats=None):
    scene = Scene(1, 9 * SIZE, PLACE.tolist(), [SIZE] * 3, True, [120, 90], [1, 1])
    return Shown(step, scene, [camera_at(x) for x in (-0.8, 0.1, 0.9)], np.full(3, 4.0 * SIZE), trace, splats)


def balls_in(image):
    """[3, 2] the column and row of each ball's middle; NaN if it is not there."""
    pure = [np.argwhere(np.abs(image[..., :3] - 255.0 * color).max(axis=2) < 70) for color in np.eye(3)]
    return np.array([np.median(x, axis=0)[::-1] + 0.5 if len(x) > 20 else [np.nan] * 2 for x in pure])


def projected(camera):
    x, y, z = ((BALLS - camera.position) @ camera.camera_to_world[:, :3]).T
    return np.column_stack([camera.cx - camera.fx * x / z, camera.cy + camera.fy * y / z])


def screen(page):
    """What is left of the panel."""
    return np.asarray(Image.open(io.BytesIO(page.screenshot())).convert("RGB"))[:, :570]


def until(condition, meanwhile=time.sleep, seconds=60):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end
        meanwhile(0.3)
    return found


@pytest.fixture
def page(browser):
    """Afterwards, it must have asked nothing of another host and raised no error."""
    page, requests, errors = browser.new_page(viewport={"width": WIDTH, "height": HEIGHT}), [], []
    page.route(re.compile(r"https?://(?!127\.0\.0\.1:)"), lambda x: (requests.append(x.request.url), x.abort()))
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors and not requests


def test_a_view_is_refined_to_the_very_picture_in_strips_that_can_be_given_up(monkeypatch):
    monkeypatch.setattr(refining, "SECONDS", 1e-4)
    camera = camera_at(0.1, 160, 90)
    steps = list(refining.Refiner().pictures(trace, camera, in_strips=True))
    pictures = [x for x in steps if x is not None]
    assert steps[0].shape == (18, 32, 3) and len(pictures) == 3 and len(steps) > 10
    assert (pictures[-1] != trace(camera).image).mean() < 1e-3
    np.testing.assert_allclose(balls_in(pictures[-1]), projected(camera), atol=1)


def test_a_path_goes_smoothly_through_its_views_and_replaces_no_earlier_one():
    views = [camera_at(x, 401, 300) for x in (2.0, 2.6, 3.2, 3.8)]
    files = [write_path(Path("paths"), path_through(views, 10, 100)) for _ in range(2)]
    cameras = [camera for _, camera in read_cameras(files[1], (1, 1))]
    assert [file.name for file in files] == ["path-1.json", "path-2.json"] and len(cameras) == 31
    assert (cameras[0].width, cameras[0].height) == (100, 74) and cameras[0].fx == pytest.approx(360 * 100 / 401)
    for number, camera in enumerate(cameras):
        gaps = (camera.camera_to_world - camera_at(2 + 0.06 * number).camera_to_world) / [1, 1, 1, 4 * SIZE]
        assert np.abs(gaps).max() < (0.03 if number % 10 else 1e-9)


@pytest.mark.slow
def test_a_path_becomes_a_video_of_its_views_unless_their_sizes_cannot_be_encoded(tiny_spec):
    call(nerf, *tiny_spec(nerf), "--run", "run", steps=4)
    views = [Camera(toy_scene._pose(x, 0.3)[:3], 33, 24, 30, 30, 16.5, 12) for x in (0, 1)]
    path, odd = write_path(Path("path.json"), path_through(views, 2, 32)), write_path(Path("odd.json"), views)
    for output in ("tour.mp4", "images"):
        call(nerf, "predict", "--run", "run", "--input", path, "--output", output)
    _, *frames = imageio_ffmpeg.read_frames("tour.mp4")
    images = np.stack([Image.open(f"images/0000{number}.png") for number in range(3)]).astype(float)
    errors = np.abs(np.frombuffer(b"".join(frames), np.uint8).reshape(3, 1, 24, 32, 3) - images).mean(axis=(2, 3, 4))
    assert errors.argmin(axis=1).tolist() == [0, 1, 2] and errors.diagonal().max() < 3
    assert "33×24" in refusal(nerf, "predict", "--run", "run", "--input", odd, "--output", "odd.mp4")
    for name in ("tour.mov", "scene.splat", "s.sog", "s.compressed.ply", "s.ply.gz"):
        assert f"writes no {name[name.rindex('.') if 'gz' in name else name.index('.') :]} file" in refusal(
            nerf, "predict", "--run", "run", "--output", name
        )


def test_each_new_checkpoint_is_loaded_once_and_a_bad_later_one_is_only_a_warning(caplog):
    folder = CheckpointFolder(Path("run/checkpoints"))

    def load():
        if not (content := (folder.path(folder.steps()[-1]) / "model.safetensors").read_text()):
            raise UserError("It is empty.")
        return content

    def save(step, content):
        time.sleep(0.02)
        folder.path(step).mkdir(parents=True, exist_ok=True)
        (folder.path(step) / "model.safetensors").write_text(content)
        return poll(), poll()

    with pytest.raises(UserError, match="has no run"):
        following(load, folder)
    Path("run").mkdir(), Path("run/spec.json").touch()
    poll = following(load, folder)
    assert poll() is None
    assert [save(9, "a"), save(10, ""), save(11, "b"), save(11, "c")] == [(x, None) for x in ("a", None, "b", "c")]
    assert caplog.text.count("It is empty.") == 1


def test_what_view_cannot_do_is_refused_before_it_listens(monkeypatch):
    Path("run").mkdir(), Path("run/.written").mkdir(), Path("run/spec.json").write_text("{}")
    assert "--input is for predict" in refusal(nerf, "view", "--run", "run", "--input", "a.json")
    assert "--port is 70000" in refusal(nerf, "view", "--run", "run", "--port", 70000)
    assert "has no run" in refusal(nerf, "view", "--spec", "fast", "--run", "other")
    monkeypatch.setitem(sys.modules, "viser", None)
    assert "pip install 'neural-3d-recipes[view]'" in refusal(nerf, "view", "--run", "run")


@pytest.mark.slow
def test_the_browser_starts_at_a_photo_and_a_saved_path_shows_what_it_showed(page):
    with closing(Viewer(shown(), HOSTILE, Path("*paths*"), 0)) as viewer:
        page.goto(viewer.address)
        start = projected(camera_at(0.1, WIDTH, HEIGHT))
        until(lambda: np.abs(balls_in(screen(page)) - start).max() < 1.5, viewer.work)
        assert HOSTILE in page.inner_text("body") and page.title() != "ran"
        page.get_by_role("button", name="Add this view").click()
        viewer.work(0.5)

        page.mouse.move(200, 200), page.mouse.down(), page.mouse.move(170, 210, steps=3), page.mouse.up()
        page.keyboard.press("s", delay=500)
        seen = [start]
        until(lambda: viewer.work(1) or seen.append(balls_in(screen(page))) or np.allclose(*seen[-2:]), viewer.work)
        assert np.abs(seen[-1] - start).max() > 20
        for name in ("Add this view", "Save path"):
            page.get_by_role("button", name=name).click()
        until(lambda: "*paths*/path-1.json" in page.locator("textarea").first.input_value(), viewer.work)
    cameras = [camera for _, camera in read_cameras(Path("*paths*/path-1.json"), (1, 1))]
    assert len(cameras) == 61 and cameras[0].width == 120
    for camera, balls in ((cameras[0], start), (cameras[-1], seen[-1])):
        middle = [camera.cx, camera.cy]
        np.testing.assert_allclose((projected(camera) - middle) * WIDTH / 120 + [WIDTH / 2, HEIGHT / 2], balls, atol=2)


@pytest.mark.slow
def test_the_browser_draws_splats_where_they_are_and_then_those_of_a_later_step(page):
    def splats(colors):
        return (
            np.repeat(BALLS, 4, 0),
            np.tile(np.eye(3) * RADIUS**2 / 4, (12, 1, 1)),
            colors.repeat(4, 0),
            np.ones((12, 1)),
        )

    with socket.create_server(("127.0.0.1", 0)) as taken:
        viewer = Viewer(shown(1, splats(np.eye(3))), "run", Path("path.json"), taken.getsockname()[1])
    with closing(viewer):
        page.goto(viewer.address)
        start = projected(camera_at(0.1, WIDTH, HEIGHT))
        until(lambda: np.abs(balls_in(screen(page)) - start).max() < 2, viewer.work)
        viewer.show(shown(2, splats(np.eye(3)[::-1])))
        until(lambda: np.abs(balls_in(screen(page)) - start[::-1]).max() < 2, viewer.work)
        page.get_by_role("button", name="Exact picture").click()
        until(lambda: np.abs(balls_in(screen(page)) - start).max() < 2, viewer.work)


@pytest.mark.slow
def test_a_photo_is_chosen_by_name_with_its_roll_and_can_be_returned_to_after_flying(page):
    turned = camera_at(0.5)
    roll = Rotation.from_euler("z", 80, degrees=True).as_matrix()
    turned = replace(turned, camera_to_world=np.column_stack([turned.camera_to_world[:, :3] @ roll, turned.position]))
    photos = replace(
        shown(), cameras=[camera_at(-0.1), camera_at(0.1), turned], names=["a", "b", f"{HOSTILE} (held out)"]
    )
    there = projected(replace(camera_at(0.5, WIDTH, HEIGHT), camera_to_world=turned.camera_to_world))

    def distance():
        return np.nan_to_num(np.abs(balls_in(screen(page)) - there).max(), nan=WIDTH)

    with closing(Viewer(photos, "run", Path("paths"), 0)) as viewer:
        page.goto(viewer.address)
        until(lambda: np.isfinite(balls_in(screen(page))).all(), viewer.work)
        page.get_by_label("Photo").first.click()
        page.get_by_role("option", name="(held out)").click()
        until(lambda: distance() < 2, viewer.work)
        for button in (None, "Show cameras"):
            if button:
                page.get_by_role("button", name=button).click()
            page.keyboard.press("a", delay=500)
            until(lambda: distance() > 10, viewer.work, seconds=20)
            page.get_by_role("button", name="Go to camera").click()
            until(lambda: distance() < 2, viewer.work)
        page.get_by_role("button", name="Level the horizon").click()
        right = np.cross(turned.forward, up_direction(photos.cameras))
        right /= np.linalg.norm(right)
        level = np.column_stack([right, np.cross(right, turned.forward), -turned.forward, turned.position])
        there = projected(replace(camera_at(0.5, WIDTH, HEIGHT), camera_to_world=level))
        until(lambda: distance() < 2, viewer.work)


@pytest.mark.slow
def test_a_click_that_fails_loses_no_view_and_a_saved_path_comes_with_its_command(page, monkeypatch):
    def status():
        return page.locator("textarea").first.input_value()

    with closing(Viewer(shown(), "run", Path("my paths"), 0, ["python", "x.py", "predict"])) as viewer:
        page.goto(viewer.address)
        page.get_by_role("button", name="Add this view").click()
        with monkeypatch.context() as broken:
            broken.setattr("recipes.outputs.viewer.write_path", lambda *_: [][20])
            page.get_by_role("button", name="Save path").click()
            until(lambda: "That failed" in status(), viewer.work)
        page.get_by_role("button", name="Save path").click()
        until(lambda: "Saved" in status(), viewer.work)
        assert status().endswith("python x.py predict --input 'my paths/path-1.json' --output 'my paths/path-1.mp4'")


@pytest.mark.slow
def test_every_photo_is_offered_by_name_and_without_the_photos_the_checkpoints_cameras(tiny_spec, photos, monkeypatch):
    call(nerf, *tiny_spec(nerf), "--run", "run", steps=1, data=shutil.copytree(photos, "photos"))
    seen = []
    monkeypatch.setattr("recipes.commands.viewing.serve", lambda poll, *_: seen.append(poll()))
    call(nerf, "view", "--run", "run")
    shutil.rmtree("photos")
    call(nerf, "view", "--run", "run")
    assert [len(x.cameras) for x in seen] == [18, 16] and not seen[1].names
    assert [x for x in seen[0].names if "held out" in x] == [
        f"{name} (held out)" for name in sorted(results("run")["items"])
    ]


@pytest.mark.slow
def test_view_follows_a_run_without_changing_it_and_predict_takes_its_path(page, tiny_spec):
    call(nerf, *tiny_spec(nerf), "--run", "alone", steps=4)
    call(nerf, "--run", "alone", steps=8)
    call(nerf, *tiny_spec(nerf), "--run", "run", steps=4)
    with Job(nerf.__file__, arguments(["view", "--run", "run", "--port", 0], {})) as job:
        address = until(lambda: re.search(r"http://\S+", job.printed))[0]
        sockets = psutil.Process(job.processes[0].pid).net_connections()
        assert [x.laddr.ip for x in sockets if x.status == "LISTEN"] == ["127.0.0.1"]
        page.goto(address)
        until(lambda: page.locator("input:disabled:visible").input_value() == "4")
        call(nerf, "--run", "run", steps=8)
        until(lambda: page.locator("input:disabled:visible").input_value() == "8")
        for name in ("Add this view", "Save path"):
            page.get_by_role("button", name=name).click()
        until(Path("run/paths/path-1.json").exists)
        psutil.Process(job.processes[0].pid).send_signal(signal.SIGINT)
        assert job.wait() == [130] and "Traceback" not in job.printed and "warning" not in job.printed
    file = Path("checkpoints/step-8/model.safetensors")
    assert contents("run")[file] == contents("alone")[file]
    call(nerf, "predict", "--run", "run", "--input", "run/paths/path-1.json")
    path = json.loads(Path("run/paths/path-1.json").read_text())
    assert Image.open("run/predictions/00000.png").size == (path["w"], path["h"]) == (16, 8)
