"""Another method's meshes, matched with held-out shapes by stem."""

from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from common.errors import UserError, reading, some
from recipes.data.shapes.prepared import Shape
from recipes.io.inputs import list_inputs
from recipes.io.meshes import MESH_SUFFIXES, read_mesh
from recipes.io.naming import short_names
from recipes.models.geometry import Frame
from recipes.models.solids import Solid

if TYPE_CHECKING:
    from trimesh import Trimesh


def match_meshes(inputs: list[Path], shapes: list[Shape]) -> dict[str, Path]:
    """A file for every shape, named as ours would be, by the shape's id, or as its true mesh."""
    by_stem = defaultdict(list)
    for path in dict.fromkeys(list_inputs(inputs, MESH_SUFFIXES)):
        by_stem[path.stem.casefold()].append(path)
    matches = dict[str, Path]()
    missing = []
    for shape, stem in zip(shapes, short_names([shape.name for shape in shapes]), strict=True):
        names = stem, shape.name.rpartition("/")[2], shape.mesh.stem if shape.mesh else ""
        files = next((by_stem[name.casefold()] for name in names if name.casefold() in by_stem), [])
        if len(files) > 1:  # As in DeepSDF's Reconstructions, or in the data itself, folders may tell them apart.
            folders = {part.casefold() for part in shape.name.split("/")[-2:]}
            files = [file for file in files if file.parent.name.casefold() in folders] or files
        if len(files) > 1 or (files and files[0] in matches.values()):
            raise UserError(f"It is unclear whether {some(files)} is of {shape.name}. Name one file {names[0]}.")
        matches |= {shape.name: files[0]} if files else {}
        missing += [] if files else [names[0]]
    if missing:  # Scoring the others alone would reward a method for its failures.
        raise UserError(
            f"--input has no mesh for {len(missing)} of the {len(shapes)} held-out shapes: {some(missing)}. "
            "Add them, or name the others in a test_split."
        )
    return matches


def read_others(path: Path, shape: Shape, frame: Frame) -> tuple["Trimesh", bool]:
    """The mesh, facing outward and taken by `frame` to the shape's own, and whether it then lies where that does."""
    from trimesh import Trimesh

    mesh = read_mesh(path)
    vertices = frame.normalize(mesh.vertices)
    truth = shape.surface()
    if truth is None:
        raise UserError(f"{shape.name} has no true surface to score {path} against. Set true_meshes to the meshes.")
    own = Frame.around(vertices)
    true = Frame.around(truth.points)
    is_there = bool(0.33 < own.scale / true.scale < 3 and np.linalg.norm(own.offset - true.offset) * true.scale <= 1)
    with reading(path, "a mesh"):
        solid = Solid.of_any_mesh(own.normalize(vertices), mesh.faces)
    return Trimesh(own.restore(solid.vertices), np.vstack([solid.boundary, solid.sheets]), process=False), is_there
