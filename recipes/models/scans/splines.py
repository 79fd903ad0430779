"""A smooth field on a cube as a grid of quadratic B-splines."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from recipes.models.scans.octree import outer, splines_at


@dataclass
class SplineField:
    """n³ cells that span [-bound, bound]³."""

    coefficients: np.ndarray
    """[n + 2]³, one at the centre of each cell and of a layer of cells around them."""
    bound: float

    @staticmethod
    def nodes(cells: int, bound: float) -> np.ndarray:
        """[(n + 2)³, 3] places of the coefficients."""
        return (np.indices((cells + 2,) * 3).reshape(3, -1).T - 0.5) * (2 * bound / cells) - bound

    @classmethod
    def through(cls, field: Callable[[np.ndarray], np.ndarray], cells: int, bound: float) -> "SplineField":
        """The one that has the values of `field` at its nodes."""
        from scipy.ndimage import spline_filter

        values = field(cls.nodes(cells, bound)).reshape((cells + 2,) * 3)
        return cls(spline_filter(values, order=2, mode="nearest", output=np.float32), bound)

    @property
    def cells(self) -> int:
        return len(self.coefficients) - 2

    def __call__(self, points: np.ndarray) -> np.ndarray:
        from scipy.ndimage import map_coordinates

        places = (points.T + self.bound) * (self.cells / (2 * self.bound)) + 0.5
        return map_coordinates(self.coefficients, places, order=2, mode="nearest", prefilter=False)

    def with_gradients(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[N] values and [N, 3] gradients."""
        index, weights, slopes = stencils(points, self.cells, self.bound)
        near = self.coefficients.ravel()[index]
        return (weights * near).sum(axis=1), np.einsum("ndk,nk->nd", slopes, near)

    def normals(self, points: np.ndarray) -> np.ndarray:
        gradients = self.with_gradients(points)[1]
        return gradients / np.linalg.norm(gradients, axis=1, keepdims=True).clip(min=1e-9)

    def finer(
        self, field: Callable[[np.ndarray], np.ndarray], matters: Callable[[np.ndarray, np.ndarray], np.ndarray]
    ) -> "SplineField":
        """On cells of half the width. `field` is asked where `matters`, given the places and the values so far."""

        def mixed(points: np.ndarray) -> np.ndarray:
            values = self(points)
            asked = matters(points, values)
            values[asked] = field(points[asked])
            return values

        return self.through(mixed, 2 * self.cells, self.bound)

    def halved(self) -> "SplineField":
        """The same field on cells of half the width."""
        return SplineField(_subdivided(self.coefficients), self.bound)


def stencils(points: np.ndarray, cells: int, bound: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The [N, 27] coefficients that bear on each point, their weights, and the [N, 3, 27] gradients of those."""
    per_unit = cells / (2 * bound)
    places = ((points + bound) * per_unit).clip(0, cells - 1e-6)
    (x, y, z), (dx, dy, dz) = splines_at(places, 1 / per_unit)
    strides = np.array([(cells + 2) ** 2, cells + 2, 1], np.int32)
    index = (places.astype(np.int32) @ strides)[:, None] + strides @ np.indices((3, 3, 3), np.int32).reshape(3, -1)
    return index, outer(x, y, z), np.stack([outer(dx, y, z), outer(x, dy, z), outer(x, y, dz)], axis=1)


def _subdivided(coefficients: np.ndarray) -> np.ndarray:
    """Chaikin's corner cutting along each axis."""
    for axis in (2, 1, 0):
        shape = [2 * size - 2 if index == axis else size for index, size in enumerate(coefficients.shape)]
        coarse = np.moveaxis(coefficients, axis, 0)
        coefficients = np.empty(shape, np.float32)
        fine = np.moveaxis(coefficients, axis, 0)
        quarter = (coarse[1:] - coarse[:-1]) / 4
        np.add(coarse[:-1], quarter, out=fine[::2])
        np.subtract(coarse[1:], quarter, out=fine[1::2])
    return coefficients
