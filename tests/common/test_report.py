import json
import re
from pathlib import Path

import numpy as np
import pytest
import trimesh

from common.report.page import grouped, write_report
from recipes import nerf
from recipes.evaluation.panels import MAX_FACES, simplified
from tests.helpers import call, rows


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
