"""Where predicted flows go: an array and an archive of the scene for each pair, named by its first cloud."""

from collections.abc import Iterable
from pathlib import Path
from typing import Self

import numpy as np

from common.console import log
from common.errors import UserError
from common.files import atomic, require_writable
from recipes.data.naming import short_names
from recipes.data.sweeps.recordings import SCENE_SUFFIX
from recipes.models.flow.scene import Scene


class FlowFiles:
    def __init__(self, output: Path, pairs: list[tuple[Path, ...]]) -> None:
        """`output` is a folder or, for one pair, a .npy file."""
        self.folder, self.stems = output, short_names([str(x[0].absolute().with_suffix("")) for x in pairs])
        if output.suffix.lower() == ".npy" and not output.is_dir():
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
            log.warning(f"Other runs will take {self.path(0)} for the labels of the pair beside it.")
        return self

    def write(self, index: int, flow: np.ndarray) -> None:
        with atomic(self.path(index)) as file:
            np.save(file, flow)

    def write_scene(self, index: int, scene: Scene) -> None:
        with atomic(self.scene_path(index)) as file:
            np.savez_compressed(file, **vars(scene))
