"""Reasons why the rows of a table may not be comparable."""

from collections.abc import Iterator

from common.compare.groups import Group, text
from common.compare.runs import ScoredRun
from common.errors import some
from common.spec import flatten

SCORING_KEYS = {
    "on different data": ("data", "dataset", "val_data", "val_dataset", "category", "true_meshes", "datasets"),
    "at different resolutions": ("resolution", "downscale", "max_image_side", "points"),
    "by different measures": ("f_score_distance", "max_depth", "background", "noise"),
}
"""Keys that, in any recipe which has them, change what is measured and not only how good the model is."""


def cautions(groups: list[Group]) -> Iterator[str]:
    runs = [run for group in groups for run in group.runs]
    yield from _scoring_settings(runs)
    first = runs[0]
    for run in runs:
        if run.scores.items.keys() != first.scores.items.keys():
            shared = len(run.scores.items.keys() & first.scores.items.keys())
            yield (
                f"The runs were scored on different splits: {first} has {len(first.scores.items)} items and {run} has "
                f"{len(run.scores.items)}, with {shared} in common. Each mean is over its run's own items, and each "
                "difference over those in common."
            )
            break
    contents: dict[frozenset[str], ScoredRun] = {}
    for run in (run for run in runs if run.scoring.held_out_items):
        other = contents.setdefault(frozenset(run.scores.items), run)
        if other.scoring.held_out_items != run.scoring.held_out_items:
            yield f"The runs were scored on different data: the held-out files of {other} and {run} differ in content."
            break
    if trained_on := [run for run in runs if not run.scores.held_out]:
        yield f"Not held out: {some(trained_on)}. The model may have learnt from the items that were scored."
    if failed := [run for run in runs if run.scores.failed]:
        yield f"Results failed their own check in {some(failed)}. Each run's report says why."
    for group in groups:
        yield from _within(group)
    trained = [group for group in groups if group.runs[0].scores.step and "input" not in group.settings]
    if len(groups) > 1 and (alone := [group.name for group in trained if len(group.runs) == 1]):
        yield f"One seed only: {some(alone)}. An interval cannot show how much another seed would change that."


def _scoring_settings(runs: list[ScoredRun]) -> Iterator[str]:
    specs = {run: flatten(run.scoring.spec) for run in runs}
    contents = {run.scoring.held_out_items for run in runs}
    same_files = len(contents) == 1 and all(contents)
    for how, names in SCORING_KEYS.items():
        told = []
        for key in dict.fromkeys(key for spec in specs.values() for key in spec if key.partition(".")[0] in names):
            values = {text(spec[key]): run for run, spec in reversed(specs.items()) if key in spec}
            if len(values) > 1 and not (key in ("data", "val_data") and same_files):
                told.append(f"{key} is {some((f'{x} in {run}' for x, run in reversed(values.items())), 3)}")
        if told:
            yield f"The runs were scored {how}: {'; '.join(told)}."


def _within(group: Group) -> Iterator[str]:
    runs = group.runs
    if len(steps := sorted({run.scores.step for run in runs})) > 1:
        yield f"The runs of {group.name} were scored at different steps: {some(steps)}."
    if len({run.scoring.trained_items for run in runs} - {""}) > 1:
        yield f"The runs of {group.name} were trained on files that differ in content."
    lengths = {text([x for x in run.scoring.changes if x["key"] in ("steps", "epochs")]) for run in runs}
    if len(lengths) > 1:
        yield f"Only some runs of {group.name} had their length changed, which moves a schedule that spans a run."
