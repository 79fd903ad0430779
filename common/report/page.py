"""`report.html`: one file that needs no network, with the outcome, pictures, curves and settings of a run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup

from common.files import write_bytes
from common.metrics import MAX_DRAWN_ROWS, higher_is_better, read_rows
from common.report.axes import axis
from common.report.pictures import png_text
from common.report.templates import render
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
    ranked_by: str | None = None,
) -> None:
    """The same page without a run's progress, for what a command made of its inputs."""
    results = {"metrics": {}, "items": items, "failed": failed, "ranked_by": ranked_by}
    _write(path, title, settings, results, pictures, {"is_of_inputs": True})


def _write(
    path: Path, title: str, settings: dict[str, Any], results: dict[str, Any], pictures: Pictures, rest: dict[str, Any]
) -> None:
    columns = list(dict.fromkeys(name for scores in results["items"].values() for name in scores))
    page = render(
        "report/report.html",
        title=title,
        description=settings["description"],
        results=results,
        scores=grouped(results["metrics"]),
        columns=columns,
        ranked_by=results.get("ranked_by") or _ranked_by(results["items"], columns),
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
    parts = np.array_split(points, min(len(points), MAX_CURVE_POINTS))
    steps, values = np.array([part.mean(axis=0) for part in parts]).T
    xs, x_ticks = axis(steps, of_steps=True)
    ys, y_ticks = axis(values, of_steps=False)
    return {"x": x_ticks, "y": y_ticks, "points": np.column_stack([xs, ys]).tolist()}


def _ranked_by(items: dict[str, dict[str, float]], columns: list[str]) -> str | None:
    """The first score by which the items that have it run from worst to best."""
    for name in columns:
        values = [scores[name] for scores in items.values() if name in scores]
        if (rises := higher_is_better(name)) is not None and values == sorted(values, reverse=not rises):
            return name
    return None


def _embed(picture: np.ndarray) -> str:
    return f"data:image/png;base64,{png_text(picture)}"
