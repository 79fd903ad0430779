"""`report.html`: one file that needs no network, with the outcome, pictures, curves and settings of a run."""

import base64
import io
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from common.files import write_bytes
from common.spec import flatten
from common.tracking import read_rows

MAX_CURVE_POINTS = 400
PLOT_X, PLOT_Y = (60, 330), (185, 10)
"""Where a curve's lowest and highest values lie in the template's drawing."""


def write_report(
    folder: Path,
    recipe: str,
    settings: dict[str, Any],
    results: dict[str, Any] | None = None,
    pictures: dict[str, np.ndarray] | None = None,
) -> None:
    """`results` is the content of `results.json`. Its items are listed in the order given: worst first."""
    import jinja2

    series = defaultdict(list)
    for row in read_rows(folder):
        for name in [name for name in row if name not in ("step", "epoch") and not name.endswith("seconds")]:
            series[name].append((row["step"], row[name]))
    items = results["items"] if results else {}
    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    page = (
        jinja2.Environment(autoescape=True)
        .from_string(template)
        .render(
            title=f"{recipe}: {folder.resolve().name}",
            description=settings["description"],
            results=results,
            items=items,
            columns=list(dict.fromkeys(name for scores in items.values() for name in scores)),
            pictures={caption: _embed(picture) for caption, picture in (pictures or {}).items()},
            curves={name: _curve(np.array(points)) for name, points in series.items()},
            settings=flatten(settings),
        )
    )
    write_bytes(folder / "report.html", page.encode(errors="backslashreplace"))


def _curve(points: np.ndarray) -> dict[str, Any]:
    """[N, 2] steps and values, and ticks for both, as places in a plot. A long series becomes means over stretches."""
    from matplotlib.ticker import LogLocator, MaxNLocator

    parts = np.array_split(points, min(len(points), MAX_CURVE_POINTS))
    curve, places = {}, []
    for name, values in zip("xy", np.array([part.mean(axis=0) for part in parts]).T, strict=True):
        values = np.nan_to_num(values, posinf=0, neginf=0)
        low, high = values.min(), values.max()
        logarithmic = name == "y" and 0 < 20 * low < high
        margin = 0 if logarithmic else 0.03 * (high - low) or 0.1 * abs(high) or 1
        locator = LogLocator(numticks=6) if logarithmic else MaxNLocator(4, integer=name == "x")
        ticks = [
            tick for tick in locator.tick_values(low - margin, high + margin) if low - margin <= tick <= high + margin
        ]
        scaled = np.array([low - margin, high + margin, *ticks, *values])
        scaled = np.log(scaled) if logarithmic else scaled
        ends = PLOT_X if name == "x" else PLOT_Y
        placed = np.interp(scaled[2:], scaled[:2], ends).round(1).tolist()
        curve[name] = [(place, f"{tick:.6g}") for place, tick in zip(placed, ticks, strict=False)]
        places.append(placed[len(ticks) :])
    return curve | {"points": list(zip(*places, strict=True))}


def _embed(picture: np.ndarray) -> str:
    from PIL import Image

    png = io.BytesIO()
    Image.fromarray(picture).save(png, "png")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
