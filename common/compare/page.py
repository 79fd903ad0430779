"""A comparison as one page that needs no network: the tables, the curves overlaid, and the same items side by side."""

import colorsys
from collections import defaultdict
from typing import Any

import numpy as np

from common.compare.comparison import Comparison
from common.compare.groups import Group, text
from common.compare.runs import ScoredRun
from common.compare.tables import ABSENT, Table, other_scores, score_tables, settings_table
from common.compare.verdicts import verdicts
from common.metrics import means, read_rows
from common.report.axes import axis
from common.report.templates import render
from common.scoring import read_pictures

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
"""Okabe and Ito's, which colour-blind readers can tell apart."""
MAX_ROWS_READ = 4000
MAX_CURVE_POINTS = 200
MAX_ITEMS = 200
MAX_PICTURES = 8
MAX_PICTURED_GROUPS = 8


def to_page(comparison: Comparison) -> str:
    groups = comparison.groups
    colours = {group: _colour(index) for index, group in enumerate(groups)}
    pictured = _pictured(groups[:MAX_PICTURED_GROUPS])
    return render(
        "compare/page.html",
        warnings=comparison.warnings,
        verdicts=verdicts(comparison),
        tables=score_tables(comparison),
        other_scores=other_scores(comparison),
        colours=colours,
        plots=_plots(colours),
        pictured=pictured,
        pictures=_side_by_side(pictured),
        item_tables=[table for name in comparison.shown if (table := _items(groups, name)).rows],
        settings=settings_table(comparison),
    )


def _colour(index: int) -> str:
    if index < len(COLOURS):
        return COLOURS[index]
    return "#" + bytes(round(255 * x) for x in colorsys.hsv_to_rgb(index * 0.618 % 1, 0.8, 0.7)).hex()


def _plots(colours: dict[Group, str]) -> dict[str, dict[str, Any]]:
    """For each logged value, a line for each run. Another method's results have no training."""
    lines: dict[str, list[tuple[str, str, np.ndarray]]] = defaultdict(list)
    trained = {run: colour for group, colour in colours.items() for run in group.runs if not run.scores.input}
    for run, colour in trained.items():
        series = defaultdict(list)
        for row in read_rows(run.folder, MAX_ROWS_READ):
            for name, value in row.items():
                if name not in ("step", "epoch") and not name.endswith("seconds") and np.isfinite(float(value)):
                    series[name].append((row["step"], value))
        for name, points in series.items():
            parts = np.array_split(np.array(points, float), min(len(points), MAX_CURVE_POINTS))
            lines[name].append((colour, str(run), np.array([part.mean(axis=0) for part in parts])))
    plots = {}
    for name, members in lines.items():
        steps, values = np.vstack([line for _, _, line in members]).T
        xs, x_ticks = axis(steps, of_steps=True)
        ys, y_ticks = axis(values, of_steps=False)
        placed = np.split(np.column_stack([xs, ys]), np.cumsum([len(line) for _, _, line in members])[:-1])
        drawn = [(colour, title, x.tolist()) for (colour, title, _), x in zip(members, placed, strict=True)]
        plots[name] = {"x": x_ticks, "y": y_ticks, "lines": drawn}
    return plots


def _pictured(groups: list[Group]) -> dict[Group, ScoredRun]:
    """A run of each group: that of the first group's first seed, if it has one."""
    seed = text(groups[0].runs[0].seed)
    return {group: min(group.runs, key=lambda run: text(run.seed) != seed) for group in groups}


def _side_by_side(runs: dict[Group, ScoredRun]) -> list[dict[str, Any]]:
    """For each item, every group's image or panels. A panel that all have alike, as the truth, is there once."""
    pictures = {group: read_pictures(run.folder, run.scores) for group, run in runs.items()}
    captions = list(dict.fromkeys(caption for x in pictures.values() for caption in x))
    captions.sort(key=lambda caption: -sum(caption in x for x in pictures.values()))
    figures: list[dict[str, Any]] = []
    for caption in captions[:MAX_PICTURES]:
        shown = {group.name: x[caption] for group, x in pictures.items() if caption in x}
        lists = {name: x for name, x in shown.items() if isinstance(x, list)}
        alike = [x for x in next(iter(lists.values()), [])[:-1] if all(x in panels for panels in lists.values())]
        own = [x | {"label": f"{name}: {x.get('label')}"} for name in lists for x in lists[name] if x not in alike]
        images = {name: x for name, x in shown.items() if isinstance(x, str)}
        figures.append({"caption": caption, "images": images, "panels": alike + own})
    return figures


def _items(groups: list[Group], name: str) -> Table:
    """Each item's mean over seeds. Those on which the groups differ most come first."""
    columns = [means({k: x[name] for k, x in run.scores.items.items() if name in x} for run in g.runs) for g in groups]
    values = {item: [x[item] for x in columns if item in x] for item in dict.fromkeys(k for x in columns for k in x)}
    chosen = sorted(values, key=lambda item: min(values[item]) - max(values[item]))[:MAX_ITEMS]
    rows = [[item, *(f"{x[item]:.4g}" if item in x else ABSENT for x in columns)] for item in chosen]
    title = name if len(chosen) == len(values) else f"{name}, {len(chosen)} of {len(values):,} items"
    return Table(title, ["item", *(group.name for group in groups)], rows)
