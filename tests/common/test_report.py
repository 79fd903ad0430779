import json
import re
from pathlib import Path

import pytest

from common.report import write_report


@pytest.mark.parametrize(
    ("values", "heights"),
    [([1, 10, 100], [185, 97.5, 10]), ([0, 0, 0], [97.5] * 3), ([-5], [97.5]), ([2, 4, 3], [180, 15, 97.5])],
)
def test_a_curve_is_drawn_to_scale_and_names_stay_text(values, heights):
    lines = [json.dumps({"step": step + 1, "epoch": 1, "<b>loss": value}) for step, value in enumerate(values)]
    Path("metrics.jsonl").write_text("\n".join(lines))
    write_report(Path(), "recipe", {"description": "<script>"})
    page = Path("report.html").read_text()
    (points,) = re.findall(r'<polyline points="(.*?)"', page)
    assert [float(point.split(",")[1]) for point in points.split()] == pytest.approx(heights, abs=0.1)
    assert "<b>loss" not in page and "<script>" not in page
