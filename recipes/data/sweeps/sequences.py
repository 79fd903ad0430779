"""The clouds that `predict` is given."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from common.console import log
from common.errors import UserError, some
from common.files import any_case, is_own, protect
from recipes.data.listing import list_inputs
from recipes.data.sweeps.collection import PairSpec, as_specified, require_near
from recipes.data.sweeps.finding import SWEEP_SUFFIXES, pairs_among
from recipes.data.sweeps.pairs import TO_MODEL_AXES, Pair, guess_up, is_archive_of_a_pair, read_pair, turn
from recipes.data.sweeps.poses import MAX_ERROR, ego_motions, require_fitting_poses
from recipes.data.sweeps.recordings import as_recorded, sweeps_among, within_logs
from recipes.models.flow.alignment import Registration
from recipes.models.flow.motions import in_other_axes
from recipes.models.flow.scene import Scene

LEAST_OVERLAP = 0.5


class Sweeps:
    """Clouds in time order, or archives that each hold a pair; or folders of either."""

    def __init__(self, paths: list[Path], spec: PairSpec) -> None:
        if folders := [path for path in paths if path.is_dir()]:
            if len(folders) < len(paths):
                raise UserError(f"--input has the folder {folders[0]} among files. Give either folders or files.")
            found = (pairs_among(list_inputs([x], SWEEP_SUFFIXES), x) for x in folders)
            self.files = [entry.files for entries in found for entry in entries]
        else:
            self.files = _pairs_of(paths)
        if not self.files:
            raise UserError("predict needs --input with two or more clouds in time order, or with archives of pairs.")
        up = guess_up(self.files[0][0], read_pair(self.files[0]).source) if spec.up == "auto" else spec.up
        log.info(f"Taking {up} to be up.")
        self._spec, self._up, self._axes = spec, up, TO_MODEL_AXES[up] * spec.metres_per_unit
        self.motions, self.pose_files = ego_motions(self.files, spec.poses)
        protect(self.pose_files)

    def labels(self) -> Iterator[Path]:
        """What lies beside the clouds and belongs to them."""
        for folder in dict.fromkeys(files[0].parent for files in self.files if files[0].stem.lower() == "pc1"):
            yield any_case(folder, "flow.npy")

    def check(self, farthest: float) -> None:
        for index, files in enumerate(self.files):
            pair, finite = self.read(index)
            if pair.is_empty:
                raise UserError(f"{files[-1 if len(pair.source) else 0]}: none of its points is finite. Leave it out.")
            require_near(pair, farthest, files)
            if not finite.all():
                log.info(f"{files[0]}: {(~finite).sum()} rows are not finite, and their flow will be NaN.")
        posed = [index for index, files in enumerate(self.files) if files in self.motions]
        require_fitting_poses(posed, lambda index: self.read(index)[0], self.pose_files)

    def misfit(self, registration: Registration) -> str | None:
        """Why a pair's flow cannot be trusted: its clouds hardly show one scene, or its poses are far from them."""
        if registration.overlap < LEAST_OVERLAP:
            return (
                f"only {registration.overlap:.0%} of its non-ground points are found in the next cloud. Check that "
                "they follow each other, and the poses, `up` and metres_per_unit."
            )
        if (gap := registration.disagreement) > MAX_ERROR / 2:
            return f"its poses put the scene {gap:.2f} m from where the sweeps show it. poses=null does without."
        return None

    def read(self, index: int) -> tuple[Pair, np.ndarray]:
        """The finite points in the model's axes, and flags of the source's rows that those are."""
        pair = as_specified(read_pair(self.files[index]), self._spec, self._up, self.motions.get(self.files[index]))
        if self.files[index][0].stem.lower() == "pc1" and is_own(any_case(self.files[index][0].parent, "flow.npy")):
            pair = replace(pair, flow=None)  # An earlier prediction is no label.
        finite = [np.isfinite(cloud).all(axis=1) for cloud in (pair.source, pair.target)]
        pair = pair.rows(*finite)
        labelled = pair.flow is None or np.isfinite(pair.flow).all()
        return pair if labelled else replace(pair, flow=None), finite[0]

    def as_given(self, flow: np.ndarray, finite: np.ndarray) -> np.ndarray:
        """A row for every row of the input, in its axes and units."""
        rows = np.full((len(finite), 3), np.nan, np.float32)
        rows[finite] = turn(flow, np.linalg.inv(self._axes))
        return rows

    def scene_as_given(self, scene: Scene, finite: np.ndarray) -> Scene:
        """The same for a scene. A row that is not finite neither moves nor is ground."""
        moving, ground, ids = np.zeros_like(finite), np.zeros_like(finite), np.full(len(finite), -1, np.int32)
        moving[finite], ground[finite], ids[finite] = scene.moving, scene.ground, scene.object_id
        ego_motion = in_other_axes(scene.ego_motion, np.linalg.inv(self._axes))
        return Scene(ego_motion, self.as_given(scene.residual_flow, finite), moving, ground, ids)


def _pairs_of(paths: list[Path]) -> list[tuple[Path, ...]]:
    if archives := [path for path in paths if is_archive_of_a_pair(path)]:
        return [(path,) for path in archives] if len(archives) == len(paths) else []
    if len(paths) > 2 and len({path.parent for path in paths}) == 1:  # As from `drive/*`, with its poses and its map.
        sweeps = set(sweeps_among(paths))
        paths = [path for path in paths if path in sweeps or not path.is_file()]
    recordings = as_recorded(paths)
    if (ordered := [path for recording in recordings for path in recording]) != paths:
        log.info(f"Taking the inputs in the order of their numbers: {some(path.name for path in ordered)}.")
    paths = ordered
    pairs: list[tuple[Path, ...]] = [pair for recording in recordings for pair in within_logs(recording)]
    if len(pairs) < len(paths) - 1:
        if not pairs:
            raise UserError(f"{some(paths, 3)} are of different logs or sensors. Give sweeps that follow each other.")
        ends = some(sorted({*paths[:-1]} - {files[0] for files in pairs}), 3)
        log.info(f"No flow for {ends}: the next input is of another log, sensor or scene.")
    return pairs
