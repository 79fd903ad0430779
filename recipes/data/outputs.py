"""Where predicted meshes go: one PLY each, named briefly, and never over an input or each other."""

from collections import Counter
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from accelerate.utils import gather_object

from common.console import log
from common.errors import UserError, some
from recipes.data.meshes import MESH_SUFFIXES, Frame, write_ply

if TYPE_CHECKING:
    from trimesh import Trimesh


class Outputs:
    def __init__(self, folder: Path, names: list[str]) -> None:
        self.folder = folder
        self.stems = dict(zip(names, short_names(names), strict=True))
        self._empty: list[str] = []

    @classmethod
    def of_inputs(cls, target: Path, inputs: list[Path], single: bool = True) -> "Outputs":
        """Named by each input's stem. `target` is a folder or, if one input gives a `single` mesh, a PLY file."""
        outputs = cls(target, [])
        bare = [path.absolute().parent / path.stem for path in inputs]
        uses = Counter(bare)
        names = [
            f"{name}-{path.suffix[1:]}" if uses[name] > 1 else str(name)
            for name, path in zip(bare, inputs, strict=True)
        ]
        outputs.stems = dict(zip(map(str, inputs), short_names(names), strict=True))
        if target.suffix.lower() in MESH_SUFFIXES and not target.is_dir():
            if target.suffix.lower() != ".ply":
                raise UserError(f"--output {target}: meshes are written as PLY. Name a .ply file or a folder.")
            if len(inputs) != 1 or not single:
                raise UserError(f"--output {target} is one file, and there will be several meshes. Name a folder.")
            outputs.folder, outputs.stems = target.parent, {str(inputs[0]): target.stem}
        if lost := {path.resolve() for path in inputs} & {outputs.path(name).resolve() for name in outputs.stems}:
            raise UserError(f"The result would replace the input {some(sorted(lost))}. Choose another --output.")
        return outputs

    def add_between(self, first: str, second: str, index: int) -> str:
        """Make room for a blend of two meshes. Returns its name."""
        name = f"blend {index} of {first} and {second}"
        self.stems[name] = f"{self.stems[first]}-to-{self.stems[second]}-{index:02}"
        return name

    def path(self, name: str) -> Path:
        return self.folder / f"{self.stems[name]}.ply"

    def write(self, name: str, mesh: "Trimesh", frame: Frame | None) -> None:
        """Write a mesh in the units that `frame` came from. An empty mesh leaves no file."""
        if len(mesh.faces):
            write_ply(self.path(name), (frame or Frame()).restore(mesh.vertices), mesh.faces)
        else:
            self._empty.append(name)
            log.warning(f"{name}: the model gives it no surface.", extra={"every_process": True})

    def conclude(self) -> None:
        """On all processes: say where the meshes are, and fail if one is missing."""
        empty = gather_object(self._empty)
        if len(empty) < len(self.stems):
            log.info(f"Meshes: {self.path(*self.stems) if len(self.stems) == 1 else self.folder}")
        if empty:
            raise UserError(
                f"No surface was found for {some(empty)}: the field is nowhere negative. Train longer, or check "
                "that the input is like the training shapes and turned as they are."
            )


def short_names(names: list[str]) -> list[str]:
    """The last part of each path-like name, and as many of the parts before it as tell it from the others."""
    parts = [[part for part in PurePath(name).parts if part != PurePath(name).anchor] for name in names]
    lengths = [1] * len(names)
    while True:
        short = ["-".join(part[-length:]) for part, length in zip(parts, lengths, strict=True)]
        uses = Counter(name.casefold() for name in short)
        clashes = [k for k, name in enumerate(short) if uses[name.casefold()] > 1]
        if not any(lengths[k] < len(parts[k]) for k in clashes):
            return [f"{name}-{k + 1}" if uses[name.casefold()] > 1 else name for k, name in enumerate(short)]
        for k in clashes:
            lengths[k] += 1
