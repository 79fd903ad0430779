"""`report.html`: one file that needs no network, with the outcome, pictures, curves and settings of a run."""

import base64
import io
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from common.files import write_bytes
from common.pictures import new_figure, rasterize
from common.spec import flatten
from common.tracking import read_rows

MAX_CURVE_POINTS = 400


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
            curves={name: _embed(_curve(np.array(points))) for name, points in series.items()},
            settings=flatten(settings),
        )
    )
    write_bytes(folder / "report.html", page.encode(errors="backslashreplace"))


def _curve(points: np.ndarray) -> np.ndarray:
    """Plot [N, 2] steps and values. A long series is drawn as means over equal stretches."""
    steps, values = np.array(
        [part.mean(axis=0) for part in np.array_split(points, min(len(points), MAX_CURVE_POINTS))]
    ).T
    figure = new_figure(3.4, 2.3)
    figure.set_layout_engine("none")
    axes = figure.add_axes((0.2, 0.2, 0.76, 0.76))
    axes.plot(steps, values, marker="o" if len(steps) < 30 else None, markersize=3, linewidth=1.2)
    axes.set(xlabel="step", yscale="log" if 0 < 20 * values.min() < values.max() else "linear")
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    return rasterize(figure)


def _embed(picture: np.ndarray) -> str:
    from PIL import Image

    png = io.BytesIO()
    Image.fromarray(picture).save(png, "png")
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
