"""Setting a predicted mesh beside the true shape: distances, overlap and a picture. All in the unit sphere."""

from typing import TYPE_CHECKING

import numpy as np

from common.metrics import Gaps, Surface, iou
from common.pictures import BLUE, BONE, render_mesh
from recipes.data.meshes import sample_surface
from recipes.data.solids import Solid

if TYPE_CHECKING:
    from trimesh import Trimesh

IOU_POINTS = 100_000


def gaps_to(truth: Surface, mesh: "Trimesh", count: int) -> Gaps:
    """With `count` points on the mesh. An empty mesh counts as one point at the origin, and so scores badly."""
    if not len(mesh.faces):
        return Gaps.between(Surface(np.zeros((1, 3)), np.zeros((1, 3))), truth)
    return Gaps.between(sample_surface(mesh.vertices, mesh.faces, count, np.random.default_rng(1)), truth)


def overlap_with(truth: Solid, mesh: "Trimesh") -> float:
    """Intersection over union, on uniform points of the box around both."""
    corners = np.vstack([truth.vertices, mesh.vertices])
    points = np.random.default_rng(2).uniform(corners.min(axis=0) - 0.01, corners.max(axis=0) + 0.01, (IOU_POINTS, 3))
    return iou(truth.contains(points), Solid.of_closed_mesh(mesh.vertices, mesh.faces).contains(points))


def picture_beside(truth: Solid | None, mesh: "Trimesh") -> np.ndarray:
    """The true shape in ivory, if it is known, and the mesh in blue."""
    left = [render_mesh(truth.vertices, np.vstack([truth.boundary, truth.sheets]), BONE)] if truth else []
    return np.hstack([*left, render_mesh(mesh.vertices, mesh.faces, BLUE)])
