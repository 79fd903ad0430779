"""Runs that differ only in their seed make a group, which is named for the keys in which it differs from others."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from common.compare.runs import ScoredRun
from common.errors import UserError, some
from common.spec import is_among

MAX_KEYS_IN_A_NAME = 4
MARKS = ("input", "held_out")
"""Keys that are always in a group's name, and cannot be ignored."""


@dataclass(eq=False)
class Group:
    runs: list[ScoredRun]
    settings: dict[str, Any]
    """In the end, only those in which groups differ."""
    name: str = ""


def text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def group_runs(runs: list[ScoredRun], ignored: Sequence[str], warnings: list[str]) -> list[Group]:
    """In the order of their first runs."""
    settings = {run: run.settings() for run in runs}
    known = {key for keys in settings.values() for key in keys} - set(MARKS)
    if unknown := [name for name in ignored if not any(is_among(key, [name]) for key in known)]:
        raise UserError(f"--ignore {some(unknown)}: that is no key by which these runs are grouped. Check the name.")
    for run in runs:
        settings[run] = {key: x for key, x in settings[run].items() if not is_among(key, ignored)}
    groups = [
        Group(part, settings[part[0]] | extra)
        for alike in _classes(runs, lambda run: sorted(settings[run].items()))
        for part, extra in _with_distinct_seeds(_without_copies(alike, warnings), warnings)
    ]
    groups.sort(key=lambda group: runs.index(group.runs[0]))
    _name(groups)
    return groups


def _classes(runs: Iterable[ScoredRun], mark: Callable[[ScoredRun], object]) -> list[list[ScoredRun]]:
    classes: dict[str, list[ScoredRun]] = {}
    for run in runs:
        classes.setdefault(text(mark(run)), []).append(run)
    return list(classes.values())


def _without_copies(runs: list[ScoredRun], warnings: list[str]) -> list[ScoredRun]:
    classes = _classes(runs, lambda run: [run.seed, run.scoring.scores])
    for first, *others in (x for x in classes if x[1:]):
        warnings.append(f"{some(others)}: the same settings, seed and scores as {first}, so they count once.")
    return [first for first, *_ in classes]


def _with_distinct_seeds(runs: list[ScoredRun], warnings: list[str]) -> list[tuple[list[ScoredRun], dict[str, Any]]]:
    """One seed with two outcomes means that something else differs, such as a module that the recipe imports."""

    def are_distinct(part: list[ScoredRun]) -> bool:
        return len(_classes(part, lambda run: run.seed)) == len(part)

    if are_distinct(runs):
        return [(runs, {})]
    if all(map(are_distinct, parts := _classes(runs, lambda run: run.scores.step))):
        return [(part, {"step": part[0].scores.step}) for part in parts]
    warnings.append(
        f"{some(runs)} repeat a seed with the same settings and other scores, so they are grouped by folder."
    )
    if all(map(are_distinct, parts := _classes(runs, lambda run: str(run.folder.resolve().parent)))):
        return [(part, {"folder": str(part[0].folder.parent)}) for part in parts]
    return [([run], {"folder": str(run)}) for run in runs]


def _name(groups: list[Group]) -> None:
    def values(group: Group, keys: Iterable[str]) -> str:
        return text([[key, group.settings[key]] for key in keys if key in group.settings])

    models = [group for group in groups if "input" not in group.settings]
    recipes = {group: text(group.settings.get("recipe") or "model") for group in groups}
    differing = [
        key
        for key in dict.fromkeys(key for group in groups for key in group.settings)
        if key in (*MARKS, "folder") or len({values(group, [key]) for group in models}) > 1
    ]
    shown = differing
    for key in sorted(differing, key=lambda key: (key != "source", -differing.index(key))):
        fewer = [other for other in shown if other != key]
        is_spare = key not in MARKS and (len(shown) > MAX_KEYS_IN_A_NAME or (key == "source" and "recipe" in shown))
        if is_spare and len({values(group, fewer) for group in groups}) == len(groups):
            shown = fewer
    for group in groups:
        group.settings = {key: group.settings[key] for key in differing if key in group.settings}
        named = [f"{key}={text(group.settings[key])}" for key in shown if key in group.settings]
        group.name = ", ".join(named) or recipes[group]
