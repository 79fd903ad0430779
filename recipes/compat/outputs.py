"""`Outputs`, which is now `MeshFiles`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from accelerate.utils import gather_object

from common.errors import UserError, some
from recipes.data.meshes import Frame
from recipes.data.naming import short_names as short_names
from recipes.outputs.meshes import MeshFiles

if TYPE_CHECKING:
    from trimesh import Trimesh


class Outputs(MeshFiles):
    def __init__(self, folder: Path, names: list[str]) -> None:
        super().__init__(folder, names)
        self._empty: list[str] = []

    @classmethod
    def of_inputs(cls, target: Path, inputs: list[Path], single: bool = True, more: Sequence[str] = ()) -> Self:
        outputs = super().of_inputs(target, inputs, single, more)
        if lost := {path.resolve() for path in inputs} & {outputs.path(name).resolve() for name in outputs.stems}:
            raise UserError(f"The result would replace the input {some(sorted(lost))}. Choose another --output.")
        return outputs

    def write(self, name: str, mesh: "Trimesh", frame: Frame | None) -> bool:
        if not (written := super().write(name, mesh, frame)):
            self._empty.append(name)
        return written

    def conclude(self) -> None:
        empty = gather_object(self._empty)
        self.announce({name: name not in empty for name in self.stems})
