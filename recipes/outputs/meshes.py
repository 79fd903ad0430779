"""Where predicted meshes go: a file each, named briefly, in the format that `--output` asks for."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from common.console import log
from common.errors import FailedChecks, UserError, some
from common.files import names_a_file, write_bytes
from common.ownership import clear, require_writable
from recipes.io.naming import short_names
from recipes.io.ply import write_ply
from recipes.models.geometry import Frame, colours_of

if TYPE_CHECKING:
    from trimesh import Trimesh

MESH_FORMATS = (".ply", ".glb", ".obj", ".stl", ".off")
NO_SURFACE = "the model gives it no surface. Train longer, or check that it is like the training shapes."


def write_mesh(path: Path, vertices: np.ndarray, faces: np.ndarray, colors: np.ndarray | None = None) -> None:
    """In the format of the path's suffix. Only STL cannot keep the detail of a small mesh far from the origin.

    `colors` are [V, 3] bytes in sRGB, as photos have them.
    """
    import trimesh

    if (kind := path.suffix.lower()[1:]) == "ply":
        return write_ply(path, vertices, faces, colors=colors)
    mesh = trimesh.Trimesh(vertices, faces, vertex_colors=colors, process=False)
    far = np.abs(vertices).max() > 100 * mesh.scale
    if kind == "glb":
        content = _glb(vertices, faces, colors, mesh.bounds.mean(axis=0) * far)
    elif kind == "stl":
        content = mesh.export(file_type="stl_ascii" if far else "stl")
    else:
        content = mesh.export(file_type=kind, digits=max(8, 8 - int(np.log10(mesh.scale))))
    write_bytes(path, content.encode() if isinstance(content, str) else content)


def decimated(mesh: "Trimesh", num_faces: int | None) -> "Trimesh":
    """With at most so many faces, by quadric edge collapse. Each vertex has the colour of the nearest old one."""
    import igl
    from scipy.spatial import cKDTree
    from trimesh import Trimesh

    if num_faces is None or len(mesh.faces) <= num_faces:
        return mesh
    faces = mesh.faces[igl.is_edge_manifold(np.array(mesh.faces))[1].all(axis=1)]  # It takes no others.
    small = Trimesh(*igl.qslim(np.array(mesh.vertices), np.array(faces, np.int32), num_faces)[:2], process=False)
    if (colours := colours_of(mesh)) is not None:
        small.visual.vertex_colors = colours[cKDTree(mesh.vertices).query(small.vertices)[1]]
    return small


def _glb(vertices: np.ndarray, faces: np.ndarray, colors: np.ndarray | None, center: np.ndarray) -> Any:
    """The vertices are stored in float32, so they count from `center`. The node puts them back."""
    import trimesh

    mesh = trimesh.Trimesh(vertices - center, faces, process=False)
    scene = trimesh.Scene()
    transform = np.eye(4)
    transform[:3, 3] = center
    scene.add_geometry(mesh, transform=transform)
    if colors is None:
        return scene.export(file_type="glb")
    # glTF's colours are linear. trimesh would store them as bytes, in which the dark ones are lost.
    shares = colors[:, :3] / 255
    linear = np.where(shares <= 0.04045, shares / 12.92, ((shares + 0.055) / 1.055) ** 2.4)
    mesh.vertex_attributes["_LINEAR"] = linear.astype(np.float32)

    def name_the_colors(tree: dict[str, Any]) -> None:
        attributes = tree["meshes"][0]["primitives"][0]["attributes"]
        attributes["COLOR_0"] = attributes.pop("_LINEAR")

    return scene.export(file_type="glb", tree_postprocessor=name_the_colors)


class MeshFiles:
    def __init__(self, folder: Path, names: list[str]) -> None:
        self.folder = folder
        self.suffix = ".ply"
        self.stems = dict(zip(names, short_names(names), strict=True))

    @classmethod
    def of_inputs(cls, target: Path, inputs: list[Path], single: bool = True, more: Sequence[str] = ()) -> Self:
        """Named by each input's stem, with `more` that no input stands for.

        `target` is a folder or, if there is a `single` mesh, its file.
        """
        files = cls(target, [])
        bare = [path.absolute().parent / path.stem for path in inputs]
        uses = Counter(bare)
        names = [
            f"{name}-{path.suffix[1:]}" if uses[name] > 1 else str(name)
            for name, path in zip(bare, inputs, strict=True)
        ]
        files.stems = dict(zip(map(str, inputs), short_names(names), strict=True))
        files._add(list(more))
        if names_a_file(target, MESH_FORMATS):
            if len(files.stems) != 1 or not single:
                raise UserError(f"--output {target} is one file, and there will be several meshes. Name a folder.")
            files.folder = target.parent
            files.suffix = target.suffix
            files.stems = dict.fromkeys(files.stems, target.stem)
        return files

    def add_between(self, first: str, second: str, index: int) -> str:
        """Make room for a blend of two meshes. Returns its name."""
        name = f"blend {index} of {first} and {second}"
        self.stems[name] = f"{self.stems[first]}-to-{self.stems[second]}-{index:02}"
        return name

    def _add(self, names: list[str]) -> None:
        taken = {stem.casefold() for stem in self.stems.values()}
        stems = dict(zip(names, short_names(names), strict=True))
        if both := [stem for stem in stems.values() if stem.casefold() in taken]:
            raise UserError(f"Two meshes would be called {some(both)}. Ask for them in separate commands.")
        self.stems |= stems

    def path(self, name: str) -> Path:
        return self.folder / f"{self.stems[name]}{self.suffix}"

    def check(self, sources: Mapping[str, Sequence[Path]] | None = None) -> Self:
        """Refuse now what could not be written later. `sources` are the files that each mesh is made from."""
        require_writable(*map(self.path, self.stems))
        for name, files in (sources or {}).items():
            require_writable(self.path(name), made_from=files)
        return self

    def write(self, name: str, mesh: "Trimesh", frame: Frame | None) -> bool:
        """Write a mesh in the units that `frame` came from. An empty mesh leaves no file, and gives False."""
        if len(mesh.faces):
            write_mesh(self.path(name), (frame or Frame()).restore(mesh.vertices), mesh.faces, colours_of(mesh))
        else:
            clear(self.path(name))  # An earlier result would pass for this one.
        return bool(len(mesh.faces))

    def missing(self) -> dict[str, str]:
        """For `Run.failed`, once all were written."""
        return {name: NO_SURFACE for name in self.stems if not self.path(name).exists()}

    def announce(self, written: dict[str, bool]) -> None:
        """Say where the meshes are, and fail if one is missing."""
        if any(written.values()):
            log.info(f"Meshes: {self.path(*self.stems) if len(self.stems) == 1 else self.folder}")
        if empty := [name for name, is_there in written.items() if not is_there]:
            raise FailedChecks(dict.fromkeys(empty, NO_SURFACE))
