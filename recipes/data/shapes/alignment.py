"""The alignment of a set of meshes, and its file."""

import zlib
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from common.errors import UserError, reading
from common.files import atomic
from recipes.io.arrays import Archive
from recipes.io.meshes import read_mesh
from recipes.io.records import Surface
from recipes.models.geometry import Frame, sample_surface
from recipes.models.scans.alignment import MAX_REFERENCES, NUM_POINTS, Alignment

ALIGNMENT_FILE = "alignment.npz"


def align_meshes(paths: list[Path]) -> Alignment:
    # The choice of references goes by name alone, so it is the same wherever the data lies.
    paths = sorted(paths, key=lambda path: zlib.crc32(str(path.parts[-2:]).encode(errors="replace")))
    if not (references := list(islice(filter(None, map(_surface_of, paths)), MAX_REFERENCES))):
        raise UserError("align: no training mesh is usable. Check `data`.")
    return Alignment.of_surfaces(references)


def rotation_of_mesh(alignment: Alignment, path: Path) -> np.ndarray:
    surface = _surface_of(path)
    return alignment.rotation_of(surface.points) if surface else np.eye(3)


def read_alignment(path: Path) -> Alignment:
    with reading(path, "an alignment that `prepare` wrote"), Archive(path) as arrays:
        return Alignment(arrays["points"], arrays["normals"])


def write_alignment(path: Path, alignment: Alignment) -> None:
    with atomic(path) as file:
        np.savez(file, points=alignment.points, normals=alignment.normals)


def _surface_of(path: Path) -> Surface | None:
    with suppress(UserError):  # Preparing the mesh will say what is wrong with it.
        mesh = read_mesh(path)
        vertices = Frame.around(mesh.vertices).normalize(mesh.vertices)
        return sample_surface(vertices, mesh.faces, NUM_POINTS, np.random.default_rng(0))
    return None
