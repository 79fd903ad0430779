"""Triangles that cover polygons exactly, concave ones included."""

# Axes: V vertices, P polygons, C corners of all polygons, F triangles.

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass
class Polygons:
    sizes: np.ndarray
    """[P] how many corners each has."""
    corners: np.ndarray
    """[C] indices of vertices, one polygon after another."""

    @classmethod
    def of_lists(cls, lists: Iterable[Sequence]) -> "Polygons":
        sizes = []
        corners = list[int]()
        for polygon in lists:
            sizes.append(len(polygon))
            corners.extend(map(int, polygon))
        return cls(np.array(sizes, np.int64), np.array(corners, np.int64))

    def as_strips(self) -> "Polygons":
        """The triangles, if each list is a strip of them. An index of -1 starts another strip."""
        corners = np.insert(self.corners, self.sizes.cumsum(), -1)
        places = np.arange(len(corners))
        along = places - np.maximum.accumulate(np.where(corners < 0, places, -1))  # From 1 in each strip
        last = places[along >= 3]
        triangles = corners[last[:, None] + np.where(along[last, None] % 2, [-2, -1, 0], [0, -1, -2])]
        return Polygons(np.full(len(last), 3), triangles.ravel())

    def triangles(self, vertices: np.ndarray) -> np.ndarray:
        """[F, 3] in trimesh's order, on which samples depend: triangles, halves of quads, fans. Concave ones last."""
        self._require_inside(vertices)
        if (self.sizes == 3).all():
            return self.corners.reshape(-1, 3)
        clipped = self.clipped(vertices)
        fanned = np.ones(len(self.sizes), bool)
        fanned[list(clipped)] = False
        fans, owners = self._fans(fanned)
        sizes = self.sizes[owners]
        quads = fans[sizes == 4]
        return np.vstack(
            [fans[sizes == 3], quads[::2], np.roll(quads[1::2], -1, axis=1), fans[sizes > 4], *clipped.values()]
        )

    def clipped(self, vertices: np.ndarray) -> dict[int, np.ndarray]:
        """By their number, the [·, 3] triangles of the polygons that a fan from the first corner would overshoot."""
        self._require_inside(vertices)
        fans, owners = self._fans(self.sizes > 3)
        first, second, third = (vertices[corner].astype(float) for corner in fans.T)
        with np.errstate(all="ignore"):  # A vertex that is not finite is refused later.
            areas = np.cross(second - first, third - first)  # [F, 3], twice the area along the normal
            normals = np.column_stack([np.bincount(owners, axis, len(self.sizes)) for axis in areas.T])  # [P, 3]
            backwards = (areas * normals[owners]).sum(axis=1) < -1e-9 * np.square(normals).sum(axis=1)[owners]
        ends = self.sizes.cumsum()
        rings = {k: self.corners[ends[k] - self.sizes[k] : ends[k]] for k in np.unique(owners[backwards]).tolist()}
        return {k: ring[ears] for k, ring in rings.items() if len(ears := _ears(vertices[ring], normals[k]))}

    def _fans(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[F, 3] triangles from the first corner of each chosen polygon, and [F] the polygon of each."""
        counts = np.where(chosen, self.sizes - 2, 0).clip(min=0)
        owners = np.repeat(np.arange(len(counts)), counts)
        first = (self.sizes.cumsum() - self.sizes)[owners]
        second = first + 1 + np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
        return self.corners[np.column_stack([first, second, second + 1])], owners

    def _require_inside(self, vertices: np.ndarray) -> None:
        if len(self.corners) and (self.corners.min() < 0 or self.corners.max() >= len(vertices)):
            raise ValueError("a face refers to a vertex that is not there")


def _ears(ring: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """[·, 3] indices into a polygon's [·, 3] corners, wound as it is."""
    from mapbox_earcut import triangulate_float64

    ring = ring.astype(float) - ring[0]
    plane = np.linalg.svd(normal[None])[2][1:]  # [2, 3], across the normal
    ears = triangulate_float64(ring @ plane.T, np.array([len(ring)], np.uint32)).reshape(-1, 3)
    first, second, third = ring[ears.T]
    return ears if np.cross(second - first, third - first).sum(axis=0) @ normal > 0 else ears[:, ::-1]
