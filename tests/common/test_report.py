import json
import re
from pathlib import Path

import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st

from common.report.axes import axis
from common.report.page import grouped, write_report
from recipes import nerf
from recipes.commands.pictured import Pictured
from recipes.evaluation.panels import MAX_FACES, simplified
from tests.helpers import call, results, rows


@pytest.mark.parametrize(
    ("values", "heights"),
    [
        ([1, 10, 100], [185, 97.5, 10]),
        ([0, 0, 0], [97.5] * 3),
        ([-5], [97.5]),
        ([2, 4, 3], [180, 15, 97.5]),
        ([1e-4] * 2500, [97.5] * 400),
    ],
)
def test_a_curve_is_drawn_to_scale_and_names_stay_text(values, heights):
    lines = [json.dumps({"step": step + 1, "epoch": 1, "<b>loss": value}) for step, value in enumerate(values)]
    Path("metrics.jsonl").write_text("\n".join(lines))
    write_report(Path(), "recipe", {"description": "<script>"})
    page = Path("report.html").read_text()
    (points,) = re.findall(r'<polyline points="(.*?)"', page)
    assert [float(point.split(",")[1]) for point in points.split()] == pytest.approx(heights, abs=0.1)
    assert "<b>loss" not in page and "<script>" not in page


def test_variants_stand_under_their_score():
    metrics = dict.fromkeys(["epe", "epe_icp", "acc", "epe_moving", "epe_moving_icp", "gap_p75"], 1.0)
    found = [(name, list(variants)) for name, _, variants in grouped(metrics)]
    assert found == [("epe", ["icp"]), ("acc", []), ("epe_moving", ["icp"]), ("gap_p75", [])]


def test_the_report_is_current_during_training(tiny_spec, monkeypatch):
    pages, forward_backward = [], nerf.forward_backward

    def look_and_step(*args):
        pages.append(Path("run/report.html").read_text() if pages else "")
        return forward_backward(*args)

    monkeypatch.setattr(nerf, "forward_backward", look_and_step)
    call(nerf, *tiny_spec(nerf), "--run", "run", eval_every=5)
    assert "At step 1 of 12" in pages[1] and "Scores" not in pages[1]
    psnr = next(row["test/psnr"] for row in rows("run") if "loss" not in row)
    assert all(x in pages[5] for x in ("At step 5 of 12", f"<b>{psnr:.4g}</b>", "photo, render, depth", "refresh"))
    assert not re.search("At step|refresh", Path("run/report.html").read_text())


def test_a_large_mesh_is_cut_down_to_much_the_same_surface():
    ball = trimesh.creation.icosphere(6, 0.9)
    small = trimesh.Trimesh(*simplified(ball.vertices, ball.faces), process=False)
    assert MAX_FACES / 2 < len(small.faces) <= MAX_FACES < len(ball.faces)
    assert small.area == pytest.approx(ball.area, rel=0.02)
    np.testing.assert_allclose(np.linalg.norm(small.vertices, axis=1), 0.9, atol=1e-3)


@given(st.floats(-12, 6), st.floats(1.31, 14))
def test_a_logarithmic_axis_has_a_few_labels_in_their_places(start, decades):
    places, ticks = axis(10 ** np.array([start, start + decades]), of_steps=False)
    assert 2 <= len(ticks) <= 9
    for place, label in ticks:
        assert place == pytest.approx(np.interp(np.log10(float(label)), [start, start + decades], places), abs=0.2)


@given(st.lists(st.integers(0, 9), max_size=30), st.integers(1, 3))
def test_the_worst_items_are_pictured_however_processes_share_them(errors, num_processes):
    errors = {f"{k:02}": error for k, error in enumerate(errors)}
    drawn = set()
    for rank in range(num_processes):
        pictured = Pictured(["20"])
        drawn |= {name for name in list(errors)[rank::num_processes] if pictured.wants(name, errors[name])}
    worst = sorted(errors, key=lambda name: -errors[name])
    assert pictured.among(worst) == [name for name in worst if name in worst[:4] or name == "20"]
    assert drawn >= set(pictured.among(worst))


@pytest.mark.slow
def test_a_report_leads_with_its_worst_views_and_names_the_score(tiny_spec, monkeypatch):
    monkeypatch.setattr("recipes.commands.renders.NUM_PICTURES", 1)
    call(nerf, *tiny_spec(nerf), "--run", "run", steps=1, data="null", generated_views=64, max_image_side=12)
    items = results("run")["items"]
    worst = sorted(items, key=lambda name: items[name]["psnr"])[:4]
    page = Path("run/report.html").read_text()
    assert len(items) > 5 and re.search(rf"Worst by <b>psnr</b>:\s+{worst[0]} ", page)
    assert re.findall(r"<figcaption>(\w+): photo", page)[:4] == [Path(name).name for name in worst]
