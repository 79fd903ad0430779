"""The numbers of a comparison, before they take any format."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.compare.cautions import cautions
from common.compare.groups import Group, group_runs, text
from common.compare.runs import ScoredRun, read_runs
from common.compare.statistics import Difference, difference
from common.errors import UserError, some
from common.report.page import grouped


@dataclass
class Cell:
    """One score of one group."""

    mean: float
    deviation: float | None
    """The sample standard deviation over seeds; None for one seed."""
    num_runs: int
    difference: Difference | None
    """From the first group."""


@dataclass
class Comparison:
    groups: list[Group]
    cells: dict[str, dict[Group, Cell]]
    """By the score's name. A group that lacks a score has no cell."""
    shown: list[str]
    """The scores that were asked for, or else the main ones: not variants such as `iou_unadapted`."""
    warnings: list[str]


def compare(paths: Sequence[Path], scores: Sequence[str] = (), ignored: Sequence[str] = ()) -> Comparison:
    warnings: list[str] = []
    groups = group_runs(read_runs(paths, warnings), ignored, warnings)
    warnings += cautions(groups)
    known = {name: 0.0 for group in groups for run in group.runs for name in run.scores.metrics}
    if unknown := [name for name in scores if name not in known]:
        raise UserError(f"--score {some(unknown)}: no run has that score. They have {some(known, 50)}.")
    gaps: dict[str, list[str]] = {}
    cells = {name: _cells(groups, name, gaps) for name in scores or known}
    warnings += [f"{some(names)}: {gap}" for gap, names in gaps.items()]
    return Comparison(groups, cells, list(cells) if scores else [name for name, _, _ in grouped(known)], warnings)


def _cells(groups: list[Group], name: str, gaps: dict[str, list[str]]) -> dict[Group, Cell]:
    """`gaps` collects, for each way in which a score is incomplete, the names of those that are."""
    cells = {}
    baseline = [run for run in groups[0].runs if name in run.scores.metrics]
    for group in groups:
        if not (runs := [run for run in group.runs if name in run.scores.metrics]):
            continue
        values = np.array([run.scores.metrics[name] for run in runs])
        found = None
        problems = {
            f"missing in some runs of {group.name}, so that mean is over fewer seeds.": len(runs) < len(group.runs),
            f"not finite in a run of {group.name}.": not np.isfinite(values).all(),
        }
        if baseline and group is not groups[0] and runs[0].scores.held_out == baseline[0].scores.held_out:
            found = _difference(runs, baseline, name)
            shared = set.intersection(*(set(run.scores.items) for run in runs + baseline))
            having = [{item for item in shared if name in run.scores.items[item]} for run in runs + baseline]
            if any(items != having[0] for items in having):
                problems[f"some runs lack it for some items, which the difference of {group.name} leaves out."] = True
        for problem in (problem for problem, is_so in problems.items() if is_so):
            gaps.setdefault(problem, []).append(name)
        with np.errstate(all="ignore"):
            deviation = float(values.std(ddof=1)) if len(runs) > 1 else None
            cells[group] = Cell(float(values.mean()), deviation, len(runs), found)
    return cells


def _difference(runs: list[ScoredRun], baseline: list[ScoredRun], name: str) -> Difference | None:
    runs, baseline = (sorted(part, key=lambda run: text(run.seed)) for part in (runs, baseline))
    both = runs + baseline
    same_seeds = [run.seed for run in runs] == [run.seed for run in baseline]
    items = [{item: x[name] for item, x in run.scores.items.items() if name in x} for run in both]
    if all(x and _is_mean(run.scores.metrics[name], list(x.values())) for run, x in zip(both, items, strict=True)):
        if not (shared := sorted(set.intersection(*map(set, items)))):
            return None
        values = np.array([[x[item] for item in shared] for x in items])
        return difference(values[: len(runs)], values[len(runs) :], same_seeds)
    if any(run.scores.items.keys() != both[0].scores.items.keys() for run in both):
        return None
    values = np.array([[run.scores.metrics[name]] for run in both])
    found = difference(values[: len(runs)], values[len(runs) :], same_seeds)
    # A median, say, cannot be resampled as a mean is, and an interval over the seeds alone would claim too much.
    return Difference(found.mean, None if both[0].scores.items else found.margin, len(both[0].scores.items))


def _is_mean(score: float, values: list[float]) -> bool:
    return math.isclose(score, sum(values) / len(values), rel_tol=1e-5, abs_tol=1e-12)
