"""Where predicted flows go: an array and an archive of the scene for each pair, named by its first cloud."""

from collections.abc import Iterable
from pathlib import Path
from typing import Self

import numpy as np

from common.errors import UserError
from common.files import atomic, clear, is_of_other_input, is_own, move_aside, names_a_file, require_writable
from recipes.data.naming import short_names
from recipes.data.sweeps.recordings import SCENE_SUFFIX
from recipes.models.flow.scene import Scene


class FlowFiles:
    def __init__(self, output: Path, pairs: list[tuple[Path, ...]]) -> None:
        """`output` is a folder or, for one pair, a .npy file."""
        self.pairs = pairs
        self.folder, self.stems = output, short_names([str(x[0].absolute().with_suffix("")) for x in pairs])
        if names_a_file(output, [".npy"]):
            if len(pairs) > 1:
                raise UserError(f"--output {output} is one file, and there will be several flows. Name a folder.")
            self.folder, self.stems = output.parent, [output.stem]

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
        for index, files in enumerate(self.pairs):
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

    def write(self, index: int, flow: np.ndarray) -> None:
        with atomic(self.path(index)) as file:
            np.save(file, flow)

    def write_scene(self, index: int, scene: Scene) -> None:
        with atomic(self.scene_path(index)) as file:
            np.savez_compressed(file, **vars(scene))
