"""Cut a closed mesh back to where its scan gives evidence."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from trimesh import Trimesh

SMOOTHING_STEPS = 4
MAX_REACH = 0.018
"""Of an open scan's size: so far from every point, a surface is a guess, unless most points are that far apart."""
GAP = 12
"""A hole of up to this many squares of the reach is a gap between points."""
SMALL, FLAT = 2.5e-3, 0.8
"""A hole is small up to this share of the area that was seen, and flat if its mean normal is this long."""
MAX_FILLED = 0.015
"""Gaps and small flat holes are closed, the smallest first, until guesses are this share of the area."""


class Evidence:
    """How far the vertices of a mesh are from a scan's points, each of which vouches for the surface in its reach."""

    def __init__(self, mesh: "Trimesh", points: np.ndarray, reach: np.ndarray) -> None:
        from scipy.sparse import coo_array, csgraph
        from scipy.spatial import cKDTree

        self.vertices = np.asarray(mesh.vertices)
        faces = np.asarray(mesh.faces)
        self.points = points
        tree = cKDTree(points, balanced_tree=False)
        self.gaps, nearest = tree.query(self.vertices, distance_upper_bound=2 * np.quantile(reach, 0.999))
        self.reach = reach[nearest.clip(max=len(points) - 1)]
        edges = faces.ravel(), np.roll(faces, 1, axis=1).ravel()
        self.graph = coo_array((np.ones(faces.size, np.float32), edges), shape=(len(self.gaps),) * 2).tocsr()
        normals = np.cross(*(self.vertices[faces[:, k]] - self.vertices[faces[:, 0]] for k in (1, 2))) / 6
        columns = np.linalg.norm(normals, axis=1), *normals.T
        self.areas, *self.facing = (np.bincount(edges[0], x.repeat(3), len(self.gaps)) for x in columns)

        # Crumbs, and the walls of the box around the scan, have next to none of the points.
        pieces = csgraph.connected_components(self.graph, directed=False)[1]
        seen = np.bincount(pieces, self.areas / self.reach**2 * (self.gaps < self.reach))
        self.areas *= (kept := (seen >= min(GAP, seen.max()))[pieces])
        self.faces = faces[kept[faces[:, 0]]]
        self.usual_reach = float(np.median(reach))

    @property
    def unseen_share(self) -> float:
        return float(self.areas[self._excess(self.reach) > 0].sum() / self.areas.sum())

    def trimmed(self) -> tuple[np.ndarray, np.ndarray]:
        """Vertices and faces. The cut goes through faces, along a smooth line."""
        from scipy.sparse import csgraph

        size = np.ptp(np.percentile(self.points[:100_000], [1, 99], axis=0), axis=0).max()
        reach = self.reach.clip(max=(farthest := max(MAX_REACH * size, 1.2 * self.usual_reach)))
        excess = self._excess(reach)
        unseen = np.flatnonzero(excess > 0)
        holes = csgraph.connected_components(self.graph[unseen][:, unseen], directed=False)[1]

        def of_holes(values: np.ndarray) -> np.ndarray:
            return np.bincount(holes, values[unseen])

        sizes = of_holes(self.areas)
        seen_area = self.areas[excess <= 0].sum()
        is_flat = np.linalg.norm(list(map(of_holes, self.facing)), axis=0) > FLAT * sizes
        closed = (of_holes(self.areas / reach**2) < GAP) | (is_flat & (sizes < SMALL * seen_area))
        order = np.argsort(sizes)
        guesses = of_holes(self.areas * (self.gaps > farthest)) * closed
        closed[order] &= guesses[order].cumsum() <= MAX_FILLED * seen_area
        excess[unseen[closed[holes]]] = -1
        return _below_zero(self.vertices, self.faces, excess)

    def _excess(self, reach: np.ndarray) -> np.ndarray:
        excess = (self.gaps / reach).clip(max=2) - 1
        degrees = self.graph.sum(axis=1)
        for _ in range(SMOOTHING_STEPS):
            excess = (excess + self.graph @ excess) / (1 + degrees)
        return excess


def _below_zero(vertices: np.ndarray, faces: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    kept = values[faces] <= 0
    counts = kept.sum(axis=1)
    cut = counts % 3 > 0
    # Each cut face begins with the corner that is alone on its side.
    alone = (kept[cut] == (counts[cut] == 1)[:, None]).argmax(axis=1)
    a, b, c = np.take_along_axis(faces[cut], (alone[:, None] + np.arange(3)) % 3, axis=1).T
    edges, new = np.unique(np.sort(np.column_stack([a, b, a, c]).reshape(-1, 2)), axis=0, return_inverse=True)
    ab, ac = len(vertices) + new.reshape(-1, 2).T
    shares = (values[edges[:, 0]] / (values[edges[:, 0]] - values[edges[:, 1]])).clip(0.05, 0.95)[:, None]
    vertices = np.vstack([vertices, vertices[edges[:, 0]] * (1 - shares) + vertices[edges[:, 1]] * shares])
    tips = counts[cut] == 1
    parts = np.column_stack([a, ab, ac])[tips], np.column_stack([ab, b, c])[~tips], np.column_stack([ab, c, ac])[~tips]
    return vertices, np.vstack([faces[counts == 3], *parts])
