"""From the paths on the command line to scored runs, each with the settings that its scores are of."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.errors import UserError, some
from common.files import natural_order
from common.scoring import (
    OWN_RESULTS,
    UNIMPORTANT_KEYS,
    Scores,
    Scoring,
    own_scores,
    read_scoring,
    source_digest,
)
from common.source import sources_in
from common.spec import flatten, is_among, read_settings
from common.sweep.plan import order_of

MAX_RUNS = 2000
RUN_FILES = ("results.json", OWN_RESULTS, "spec.json")


@dataclass(eq=False)
class ScoredRun:
    folder: Path
    scores: Scores
    scoring: Scoring

    def __str__(self) -> str:
        return str(self.folder / "results.json" if self.scores.input else self.folder)

    @property
    def seed(self) -> Any:
        """That of training. Another method's results have none."""
        return None if self.scores.input else self.scoring.trained_with.get("seed", self.scoring.spec.get("seed"))

    def settings(self) -> dict[str, Any]:
        """All that may make its scores differ from another run's, but for the seed."""
        marks = {} if self.scores.held_out else {"held_out": False}
        if self.scores.input:
            return {"input": some(self.scores.input, 3)} | marks
        scoring = self.scoring
        scored = flatten(self.scoring.spec)
        settings = {"recipe": scoring.recipe} | scored | scoring.trained_with
        settings |= {f"{key}.scored": scored.get(key) for key in scoring.trained_with}
        for change in scoring.changes:
            if change["key"] not in ("steps", "epochs"):
                settings[f"{change['key']}.before_step_{change['from_step']}"] = change["was"]
        settings |= {"source": scoring.source} | marks
        return {key: x for key, x in settings.items() if not is_among(key, ("seed", *UNIMPORTANT_KEYS))}


def read_runs(paths: Sequence[Path], warnings: list[str]) -> list[ScoredRun]:
    """A path is a run, a folder of runs such as a sweep's, or a run's `results.json`."""
    found: dict[Path, tuple[Path, bool]] = {}
    for path, was_named in (pair for given in paths for pair in _expand(given.expanduser())):
        found.setdefault(path.resolve(), (path, was_named))
    if len(found) > MAX_RUNS:
        raise UserError(f"These are {len(found):,} runs, over the limit of {MAX_RUNS:,}. Name fewer.")
    runs = []
    unscored = []
    for path, was_named in found.values():
        folder = path.parent if path.is_file() else path
        scores = Scores.read(path) if path.is_file() else own_scores(folder)
        if scores is None and (folder / "results.json").is_file():
            scores = Scores.read(folder / "results.json")
            warnings.append(f"{folder} has only the scores of another method's results, and is listed as that.")
        if scores and scores.metrics:
            runs.append(ScoredRun(folder, scores, read_scoring(folder, scores) or _as_trained(folder, scores)))
        elif was_named:
            raise UserError(
                f"{path} has no scores. Finish its training or evaluate it on held-out data, or leave it out."
            )
        else:
            unscored.append(path)
    if not runs:
        raise UserError(f"None of {some(unscored)} has scores. Finish their training, or evaluate them.")
    if unscored:
        warnings.append(f"Left out, as they have no scores: {some(unscored, 20)}.")
    return runs


def _expand(path: Path) -> Iterator[tuple[Path, bool]]:
    if path.is_file() and path.suffix.lower() == ".json":
        yield path, True
        return
    order = {name: place for place, name in enumerate(order_of(path))}
    if is_run := _is_run(path):
        inside = [path / name for name in order]  # It may have other folders with a spec, such as an export.
    else:
        inside = [x for x in path.glob("*") if not x.name.startswith(".")]
    inside = [x for x in inside if _is_run(x) or (x.name in order and x.is_dir())]
    inside.sort(key=lambda x: (order.get(x.name, len(order)), natural_order(x)))
    if not (is_run or inside):
        raise UserError(f"{path} is neither a run nor a folder of runs. Check the path.")
    if is_run:
        yield path, not inside
    yield from ((folder, False) for folder in inside)


def _is_run(folder: Path) -> bool:
    return any((folder / name).is_file() for name in RUN_FILES)


def _as_trained(folder: Path, scores: Scores) -> Scoring:
    """For scores without a record, `spec.json` is all that is known."""
    file = folder / "spec.json"
    recipe = ""
    changes = []
    spec = read_settings(file) if file.is_file() else {}
    with suppress(OSError, LookupError, TypeError):
        provenance = json.loads(file.read_bytes())["provenance"]
        recipe = str(provenance["recipe"])
        changes = [{key: x[key] for key in ("key", "was", "from_step")} for x in provenance["changes"]]
    source = source_digest(sources_in(folder, scores.step))
    return Scoring(scores.digest(), recipe, spec, source, changes=changes)
