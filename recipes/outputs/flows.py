"""Where predicted flows go: an array and an archive of the scene for each pair, named by its first cloud."""

# Axes: N rows of a cloud.

from collections.abc import Iterable
from pathlib import Path
from typing import Self
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np

from common.errors import UserError
from common.files import atomic, names_a_file
from common.ownership import clear, is_of_other_input, is_own, move_aside, require_writable
from recipes.data.sweeps.recordings import SCENE_SUFFIX
from recipes.io.naming import short_names
from recipes.models.flow.pair import turn
from recipes.models.flow.scene import Scene

BLANKS = {"residual_flow": np.nan, "moving": False, "ground": False, "object_id": -1, "track_id": -1}
"""What a scene has for a row that is no point."""


class FlowFiles:
    def __init__(self, output: Path, sweeps: list[Path], sources: list[tuple[Path, ...]]) -> None:
        """`output` is a folder or, for one pair, a .npy file. `sweeps` and `sources` have an entry for each pair."""
        self.sweeps = sweeps
        self.sources = sources
        self.folder = output
        self.stems = short_names([str(x.absolute().with_suffix("")) for x in sweeps])
        if names_a_file(output, [".npy", ".zip"]):
            if len(sweeps) > 1:
                raise UserError(f"--output {output} is one file, and there will be several flows. Name a folder.")
            self.folder = output.parent
            self.stems = [output.stem]

    def path(self, index: int) -> Path:
        return self.folder / f"{self.stems[index]}.npy"

    def scene_path(self, index: int) -> Path:
        return self.folder / f"{self.stems[index]}{SCENE_SUFFIX}"

    def check(self, labels: Iterable[Path]) -> Self:
        """Refuse now what could not be written later."""
        indices = range(len(self.stems))
        require_writable(*map(self.path, indices), *map(self.scene_path, indices), labels=labels)
        if self.stems == ["flow"] and any(self.folder.glob("[pP][cC]1.*")):
            raise UserError(
                f"{self.path(0)} would be taken for the labels of the pair beside it. Choose another --output."
            )
        for index, files in enumerate(self.sources):
            require_writable(self.path(index), self.scene_path(index), made_from=files)
        return self

    def move_other_drive_aside(self, *also: Path) -> None:
        """If these flows take the names of another drive's, all of those make way, with what `also` belongs to them."""
        if not any(is_of_other_input(self.scene_path(index)) for index in range(len(self.stems))):
            return
        for scene in filter(is_own, sorted(self.folder.glob(f"*{SCENE_SUFFIX}"))):
            if is_of_other_input(scene):
                clear(scene.with_name(f"{scene.name.removesuffix(SCENE_SUFFIX)}.npy"))
                clear(scene)
        for file in filter(Path.exists, also):
            move_aside(file)

    def write(
        self, index: int, flow: np.ndarray, scene: Scene, kept: np.ndarray, to_file: np.ndarray, **notes: float
    ) -> None:
        """With a row for every row of the cloud, in its own axes and units.

        Args:
            kept: [N] flags of the rows that `flow` and `scene` are of. The others neither move nor are ground.
            to_file: [4, 4] from the coordinates of those to the file's.
            notes: single values for the scene's archive.
        """

        def all_rows(values: np.ndarray, otherwise: float) -> np.ndarray:
            if values.ndim == 2:
                values = turn(values, to_file[:3, :3])
            return np.insert(values, gaps, otherwise, axis=0) if len(gaps) else values

        gaps = np.flatnonzero(~kept) - np.arange((~kept).sum())
        with atomic(self.path(index)) as file:
            np.save(file, all_rows(flow, np.nan))
        arrays = {"ego_motion": to_file @ scene.ego_motion @ np.linalg.inv(to_file)}
        arrays |= {name: np.array(value) for name, value in notes.items()}
        arrays |= {name: all_rows(getattr(scene, name), blank) for name, blank in BLANKS.items()}
        # As `np.savez_compressed` does, at a level that takes a third of the time.
        with atomic(self.scene_path(index)) as file, ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1) as archive:
            for name, values in arrays.items():
                with archive.open(f"{name}.npy", "w") as member:
                    np.save(member, values)
