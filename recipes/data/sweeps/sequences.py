"""The clouds that `predict` is given, and the files of their flow."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from common.console import log
from common.errors import UserError, some
from common.files import atomic
from recipes.data.outputs import short_names
from recipes.data.sweeps.collection import PairSpec, require_near
from recipes.data.sweeps.finding import natural_order
from recipes.data.sweeps.pairs import TO_MODEL_AXES, Pair, guess_up, is_archive_of_a_pair, read_pair, turn
from recipes.data.sweeps.recordings import within_logs


class Inputs:
    """Clouds in time order, or archives that each hold a pair. `output` is a folder or, for one pair, a .npy file."""

    def __init__(self, paths: list[Path], output: Path, spec: PairSpec) -> None:
        archives = [path for path in paths if is_archive_of_a_pair(path)]
        self.files: list[tuple[Path, ...]] = [(path,) for path in archives] or list(within_logs(paths))
        if not archives and len(self.files) < len(paths) - 1:
            ends = some(sorted({*paths[:-1]} - {files[0] for files in self.files}), 3)
            if not self.files:
                raise UserError(
                    f"{some(paths, 3)} are of different logs or sensors. Give sweeps that follow each other."
                )
            log.warning(f"No flow for {ends}: the next input is of another log, sensor or scene.")
        if not self.files or 0 < len(archives) < len(paths):
            raise UserError("predict needs --input with two or more clouds in time order, or with archives of pairs.")
        self.folder, self.stems = output, short_names([str(x[0].absolute().with_suffix("")) for x in self.files])
        if output.suffix.lower() == ".npy" and not output.is_dir():
            if len(self.files) > 1:
                raise UserError(f"--output {output} is one file, and there will be several flows. Name a folder.")
            self.folder, self.stems = output.parent, [output.stem]
        if lost := {path.resolve() for path in paths} & {self.path(k).resolve() for k in range(len(self.files))}:
            raise UserError(f"The flow would replace the input {some(sorted(lost))}. Choose another --output.")
        up = guess_up(paths[0], read_pair(self.files[0]).source) if spec.up == "auto" else spec.up
        log.info(f"Taking {up} to be up.")
        if not archives and paths == sorted(paths) != sorted(paths, key=lambda x: (x.parent, natural_order(x))):
            log.warning(
                "The inputs are in the order of the alphabet, not of their numbers. Is that their order in time?"
            )
        self._has_ground, self._axes = spec.has_ground, TO_MODEL_AXES[up] * spec.metres_per_unit

    def check(self, farthest: float) -> None:
        for index, files in enumerate(self.files):
            pair, finite = self.read(index)
            if pair.is_empty:
                raise UserError(f"{files[-1 if len(pair.source) else 0]}: none of its points is finite. Leave it out.")
            require_near(pair, farthest, files)
            if not finite.all():
                log.warning(f"{files[0]}: {(~finite).sum()} rows are not finite, and their flow will be NaN.")

    def read(self, index: int) -> tuple[Pair, np.ndarray]:
        """The finite points in the model's axes, and flags of the source's rows that those are."""
        pair = read_pair(self.files[index]).turned(self._axes)
        finite = [np.isfinite(cloud).all(axis=1) for cloud in (pair.source, pair.target)]
        pair = replace(pair.rows(*finite), has_ground=self._has_ground)
        labelled = pair.flow is None or np.isfinite(pair.flow).all()
        return pair if labelled else replace(pair, flow=None), finite[0]

    def path(self, index: int) -> Path:
        return self.folder / f"{self.stems[index]}.npy"

    def write(self, index: int, flow: np.ndarray, finite: np.ndarray) -> None:
        """A row for every row of the input, in its axes and units."""
        rows = np.full((len(finite), 3), np.nan, np.float32)
        rows[finite] = turn(flow, np.linalg.inv(self._axes))
        with atomic(self.path(index)) as file:
            np.save(file, rows)
