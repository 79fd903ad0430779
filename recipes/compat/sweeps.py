"""Finding pairs by a `Run`; and `Inputs`, which is now `Sweeps` and `FlowFiles`."""

from pathlib import Path
from typing import Any

import numpy as np

from common.checkpoints import Checkpoint
from common.errors import UserError, some
from common.files import GUARDS
from common.run import Run
from recipes.compat.runs import past_of
from recipes.data.sweeps.collection import Entry, PairSpec
from recipes.data.sweeps.finding import listing_fingerprint, scoring_split, training_split
from recipes.data.sweeps.sequences import Sweeps
from recipes.outputs.flows import FlowFiles


def find_pairs(run: Run) -> tuple[list[Entry], list[Entry]]:
    split = training_split(run.spec, getattr(run, "folder", Path()), past_of(run))
    return split.train, split.held_out


def note_of(train: list[Entry], val: list[Entry]) -> dict[str, Any]:
    return {"fingerprint": listing_fingerprint(train + val), "held_out": [entry.name for entry in val]}


def pairs_to_score(run: Run, note: dict[str, Any] | None) -> list[Entry]:
    past = past_of(run)
    if note and not past:
        settings = run.spec.model_dump(mode="json") | {"data": ""}
        past = [Checkpoint({}, {}, {"pairs": note, "spec": settings}, run.folder)]
    return scoring_split(run.spec, run.folder, past).held_out


class Inputs(Sweeps):
    def __init__(self, paths: list[Path], output: Path, spec: PairSpec) -> None:
        super().__init__(paths, spec)
        self._flows = FlowFiles(output, self.files)
        self.folder, self.stems = self._flows.folder, self._flows.stems
        if GUARDS:
            self._flows.check(self.labels())
        if lost := {path.resolve() for path in paths} & {self.path(k).resolve() for k in range(len(self.files))}:
            raise UserError(f"The flow would replace the input {some(sorted(lost))}. Choose another --output.")

    def path(self, index: int) -> Path:
        return self._flows.path(index)

    def write(self, index: int, flow: np.ndarray, finite: np.ndarray) -> None:
        self._flows.write(index, self.as_given(flow, finite))
