"""What an input says about a shape's signed distance: for each of some points, a lowest and a highest value.

A sample file or a mesh gives exact values. A cloud or a partial scan gives zero on its points and bounds elsewhere.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from common.errors import UserError, reading
from recipes.data.shapes.prepared import Shape, draw_samples, read_samples
from recipes.io.arrays import Archive
from recipes.io.clouds import read_geometry, require_volume
from recipes.io.records import Surface
from recipes.models.geometry import RADIUS, Frame, sample_surface
from recipes.models.scans.normals import outward_normals
from recipes.models.solids import Solid

NUM_POINTS = 30_000
"""A larger cloud is thinned to this many points."""
NUM_MESH_SAMPLES = 100_000
NORMAL_STEP = 0.01
"""The paper's η: how far along its normal a point's two neighbours lie."""


@dataclass
class Observations:
    groups: list[np.ndarray]
    """[·, 5] rows of x, y, z, lowest and highest distance. A fit draws equally from each group."""
    frame: Frame
    """From the input's own units to those of the rows."""
    frame_is_a_guess: bool = False
    """The true frame depends on parts of the shape that were not seen. The first group then lies on the surface."""

    radius: ClassVar[float] = RADIUS
    """Where the farthest point of a whole shape lies, in the units of the rows."""

    @classmethod
    def of_samples(cls, halves: tuple[np.ndarray, ...], frame: Frame | None) -> "Observations":
        return cls([rows[:, [0, 1, 2, 3, 3]] for rows in halves if len(rows)], frame or Frame())


def observe(path: Path, partial: bool, viewpoint: tuple[float, ...] | None, normalized: bool) -> Observations:
    """Read a sample file, a mesh or a cloud. The arguments are the spec keys of those names."""
    if is_sample_file(path):
        return Observations.of_samples(read_samples(path), None if normalized else _frame_of_sample_file(path))
    geometry = read_geometry(path)
    random = np.random.default_rng(0)
    partial = partial or viewpoint is not None
    if not isinstance(geometry, Surface) and partial:
        geometry = sample_surface(geometry.vertices, geometry.faces, NUM_POINTS, random)
    points = geometry.points if isinstance(geometry, Surface) else geometry.vertices
    if normalized and np.abs(points).max() > 1.5:
        raise UserError(
            f"{path} reaches {np.abs(points).max():.3g} from the origin, so it is not `normalized`. Unset that."
        )
    if not isinstance(geometry, Surface):
        frame = Frame() if normalized else Frame.around(points)
        with reading(path, "a mesh"):
            rows = draw_samples(Solid.of_any_mesh(frame.normalize(points), geometry.faces), NUM_MESH_SAMPLES, random)
        return Observations.of_samples((rows[rows[:, 3] >= 0], rows[rows[:, 3] < 0]), frame)

    require_volume(path, points)
    frame = Frame() if normalized else Frame.around(points)
    kept = random.permutation(len(points))[:NUM_POINTS]
    points = frame.normalize(points[kept])
    normals = None if geometry.normals is None else geometry.normals[kept]
    groups = [bounds(points, 0, 0), _within_reach(points, random)]
    eye = None if viewpoint is None else frame.normalize(np.array(viewpoint))
    groups += what_sides_tell(Surface(points, outward_normals(Surface(points, normals), eye)), eye, random)
    return Observations(groups, frame, frame_is_a_guess=not normalized)


def what_sides_tell(cloud: Surface, eye: np.ndarray | None, random: np.random.Generator) -> list[np.ndarray]:
    """Groups of rows beside the surface, for a cloud with outward normals or a known sensor."""
    points = cloud.points
    groups = []
    if eye is not None:  # The sensor saw through this space, so it is empty.
        towards_eye = (eye - points) / np.linalg.norm(eye - points, axis=1, keepdims=True).clip(min=1e-12)
        groups.append(bounds(points + random.uniform(0.02, 1, (len(points), 1)) * towards_eye, 0, np.inf))
    if (normals := cloud.normals) is not None:
        groups.append(np.vstack([bounds(points + eta * normals, eta, eta) for eta in (NORMAL_STEP, -NORMAL_STEP)]))
    return groups


def is_sample_file(path: Path) -> bool:
    if path.suffix.lower() != ".npz":
        return False
    with reading(path, "a sample file or point cloud"), Archive(path) as arrays:
        return "pos" in arrays and "neg" in arrays


def _frame_of_sample_file(path: Path) -> Frame | None:
    for folder in path.resolve().parents:
        if folder.name == "SdfSamples":
            return Shape(path.resolve().relative_to(folder).with_suffix("").as_posix(), folder.parent).frame()
    return None


def bounds(points: np.ndarray, lowest: np.ndarray | float, highest: np.ndarray | float) -> np.ndarray:
    return np.column_stack([points, np.broadcast_to(lowest, len(points)), np.broadcast_to(highest, len(points))])


def _within_reach(points: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """No place is farther from the surface than from the nearest point on it."""
    from scipy.spatial import cKDTree

    places = random.choice(points, NUM_POINTS) + random.normal(0, 0.05, (NUM_POINTS, 3))
    reach = cKDTree(points).query(places)[0]
    return bounds(places, -reach, reach)
