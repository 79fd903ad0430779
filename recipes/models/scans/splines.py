"""A smooth field on a cube as a grid of quadratic B-splines, and the likeliest one that has given values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_array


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
    t = (places % 1).astype(np.float32).T
    x, y, z = np.stack([(1 - t) ** 2 / 2, 0.75 - (t - 0.5) ** 2, t**2 / 2], axis=-1)
    dx, dy, dz = np.stack([t - 1, 1 - 2 * t, t], axis=-1) * np.float32(per_unit)
    slopes = np.stack([_outer(dx, y, z), _outer(x, dy, z), _outer(x, y, dz)], axis=1)
    return _block(places.astype(np.int32), 3, cells + 2), _outer(x, y, z), slopes


def likeliest(
    cells: int,
    index: np.ndarray,
    weights: np.ndarray,
    targets: np.ndarray,
    spreads: list[float],
    freedom: np.ndarray,
    num_steps: int,
) -> np.ndarray:
    """The coefficients of a field whose [M, 27] weighted sums are the [M] targets, each with an error of 1.

    The field is a sum of fields on this grid and on ever coarser ones, whose coefficients are Gaussian with the
    standard deviations `spreads`, finest first. So it fades away from the data, the finer parts the sooner.
    Each row scales the spreads around it by its [M] `freedom`.
    Only coefficients that the data touches are unknowns, and conjugate gradients solve for them.
    """
    from scipy.sparse.linalg import LinearOperator, cg

    size = cells + 2
    used, design = _matrix(index, weights, size)
    touched, lifts = [used], list["csr_array"]()
    for _ in spreads[1:]:
        places = np.column_stack(np.unravel_index(touched[-1], (size,) * 3)).astype(np.int32)
        size = size // 2 + 1
        shares = np.array([[0.75, 0.25], [0.25, 0.75]], np.float32)[places.T % 2]
        used, lift = _matrix(_block(places // 2, 2, size), _outer(*shares), size)
        touched, lifts = [*touched, used], [*lifts, lift]
    ends = np.cumsum([len(used) for used in touched])
    scales = np.repeat(np.array(spreads, np.float32), np.diff(ends, prepend=0))

    def summed(unknowns: np.ndarray) -> np.ndarray:
        *finer, total = np.split(unknowns * scales, ends[:-1])
        for own, lift in zip(reversed(finer), reversed(lifts), strict=True):
            total = own + lift @ total
        return total

    def spread_back(values: np.ndarray) -> np.ndarray:
        levels = [values]
        for lift in lifts:
            levels.append(levels[-1] @ lift)
        return np.concatenate(levels) * scales

    reach = abs(design)
    scales *= spread_back(freedom.astype(np.float32) @ reach) / spread_back(reach.sum(axis=0)).clip(min=1e-20)
    shape = (ends[-1],) * 2
    system = LinearOperator(shape, lambda x: spread_back(design @ summed(x) @ design) + x, dtype=np.float32)
    # Row sums stand in for the diagonal. Without them the coarse grids would take all the steps.
    sums = 1 + 0.1 * scales * spread_back(reach.sum(axis=1) @ reach)
    scaling = LinearOperator(shape, lambda x: x / sums, dtype=np.float32)
    pull = spread_back(targets.astype(np.float32) @ design)
    unknowns = cg(system, pull, rtol=1e-5, maxiter=num_steps, M=scaling)[0]

    total = np.zeros((size,) * 3, np.float32)
    for level, own in reversed(list(enumerate(np.split(unknowns * scales, ends[:-1])))):
        total.ravel()[touched[level]] += own
        total = _subdivided(total) if level else total
    return total


def _outer(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    return ((x[:, :, None] * y[:, None, :])[..., None] * z[:, None, None, :]).reshape(len(x), -1)


def _block(corners: np.ndarray, side: int, size: int) -> np.ndarray:
    """[N, side³] flat indices of the blocks that begin at [N, 3] corners."""
    strides = np.array([size * size, size, 1], np.int32)
    return (corners @ strides)[:, None] + strides @ np.indices((side,) * 3, np.int32).reshape(3, -1)


def _matrix(index: np.ndarray, weights: np.ndarray, size: int) -> tuple[np.ndarray, "csr_array"]:
    """The coefficients that occur in `index`, and a matrix with a column for each of them."""
    from scipy.sparse import csr_array

    columns = np.zeros(size**3, np.int32)
    columns[index] = 1
    used = np.flatnonzero(columns)
    columns[used] = np.arange(len(used))
    starts = np.arange(0, index.size + 1, index.shape[1], dtype=np.int32)
    return used, csr_array((weights.astype(np.float32).ravel(), columns[index].ravel(), starts))


def _subdivided(coefficients: np.ndarray) -> np.ndarray:
    """Chaikin's corner cutting along each axis."""
    for axis in (2, 1, 0):
        shape = [2 * size - 2 if index == axis else size for index, size in enumerate(coefficients.shape)]
        coarse, coefficients = np.moveaxis(coefficients, axis, 0), np.empty(shape, np.float32)
        fine, quarter = np.moveaxis(coefficients, axis, 0), (coarse[1:] - coarse[:-1]) / 4
        np.add(coarse[:-1], quarter, out=fine[::2])
        np.subtract(coarse[1:], quarter, out=fine[1::2])
    return coefficients
