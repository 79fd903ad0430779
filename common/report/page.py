"""`report.html`: one file that needs no network, with the outcome, pictures, curves and settings of a run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup

from common.files import write_bytes
from common.metrics import MAX_DRAWN_ROWS, read_rows
from common.report.pictures import png_text
from common.report.templates import PLOT_X, PLOT_Y, render
from common.spec import flatten

MAX_CURVE_POINTS = 400

Pictures = Mapping[str, np.ndarray | list[Any] | Markup]
"""By caption: [H, W, 3] RGB bytes, dataclasses for `turntable.js`, or frames for `player.js`."""


def write_report(
    folder: Path,
    recipe: str,
    settings: dict[str, Any],
    results: dict[str, Any] | None = None,
    pictures: Pictures | None = None,
    last_step: int | None = None,
    changes: Sequence[dict[str, Any]] = (),
    data_pictures: Mapping[str, np.ndarray] | None = None,
    cautions: Sequence[str] = (),
) -> None:
    """`results` is the content of `results.json`. Its items are listed in the order given: worst first.

    With `last_step`, the run is still on its way there. The page then reloads itself, and has the latest scores.
    `changes` are those that the spec went through in training. `cautions` say what is wrong with the data.
    """
    series = defaultdict(list)
    step = 0
    latest: dict[str, Any] = {"step": 0, "metrics": {}, "items": {}}
    for row in read_rows(folder, MAX_DRAWN_ROWS):
        step = row["step"]
        values = {name: x for name, x in row.items() if name not in ("step", "epoch") and not name.endswith("seconds")}
        for name, value in values.items():
            series[name].append((step, value))
        if "loss" not in row:
            latest |= {"step": step, "metrics": values}
    curves = {name: _curve(np.array(points)) for name, points in series.items()}
    data = {caption: _embed(x) for caption, x in (data_pictures or {}).items()}
    progress: dict[str, Any] = {"step": step, "last_step": last_step, "curves": curves, "changes": changes}
    progress |= {"cautions": cautions, "data": data}
    title = f"{recipe}: {folder.resolve().name}"
    _write(folder / "report.html", title, settings, latest | (results or {}), pictures or {}, progress)


def write_page(
    path: Path,
    title: str,
    settings: dict[str, Any],
    items: dict[str, dict[str, float]],
    pictures: Pictures,
    failed: Mapping[str, str],
) -> None:
    """The same page without a run's progress, for what a command made of its inputs."""
    _write(path, title, settings, {"metrics": {}, "items": items, "failed": failed}, pictures, {"is_of_inputs": True})


def _write(
    path: Path, title: str, settings: dict[str, Any], results: dict[str, Any], pictures: Pictures, rest: dict[str, Any]
) -> None:
    page = render(
        "report/report.html",
        title=title,
        description=settings["description"],
        results=results,
        scores=grouped(results["metrics"]),
        columns=list(dict.fromkeys(name for scores in results["items"].values() for name in scores)),
        pictures={caption: _embed(x) for caption, x in pictures.items() if isinstance(x, np.ndarray)},
        turntables={caption: x for caption, x in pictures.items() if isinstance(x, list)},
        players={caption: x for caption, x in pictures.items() if isinstance(x, Markup)},
        settings=flatten(settings),
        **rest,
    )
    write_bytes(path, page.encode(errors="backslashreplace"))


def grouped(metrics: dict[str, float]) -> list[tuple[str, float, dict[str, float]]]:
    """Each main score with its variants by suffix, as `iou` has `iou_unadapted`."""
    parents = {name: max((x for x in metrics if name.startswith(f"{x}_")), key=len, default=None) for name in metrics}
    main = [name for name, parent in parents.items() if parent is None or name in parents.values()]
    variants: dict[str, dict[str, float]] = {name: {} for name in main}
    for name, parent in parents.items():
        if parent and name not in main:
            variants[parent][name.removeprefix(f"{parent}_")] = metrics[name]
    return [(name, metrics[name], variants[name]) for name in main]


def _curve(points: np.ndarray) -> dict[str, Any]:
    """[N, 2] steps and values, and ticks for both, as places in a plot. A long series becomes means over stretches."""
    from matplotlib.ticker import LogLocator, MaxNLocator

    parts = np.array_split(points, min(len(points), MAX_CURVE_POINTS))
    curve = {}
    places = []
    for name, values in zip("xy", np.array([part.mean(axis=0) for part in parts]).T, strict=True):
        values = np.nan_to_num(values, posinf=0, neginf=0)
        low, high = values.min(), values.max()
        logarithmic = name == "y" and 0 < 20 * low < high
        flat = high - low <= 1e-9 * abs(high)  # The means of a constant differ by rounding.
        margin = 0 if logarithmic else (0.1 * abs(high) or 1) if flat else 0.03 * (high - low)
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
    return f"data:image/png;base64,{png_text(picture)}"
