"""The record of what a run's scores are of: which weights, settings, source and data.

`spec.json` cannot tell, since `evaluate` takes other settings and checkpoints and leaves that file alone.
"""

import ast
import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import BaseModel, TypeAdapter

from common import checkpoints
from common.changes import BOOKKEEPING_KEYS, OPERATIONAL_KEYS
from common.errors import UserError, reading
from common.files import write_json
from common.ownership import RECORDS
from common.report.page import Pictures
from common.report.pictures import png_text
from common.spec import is_among

if TYPE_CHECKING:
    from common.run import Run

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
    """A digest for each version of the recipe that trained or scored the model."""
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


def record(run: "Run", scores: Scores, pictures: Pictures) -> None:
    """Before `results.json` is written. The digest ties the two, so a kill in between misleads nobody."""
    spec, source = run.spec, getattr(run.args, "source", b"")
    scoring = Scoring(scores.digest(), run.args.recipe, spec.model_dump(mode="json"), source_digest([source]))
    checkpoint = run.checkpoint_in_use
    if run.args.command == "train":
        checkpoint, path = None, run.checkpoints.path(scores.step)
        with suppress(UserError):  # A loop of one's own need not have saved this step.
            checkpoint = checkpoints.Checkpoint({}, {}, checkpoints.read_state(path), path)
    if checkpoint and not scores.input:
        state, unread = checkpoint.state, (*UNIMPORTANT_KEYS, *(spec.inference_keys or ()))
        scoring.weights = state.get("crc32", {}).get("model")
        scoring.source = source_digest([*(file.read_bytes() for file in sources_of(checkpoint)), source])
        changed = checkpoint.changes(spec)
        scoring.trained_with = {key: was for key, (was, _) in changed.items() if not is_among(key, unread)}
        scoring.changes = [change for change in state.get("changes", []) if not is_among(change["key"], unread)]
        if isinstance(split := state.get("split"), dict):
            trained = sorted(split.get("train", {}).values())
            scored = [split.get("held_out", {}).get(name) for name in sorted(scores.items)]
            scoring.trained_items = _digest(trained) if trained and all(trained) else ""
            if scored and all(scored) and not any("data" in key or "generated" in key for key in changed):
                scoring.held_out_items = _digest(scored)
    shown: dict[str, Any] = {key: png_text(x) for key, x in pictures.items() if isinstance(x, np.ndarray)}
    shown |= {key: list(map(asdict, x)) for key, x in pictures.items() if isinstance(x, list)}
    write_json(_record_file(run.folder, scores, "pictures"), {"scores": scoring.scores, "pictures": shown})
    write_json(_record_file(run.folder, scores, "scoring"), asdict(scoring))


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
    """Those of the report, by caption: a PNG in Base64, or the fields of each `Panel`."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        content = json.loads(_record_file(folder, scores, "pictures").read_bytes())
        if content["scores"] == scores.digest():
            return TypeAdapter(dict[str, str | list[dict[str, Any]]]).validate_python(content["pictures"])
    return {}


def sources_of(checkpoint: checkpoints.Checkpoint) -> list[Path]:
    """The versions of the recipe that trained it, as far as they were kept."""
    if "shared" in checkpoint.state:
        return sorted(checkpoint.path.glob("*.py"))
    folder = checkpoint.path.absolute().parent
    return sources_in(folder.parent, checkpoint.step) if folder.name == "checkpoints" else []


def sources_in(run_folder: Path, step: int) -> list[Path]:
    kept = {int(x.parent.name[10:]): x for x in run_folder.glob("source/from-step-*[0-9]/*.py")}
    return [kept[first] for first in sorted(kept) if first <= step]


def source_digest(versions: Iterable[bytes]) -> str:
    """Comments and layout play no part."""
    digests = []
    for source in filter(None, versions):
        with suppress(SyntaxError, ValueError, RecursionError):
            source = ast.unparse(ast.parse(source)).encode()
        digests.append(hashlib.sha256(source).hexdigest()[:7])
    return "+".join(dict.fromkeys(digests))


def _record_file(folder: Path, scores: Scores, kind: str) -> Path:
    return folder / RECORDS / f"{kind}{'-of-input' * bool(scores.input)}.json"


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
