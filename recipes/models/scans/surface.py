"""A closed mesh for a scan: its own surface where it has points, and a prior's where it has none."""

from typing import TYPE_CHECKING

import numpy as np
import torch

from recipes.io.records import Surface
from recipes.models.meshing import extract_mesh
from recipes.models.scans.contour import contour
from recipes.models.scans.fitting import follow
from recipes.models.scans.outline import Dipoles, representatives
from recipes.models.scans.patches import Patches
from recipes.models.scans.splines import SplineField
from recipes.models.scans.thinning import heavy_noise_of, pieces_of, spacing_of

if TYPE_CHECKING:
    from trimesh import Trimesh

DENSE = 2500
"""From this many points on, a scan can show by itself what it encloses."""
NUM_DIPOLES = 4000
WIDEST_CELL, MAX_CHANGE = 0.13, 0.03
"""Detail is no coarser and no larger than this, so that the prior keeps its shape in the holes."""
MOSTLY_WHOLE = 0.25
"""The share of the prior's surface that may lie over holes. With more, the prior says what is inside."""
OPEN = 0.12
"""Over a hole the winding number is at least this far from both 0 and 1. Elsewhere it is one of them."""


def bound_around(points: np.ndarray) -> float:
    """Half the side of a cube with room for these points and for the unit sphere."""
    return max(1.05, float(np.abs(points).max()) + 0.1)


def surface_of(scan: Surface, prior: SplineField, resolution: int) -> tuple["Trimesh", float]:
    """The mesh and the scan's noise, for points in random order that lie in about the unit sphere."""
    base = prior
    points = scan.points
    normals = scan.normals
    noise = heavy_noise_of(scan.points)
    if len(points) >= DENSE:
        places = representatives(points, NUM_DIPOLES, noise)
        dipoles = Dipoles.of_cloud(places, None if normals is None else _normals_at(scan, places), noise)
        patches, share = _patches_over_holes(prior, points, dipoles)
        if not len(patches):
            base = dipoles.enclosed(bound_around(points))
        elif share < MOSTLY_WHOLE:
            known = None if normals is None else np.vstack([_normals_at(scan, places), prior.normals(patches)])
            dipoles = Dipoles.of_cloud(np.vstack([places, patches]), known, noise)
            base = _blended(dipoles.enclosed(prior.bound), prior.halved(), points, patches)
        if normals is None and base is not prior:
            normals = dipoles.normals_at(points)
    planes = Patches.of_cloud(points)
    widths = planes.cell_widths().clip(max=WIDEST_CELL)
    field = follow(
        points, normals, widths, np.minimum(planes.thickness[planes.patch_of], max(noise, 0.01)), base, MAX_CHANGE
    )
    mesh = contour(field, base.bound * np.array([[-1.0] * 3, [1.0] * 3]), points, widths, resolution, 3 / resolution)
    return without_crumbs(mesh, points), field.noise


def field_of_mesh(mesh: "Trimesh", bound: float) -> SplineField:
    """The signed distance from a closed mesh."""
    import igl

    vertices = np.array(mesh.vertices, np.float64)
    faces = np.array(mesh.faces, np.int64)
    boxes = igl.AABB()
    windings = igl.FastWindingNumberBVH()
    boxes.init(vertices, faces)
    windings.init(vertices, faces)

    def distances(points: np.ndarray) -> np.ndarray:
        points = np.ascontiguousarray(points)
        signs = np.where(windings.winding_number(points) > 0.5, -1, 1)
        return signs * np.sqrt(boxes.squared_distance(vertices, faces, points)[0])

    field = SplineField.through(distances, 16, bound).finer(distances, lambda _, x: np.abs(x) < 0.2)
    return field.finer(distances, lambda _, x: np.abs(x) < 0.06)


def without_crumbs(mesh: "Trimesh", points: np.ndarray) -> "Trimesh":
    """Drop the pieces that are small and have next to none of the points."""
    from scipy.spatial import cKDTree
    from trimesh.graph import connected_component_labels

    if not len(mesh.faces):
        return mesh
    pieces = connected_component_labels(mesh.edges, len(mesh.vertices))
    areas = np.bincount(pieces[mesh.faces[:, 0]], mesh.area_faces)
    support = np.bincount(pieces[cKDTree(mesh.vertices).query(points[:5000])[1]], minlength=len(areas))
    mesh.update_faces(((areas > 0.1 * areas.max()) | (support > 0.005 * support.sum()))[pieces[mesh.faces[:, 0]]])
    mesh.remove_unreferenced_vertices()
    return mesh


def _normals_at(scan: Surface, places: np.ndarray) -> np.ndarray:
    from scipy.spatial import cKDTree

    assert scan.normals is not None
    return scan.normals[cKDTree(scan.points).query(places)[1]]


def _patches_over_holes(prior: SplineField, points: np.ndarray, dipoles: Dipoles) -> tuple[np.ndarray, float]:
    """Places on the prior's surface that close the scan's holes, and their share of that surface.

    Where the prior merely sticks out of a scan that is closed there, it is wrong, and gets none.
    """
    from scipy.spatial import cKDTree

    mesh = extract_mesh(lambda x: torch.from_numpy(prior(x.numpy())), 56, prior.bound, trusted=0.1)
    places = np.array(mesh.vertices)
    unseen = places[cKDTree(points).query(places)[0] > max(0.06, 2.5 * spacing_of(points))]
    if not len(unseen):
        return unseen, 0.0
    winding = dipoles.winding(unseen)
    pieces = pieces_of(unseen, 0.08)
    undecided = np.minimum(np.abs(winding), np.abs(winding - 1)) > OPEN
    patches = unseen[(np.bincount(pieces, undecided) > 0.15 * np.bincount(pieces))[pieces]]
    return patches, len(patches) / len(places)


def _blended(own: SplineField, prior: SplineField, points: np.ndarray, patches: np.ndarray) -> SplineField:
    """The prior's field near the patches, and the scan's own elsewhere."""
    from scipy.spatial import cKDTree

    trees = cKDTree(points[:10_000]), cKDTree(patches)

    def share_of_prior(places: np.ndarray) -> np.ndarray:
        to_scan, to_patch = (tree.query(places, eps=0.2)[0] for tree in trees)
        return (1 + (to_scan - to_patch) / 0.1).clip(0, 1)

    shares = SplineField.through(share_of_prior, own.cells // 4, own.bound).halved().halved().coefficients
    return SplineField(own.coefficients + shares * (prior.coefficients - own.coefficients), own.bound)
