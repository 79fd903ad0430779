"""What the report tells of a capture."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter, uniform_filter1d

from common.report.page import write_report
from recipes import nerf
from recipes.data.photos.quality import capture_problems
from recipes.data.photos.views import Capture, Points, View
from recipes.models.cameras import Camera
from recipes.outputs.capture_map import HELD_OUT, TRAINING, capture_pictures
from recipes.synthetic import toy_scene
from tests.helpers import call
from tests.recipes.data.test_captures import capture_of

NOISE = np.random.default_rng(0).normal(size=(120, 160))
TEXTURE = (128 + 60 * sum(size * gaussian_filter(NOISE, size) for size in (0.7, 2, 5))).clip(0, 255)


def good_capture(count=12, arc=1.0):
    """Cameras 4 away from the origin, about the x axis, in a world whose up is z."""
    Image.fromarray(TEXTURE.astype(np.uint8)).save("sharp.png")
    cameras = (Camera(toy_scene._pose(x, 0.2)[:3], 160, 120, 200, 200, 80, 60) for x in np.linspace(-arc, arc, count))
    views = [View(f"{number:02}.png", camera, Path(f"{number:02}.png")) for number, camera in enumerate(cameras)]
    for view in views:
        view.image.write_bytes(Path("sharp.png").read_bytes())
    positions = np.random.default_rng(0).normal(0, 0.05, (300, 3))
    return Capture(
        views, points=Points(positions, np.zeros((300, 3), np.uint8), {x.name: np.arange(300) for x in views})
    )


def test_each_fault_of_a_capture_is_named_and_a_good_one_has_none():
    def problem(capture):
        (message,) = capture_problems(capture)
        return message

    assert "only 5 photos" in problem(good_capture(5))
    assert "only 1.1° apart" in problem(good_capture(arc=0.01))
    capture = good_capture()
    assert capture_problems(capture) == []
    assert "2 of 14 photos have no pose (a.jpg, b.jpg)" in problem(replace(capture, unplaced=["a.jpg", "b.jpg"]))
    loose = capture.points.seen_in | {f"0{number}.png": np.arange(30) for number in range(3)}
    assert "overlap too little" in problem(replace(capture, points=replace(capture.points, seen_in=loose)))
    Image.fromarray(uniform_filter1d(TEXTURE, 12, axis=1).astype(np.uint8)).save("07.png")
    assert "1 of 12 photos seem blurred (07.png)" in problem(capture)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fox", "lego", "captures/monstree"])
def test_good_real_captures_get_no_caution(real_data, name):
    assert capture_problems(capture_of(real_data / name)) == []


def test_the_map_has_the_cameras_and_points_where_they_are():
    capture = good_capture()
    positions = capture.points.positions + np.repeat([[0, 0, 0], [0, 0, 2]], 150, axis=0)
    colors = np.repeat(np.array([[0, 0, 0], [0, 255, 0]], np.uint8), 150, axis=0)
    capture = replace(capture, points=Points(positions, colors))
    (caption, above), (_, side) = capture_pictures(capture, capture.train[:1]).items()
    assert "12 cameras (1 scored, in orange) and 300 points" in caption

    def place(picture, color):
        return np.argwhere(np.abs(picture - np.array(color)).max(axis=2) < 45).mean(axis=0)

    # From above, the cameras look up the page, the first is on the left, and the green points cover the black.
    green, blue, orange = (place(above, color) for color in ((0, 217, 0), TRAINING, HELD_OUT))
    assert green[0] < orange[0] < blue[0] and orange[1] < green[1] - 100 and abs(blue[1] - green[1]) < 30
    green, black, blue = (place(side, color) for color in ((0, 217, 0), (0, 0, 0), TRAINING))
    assert blue[1] < black[1] - 100 and abs(green[1] - black[1]) < 5
    assert (black[0] - blue[0]) / (black[0] - green[0]) == pytest.approx(4 * np.sin(0.2) / 2, abs=0.05)


def test_a_photos_name_stays_text():
    write_report(Path(), "recipe", {"description": ""}, cautions=["<b>.jpg"])
    assert '<p class="caution">&lt;b&gt;.jpg</p>' in Path("report.html").read_text()


def test_a_run_on_few_photos_says_so_and_its_report_too_also_after_evaluate(tiny_spec):
    toy_scene.write_toy_scene(Path("few"), 3, side=12)
    for command in (["prepare", *tiny_spec(nerf)], ["train"], ["evaluate"]):
        assert "There are only 5 photos" in call(nerf, *command, "--run", "run", data="few", steps=1)
        if command[0] != "prepare":
            page = Path("run/report.html").read_text()
            assert "only 5 photos" in page and "From above: 5 cameras (2 scored" in page
