"""What is inside a mesh, even one that is open, inside out, in overlapping parts or as thin as paper.

As in DeepSDF, walls that lie inside the shape do not count, and sealed cavities are filled.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from recipes.io.records import Surface
from recipes.models.geometry import areas_and_normals, points_on, sample_surface

SHEET_RADIUS = 0.005
"""Half the thickness given to surfaces that enclose nothing. A 256³ grid just resolves it."""
PROBE = 1e-4
"""How far to each side of a face its surroundings are looked at."""
CLEARLY_INSIDE = 0.6
"""A winding number above 0.5, which is what the back of any flat open surface has."""


@dataclass
class Solid:
    """A shape in the unit sphere. The three sets of faces index `vertices`."""

    vertices: np.ndarray
    shell: np.ndarray
    """Faces turned outward. Their generalised winding number (Jacobson et al. 2013) says what is inside."""
    boundary: np.ndarray
    """Faces that part inside from outside. Distances are measured to these."""
    sheets: np.ndarray
    """Faces with the outside on both sides, which are thickened."""

    @classmethod
    def of_closed_mesh(cls, vertices: np.ndarray, faces: np.ndarray) -> "Solid":
        """For a mesh that is known to be closed and to face outward."""
        faces = np.asarray(faces, np.int64)
        return cls(np.asarray(vertices, np.float64), faces, faces, faces[:0])

    @classmethod
    def of_any_mesh(cls, vertices: np.ndarray, faces: np.ndarray) -> "Solid":
        vertices, faces = _weld(np.asarray(vertices, np.float64), np.asarray(faces, np.int64))
        faces, in_shell = _turn_outward(vertices, faces)
        solid = cls(vertices, faces[in_shell], faces, faces[:0])
        corners = vertices[faces]
        normals = areas_and_normals(vertices, faces)[1]
        sides = solid._sides_inside(corners.mean(axis=1), normals)
        buried = sides == 2
        # A large face may be buried at its centre and still stick out.
        for weights in 0.01 + 0.97 * np.vstack([np.eye(3), (1 - np.eye(3)) / 2]):
            buried[buried] = solid._is_buried(weights @ corners[buried], normals[buried])
        solid.boundary = faces[(sides > 0) & ~buried]
        solid.sheets = faces[sides == 0]
        return solid

    def contains(self, points: np.ndarray) -> np.ndarray:
        inside = self._winding_number(points) > 0.5
        return inside | (self._distance(points, self.sheets) < SHEET_RADIUS) if len(self.sheets) else inside

    def signed_distance(self, points: np.ndarray) -> np.ndarray:
        """[N] distances of [N, 3] points, negative inside."""
        sdf = self._distance(points, self.boundary)
        sdf[(self._winding_number(points) > 0.5) & np.isfinite(sdf)] *= -1
        return np.minimum(sdf, self._distance(points, self.sheets) - SHEET_RADIUS)

    def surface(self, count: int, random: np.random.Generator) -> Surface:
        """Points spread evenly over the visible surface."""
        faces = np.vstack([self.boundary, self.sheets])
        points = normals = np.zeros((0, 3))
        num_drawn = 0
        while len(points) < count:
            if len(points) < 0.01 * num_drawn:
                raise ValueError("next to none of its surface can be seen from outside")
            missing = int(1.1 * num_drawn * (count / len(points) - 1)) + 10 if num_drawn else count
            drawn = sample_surface(self.vertices, faces, missing, random)
            assert drawn.normals is not None
            visible = ~self._is_buried(drawn.points, drawn.normals)
            points = np.vstack([points, drawn.points[visible]])
            normals = np.vstack([normals, drawn.normals[visible]])
            num_drawn += missing
        return Surface(points[:count], normals[:count])

    @cached_property
    def _winding_tree(self) -> Any:
        import igl

        tree = igl.FastWindingNumberBVH()
        tree.init(self.vertices, self.shell)
        return tree

    def _winding_number(self, points: np.ndarray) -> np.ndarray:
        if not (len(self.shell) and len(points)):
            return np.zeros(len(points))
        return self._winding_tree.winding_number(np.ascontiguousarray(points, np.float64))

    def _distance(self, points: np.ndarray, faces: np.ndarray) -> np.ndarray:
        import igl

        if not len(faces):
            return np.full(len(points), np.inf)
        return np.sqrt(igl.point_mesh_squared_distance(np.asarray(points, np.float64), self.vertices, faces)[0])

    def _is_buried(self, points: np.ndarray, normals: np.ndarray) -> np.ndarray:
        """Whether these surface points have the inside on both sides. For most, a look at the front settles it."""
        buried = self._winding_number(points + PROBE * normals) > CLEARLY_INSIDE
        buried[buried] = self._winding_number(points[buried] - PROBE * normals[buried]) > CLEARLY_INSIDE
        return buried

    def _sides_inside(self, points: np.ndarray, normals: np.ndarray) -> np.ndarray:
        """On how many of their two sides these surface points have the inside."""
        return np.sum([self._winding_number(points + step * normals) > CLEARLY_INSIDE for step in (PROBE, -PROBE)], 0)


def _weld(vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Merge coincident vertices; drop collapsed faces, and the second of two that lie on each other."""
    _, first, merged = np.unique(vertices.round(7) + 0.0, axis=0, return_index=True, return_inverse=True)
    vertices = vertices[first]
    faces = merged.reshape(-1)[faces]
    faces = faces[(faces != np.roll(faces, 1, axis=1)).all(axis=1)]
    if not areas_and_normals(vertices, faces)[0].any():
        raise ValueError("its triangles have no area")
    return vertices, faces[np.sort(np.unique(np.sort(faces, axis=1), axis=0, return_index=True)[1])]


def _turn_outward(vertices: np.ndarray, faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Turn each connected patch outward: a closed one by its volume, an open one to the side that is more in view.

    Also returns which faces belong to a patch that has an outer side. Sheets and hidden open patches have none.
    """
    import igl

    faces, patches = igl.bfs_orient(faces)
    patches = patches.reshape(-1)
    edges = faces * len(vertices) + np.roll(faces, 1, axis=1)
    reverse_edges = np.roll(faces, 1, axis=1) * len(vertices) + faces
    _, edge_ids = np.unique([edges, reverse_edges], return_inverse=True)
    edges, reverse_edges = edge_ids.reshape(2, -1, 3) * (patches.max() + 1) + patches[:, None]
    is_open = np.bincount(patches, ~np.isin(edges, reverse_edges).all(axis=1)) > 0
    inward = np.bincount(patches, np.linalg.det(vertices[faces])) < 0
    one_sided = ~is_open
    if is_open.any():
        front, back = _escaping_rays(vertices, faces, patches, is_open)
        inward = np.where(is_open, back > front, inward)
        one_sided |= np.minimum(front, back) < 0.6 * np.maximum(front, back)
    return np.where(inward[patches, None], faces[:, ::-1], faces), one_sided[patches]


def _escaping_rays(
    vertices: np.ndarray, faces: np.ndarray, patches: np.ndarray, wanted: np.ndarray
) -> list[np.ndarray]:
    """How many rays from the front and from the back of each wanted patch hit nothing (after Takayama et al. 2014)."""
    import igl

    random = np.random.default_rng(0)
    areas, normals = areas_and_normals(vertices, faces)
    patch_areas = np.bincount(patches, areas)
    rays_per_patch = wanted * (np.clip(200_000 // wanted.sum(), 4, 64) + 4000 * patch_areas / patch_areas.sum())
    rays_per_face = areas / patch_areas.clip(min=1e-300)[patches] * rays_per_patch[patches]
    by_patch = np.argsort(patches, kind="stable")  # Evenly spaced picks then give each patch its due.
    starts = by_patch[np.searchsorted(rays_per_face[by_patch].cumsum(), np.arange(0.5, rays_per_face.sum() - 0.01))]
    if not len(starts):
        return [np.zeros(len(wanted))] * 2

    origins = points_on(vertices, faces[starts], random)
    spread = random.normal(size=(len(starts), 3))
    directions = normals[starts] + 0.99 * spread / np.linalg.norm(spread, axis=1, keepdims=True)
    tree = igl.AABB()
    tree.init(vertices, faces)
    escapes = []
    for side in (1, -1):
        hits = tree.intersect_ray_first(vertices, faces, origins + side * 1e-6 * normals[starts], side * directions)[0]
        escapes.append(np.bincount(patches[starts], hits < 0, len(wanted)))
    return escapes
