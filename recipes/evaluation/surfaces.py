"""Setting a predicted mesh beside the ground truth: distances, overlap and a picture. All in the unit sphere."""

from typing import TYPE_CHECKING

import numpy as np

from common.console import log
from common.report.pictures import BLUE, BONE
from recipes.data.shapes.prepared import Shape
from recipes.evaluation.distances import Gaps, iou
from recipes.evaluation.panels import Panel
from recipes.io.records import Surface
from recipes.models.geometry import areas_and_normals
from recipes.models.solids import Solid

if TYPE_CHECKING:
    from trimesh import Trimesh

IOU_POINTS = 100_000
OCCUPANCY_POINTS = 100_000


def gaps_to(truth: Surface, mesh: "Trimesh", count: int) -> Gaps:
    """With `count` points on the mesh. An empty mesh counts as one point at the origin, and so scores badly."""
    from trimesh.sample import sample_surface

    if not len(mesh.faces):
        return Gaps.between(Surface(np.zeros((1, 3)), np.zeros((1, 3))), truth)
    # trimesh places each point by itself, so a mesh that differs by rounding keeps all but a few of its points.
    points, faces = sample_surface(mesh, count, seed=1)
    return Gaps.between(Surface(points, areas_and_normals(mesh.vertices, mesh.faces)[1][faces]), truth)


def overlap_with(truth: Solid, mesh: "Trimesh") -> float:
    """Intersection over union, on uniform points of the box around both."""
    corners = np.vstack([truth.vertices, mesh.vertices])
    points = np.random.default_rng(2).uniform(corners.min(axis=0) - 0.01, corners.max(axis=0) + 0.01, (IOU_POINTS, 3))
    return iou(truth.contains(points), Solid.of_closed_mesh(mesh.vertices, mesh.faces).contains(points))


def occupancy_scores(shape: Shape, solid: Solid | None, meshes: list["Trimesh"], near: float) -> list[dict[str, float]]:
    """Each mesh's scores as Occupancy Networks and IF-Net define them: the true shape's longest side counts as 1."""
    surface = solid.surface(OCCUPANCY_POINTS, np.random.default_rng(0)) if solid else shape.surface()
    if surface is None:
        log.info(f"{shape.name} has no true mesh or surface points, so it gets no scores.")
        return [{} for _ in meshes]
    side = float(np.ptp(solid.vertices if solid else surface.points, axis=0).max())
    all_scores = []
    for mesh in meshes:
        gaps = gaps_to(surface, mesh, OCCUPANCY_POINTS)
        scores = {"iou": overlap_with(solid, mesh)} if solid else {}
        scores |= {"chamfer_l1": gaps.chamfer(1) / 2 / side, "chamfer_l2": gaps.chamfer(2) / 2 / side**2}
        if gaps.normal_consistency is not None:
            scores["normal_consistency"] = gaps.normal_consistency
        all_scores.append(scores | {"f_score": gaps.f_score(near * side)})
    return all_scores


def panels_beside(truth: Solid | None, mesh: "Trimesh", cloud: np.ndarray | None = None) -> list[Panel]:
    """For the report: the true shape if it is known, the input cloud if there is one, and the mesh."""
    panels = (
        [Panel.of_mesh("ground truth", BONE, truth.vertices, np.vstack([truth.boundary, truth.sheets]))]
        if truth
        else []
    )
    panels += [] if cloud is None else [Panel.of_cloud("input", (90, 90, 90), cloud)]
    return [*panels, Panel.of_mesh("result", BLUE, mesh.vertices, mesh.faces)]
