"""The record of what a run's scores are of: which weights, settings, source and data.

`spec.json` cannot tell, since `evaluate` takes other settings and checkpoints and leaves that file alone.
"""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, TypeAdapter

from common import checkpoints
from common.changes import BOOKKEEPING_KEYS, OPERATIONAL_KEYS, changes_since
from common.console import log
from common.errors import UserError, reading
from common.files import write_bytes, write_json
from common.ownership import RECORDS, move_aside
from common.report.page import Pictures
from common.report.pictures import png_text
from common.source import Source, sources_in
from common.spec import RunSpec, is_among

OWN_RESULTS = "own-results.json"
MAX_RESULTS_BYTES = 256 << 20
UNIMPORTANT_KEYS = OPERATIONAL_KEYS | BOOKKEEPING_KEYS


class Scores(BaseModel):
    """The content of `results.json`."""

    step: int
    metrics: dict[str, float]
    items: dict[str, dict[str, float]] = {}
    held_out: bool = True
    input: list[str] = []
    """Another method's results, if the scores are of those."""
    failed: dict[str, str] = {}
    """By name, why a result cannot be used."""

    @classmethod
    def read(cls, path: Path) -> "Scores":
        with reading(path, "a run's scores", MAX_RESULTS_BYTES):
            return cls.model_validate(json.loads(path.read_bytes()))

    def digest(self) -> str:
        return _digest([self.step, self.metrics, self.items, self.held_out])


@dataclass
class Scoring:
    scores: str
    """The digest of the scores that this is about."""
    recipe: str
    spec: dict[str, Any]
    """As it was for scoring."""
    source: str = ""
    """A digest for each version of the code that trained or scored the model."""
    weights: int | None = None
    """The checksum of the checkpoint's `model.safetensors`."""
    trained_with: dict[str, Any] = field(default_factory=dict)
    """Dotted keys that training reads, and that had other values then."""
    changes: list[dict[str, Any]] = field(default_factory=list)
    """What those that it reads went through in training."""
    trained_items: str = ""
    """A digest of the files that the checkpoint was trained on, if it has their fingerprints."""
    held_out_items: str = ""
    """The same for those that were scored, if they are of its own data."""


def describe(
    scores: Scores, recipe: str, spec: RunSpec, source: Source, checkpoint: checkpoints.Checkpoint | None
) -> Scoring:
    """Of the `checkpoint`, only the state is read."""
    scoring = Scoring(scores.digest(), recipe, spec.model_dump(mode="json"), source_digest([source]))
    if checkpoint and not scores.input:
        state = checkpoint.state
        unread = (*UNIMPORTANT_KEYS, *(spec.inference_keys or ()))
        scoring.weights = state.get("crc32", {}).get("model")
        scoring.source = source_digest([*sources_of(checkpoint), source])
        changed = changes_since(checkpoint, spec)
        scoring.trained_with = {key: was for key, (was, _) in changed.items() if not is_among(key, unread)}
        scoring.changes = [change for change in state.get("changes", []) if not is_among(change["key"], unread)]
        if isinstance(split := state.get("split"), dict):
            trained = sorted(split.get("train", {}).values())
            scored = [split.get("held_out", {}).get(name) for name in sorted(scores.items)]
            scoring.trained_items = _digest(trained) if trained and all(trained) else ""
            if scored and all(scored) and not any("data" in key or "generated" in key for key in changed):
                scoring.held_out_items = _digest(scored)
    return scoring


def record(folder: Path, scores: Scores, scoring: Scoring, pictures: Pictures) -> None:
    """Before `results.json` is written. The digest ties the two, so a kill in between misleads nobody."""
    _keep_results_of_other_input(folder, scores, scoring)
    shown: dict[str, Any] = {key: png_text(x) for key, x in pictures.items() if isinstance(x, np.ndarray)}
    shown |= {key: list(map(asdict, x)) for key, x in pictures.items() if isinstance(x, list)}
    write_json(_record_file(folder, scores, "pictures"), {"scores": scoring.scores, "pictures": shown})
    write_json(_record_file(folder, scores, "scoring"), asdict(scoring))


def _keep_results_of_other_input(folder: Path, scores: Scores, scoring: Scoring) -> None:
    file = folder / "results.json"
    try:
        before = Scores.read(file)
    except UserError:
        return
    then = read_scoring(folder, before) or scoring
    same_data = then.spec.get("data") == scoring.spec["data"] or "" != then.held_out_items == scoring.held_out_items
    if scores.input and not before.input:
        write_bytes(folder / OWN_RESULTS, file.read_bytes())
        log.info(f"The scores of the run's own model are now in {folder / OWN_RESULTS}.")
    elif before.metrics and not (same_data and (before.input, {*before.items}) == (scores.input, {*scores.items})):
        log.info(f"The scores of other input are now in {move_aside(file)}.")


def own_scores(folder: Path) -> Scores | None:
    """Those of the run's own model, wherever they are."""
    for name in ("results.json", OWN_RESULTS):
        if not (folder / name).is_file():
            break
        if not (scores := Scores.read(folder / name)).input:
            return scores
    return None


def read_scoring(folder: Path, scores: Scores) -> Scoring | None:
    """Of a run or a shared model. None for scores that have no record, as those of release 0.1."""
    with suppress(UserError, OSError, ValueError, LookupError, TypeError):
        if (folder / "state.json").is_file():
            content = checkpoints.read_state(folder)["shared"]["scoring"]
        else:
            content = json.loads(_record_file(folder, scores, "scoring").read_bytes())
        if (scoring := TypeAdapter(Scoring).validate_python(content)).scores == scores.digest():
            return scoring
    return None


def read_pictures(folder: Path, scores: Scores) -> dict[str, str | list[dict[str, Any]]]:
    """Those of the report, by caption: a PNG in Base64, or the fields of each panel."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        content = json.loads(_record_file(folder, scores, "pictures").read_bytes())
        if content["scores"] == scores.digest():
            return TypeAdapter(dict[str, str | list[dict[str, Any]]]).validate_python(content["pictures"])
    return {}


def sources_of(checkpoint: checkpoints.Checkpoint) -> list[Source]:
    """The versions of the code that trained it, as far as they were kept."""
    if "shared" in checkpoint.state:
        return [source] if (source := Source.read(checkpoint.path)).files else []
    folder = checkpoint.path.absolute().parent
    folder = folder.parent if folder.name.startswith("set-aside-") else folder
    return sources_in(folder.parent, checkpoint.step) if folder.name == "checkpoints" else []


def source_digest(versions: Iterable[Source]) -> str:
    return "+".join(dict.fromkeys(source.digest for source in versions if source.files))


def _record_file(folder: Path, scores: Scores, kind: str) -> Path:
    return folder / RECORDS / f"{kind}{'-of-input' * bool(scores.input)}.json"


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
