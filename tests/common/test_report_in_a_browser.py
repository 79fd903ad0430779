"""Reports as Chromium shows them."""

import io
import shlex
import shutil
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import trimesh
from PIL import Image

from benchmarks.pictures import render_mesh
from common.report.page import write_page, write_report
from common.report.pictures import BLUE
from recipes.evaluation.panels import Panel
from tests.helpers import TINY, attempt, call, results
from tests.promises.cases import SCORED

HOSTILE = """</script><img src=x onerror="document.title='ran'">{{ 7 * 7 }}"""


def pixels(canvas):
    """[H, W, 3] on white."""
    image = Image.open(io.BytesIO(bytes(canvas.evaluate(READ_CANVAS))))
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB"), float)


READ_CANVAS = "async (x) => [...new Uint8Array(await (await new Promise((done) => x.toBlob(done))).arrayBuffer())]"


def test_a_mesh_looks_as_rays_see_it_and_turns_with_the_mouse(visit):
    mesh = trimesh.creation.torus(0.5, 0.2) + trimesh.creation.box([0.2, 0.3, 0.9]).apply_translation([0.5, 0, 0.3])
    panels = [Panel.of_mesh(HOSTILE, BLUE, mesh.vertices, mesh.faces), Panel.of_cloud("input", BLUE, mesh.vertices)]
    scores = {"step": 1, "metrics": {HOSTILE: 1.0}, "items": {HOSTILE: {HOSTILE: 1.0}}}
    write_report(Path(), "recipe", {"description": HOSTILE}, scores, {HOSTILE: panels})
    page = visit("report.html")
    assert page.inner_text("body").count(HOSTILE) == 7 and page.title() != "ran"

    solid, cloud = page.locator("canvas").all()
    before = pixels(solid), pixels(cloud)
    assert np.abs(before[0] - render_mesh(mesh.vertices, mesh.faces, BLUE, 512)).mean() < 1
    solid.hover(position={"x": 50, "y": 100})
    page.mouse.down()
    solid.hover(position={"x": 176, "y": 100})  # A quarter turn, at 80 pixels to the radian.
    page.mouse.up()
    page.evaluate("new Promise(requestAnimationFrame)")
    turn = trimesh.transformations.rotation_matrix(126 / 80, [-0.339, 0.339, 0.877])
    turned = render_mesh(trimesh.transform_points(mesh.vertices, turn), mesh.faces, BLUE, 512)
    assert np.abs(pixels(solid) - turned).mean() < 1 < np.abs(pixels(cloud) - before[1]).mean()
    solid.dblclick()
    np.testing.assert_array_equal(pixels(solid), before[0])


def test_a_scan_is_drawn_over_its_mesh_in_its_own_colours_and_hidden_behind_it(visit):
    ball, towards_eye = trimesh.creation.icosphere(3, 0.8), 0.8 * np.array([0.62, -0.62, 0.48])
    panel = Panel.of_mesh("mesh", BLUE, ball.vertices, ball.faces)
    panel = panel.with_dots(np.array([towards_eye, -towards_eye]), np.array([[255, 0, 0], [0, 255, 0]]))
    write_page(Path("report.html"), "Fits", {"description": ""}, {}, {"scan": [panel]}, {"scan": HOSTILE})
    page = visit("report.html")
    drawn = pixels(page.locator("canvas"))
    assert drawn[256, 256].tolist() == [255, 0, 0] and not (drawn == [0, 255, 0]).all(axis=2).any()
    assert HOSTILE in page.inner_text("body")


@pytest.mark.slow
@pytest.mark.parametrize("name", TINY)
def test_each_recipe_shows_its_outcome_first_and_suggests_a_command_that_works(name, tiny_spec, visit):
    recipe = import_module(f"recipes.{name}")
    shown = {
        "deepsdf": {"steps": 150, "decoder_lr": 2e-3},
        "metasdf": {"steps": 40, "pretrain": 38, "lr": 3e-3, "test_share": 0.1},
        "nerf": {"video_frames": 2, "resolution": 0},
        "splats": {"video_frames": 2, "resolution": 0},
    }
    settings = SCORED[name] | {"eval_every": "null"} | shown.get(name, {})
    *_, report, command = call(recipe, *tiny_spec(recipe), "--run", "my run", **settings).splitlines()
    page, outcome = visit(report.removeprefix("Report: ")), results("my run")

    has_cameras = name in ("nerf", "splats")
    headings = [
        "Results",
        *["Data"] * has_cameras,
        "Curves, by step",
        "Each item, worst first",
        "Settings",
    ]
    assert page.locator("h2").all_inner_texts() == headings
    assert page.locator(".score b").first.inner_text() == f"{next(iter(outcome['metrics'].values())):.4g}"
    assert page.locator(".scroll td:first-child").all_inner_texts() == list(outcome["items"])
    if name in ("deepsdf", "metasdf"):
        assert page.locator(".turntable").count() == len(outcome["items"])
        assert all((pixels(canvas) < 255).mean() > 0.001 for canvas in page.locator("canvas").all())
    else:
        widths = page.locator("img").evaluate_all("(images) => images.map((x) => x.naturalWidth)")
        assert len(widths) == len(outcome["items"]) + 2 * has_cameras and all(widths)  # The cameras, twice.

    _, python, script, *arguments = shlex.split(command)
    assert (Path(shutil.which(python)).parent, script) == (Path(sys.executable).parent, recipe.__file__)
    attempt(recipe, *arguments)  # After so few steps, its result may fail its check.
    assert any(Path("my run/predictions").iterdir())


def test_a_report_fits_a_phone_and_a_swipe_over_a_mesh_scrolls(browser):
    ball = trimesh.creation.icosphere(1)
    long = "a/" + "x" * 90
    pictures = {
        long: [Panel.of_mesh("mesh", BLUE, ball.vertices, ball.faces)],
        "wide": np.zeros((9, 1500, 3), np.uint8),
    }
    items = {f"{long}{k}": {"psnr": k, long: 1} for k in range(3)}
    Path("metrics.jsonl").write_text('{"step": 1, "epoch": 1, "loss": 1}')
    write_report(Path(), long, {"description": long, "data": long}, {"metrics": {"psnr": 1}, "items": items}, pictures)
    page = browser.new_page(viewport={"width": 320, "height": 640}, has_touch=True)
    page.goto(Path("report.html").resolve().as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") == 320

    page.locator("canvas").scroll_into_view_if_needed()
    box = page.locator("canvas").bounding_box()
    before = page.evaluate("scrollY")
    touches = page.context.new_cdp_session(page)
    for kind, rise in [("touchStart", 0), *(("touchMove", k) for k in range(20, 200, 20))]:
        point = {"x": box["x"] + 100, "y": box["y"] + box["height"] - 10 - rise}
        touches.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
    touches.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function(f"() => scrollY > {before + 50}", timeout=10_000)
    page.close()
