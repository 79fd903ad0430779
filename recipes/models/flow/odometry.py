"""The sensor's own motion, by robust point-to-plane ICP."""

# Axes: N sampled points of the sweep that is being placed.

from dataclasses import dataclass

import numpy as np

from recipes.models.flow.motions import homogeneous, rotation_about, transform
from recipes.models.flow.neighbours import Grid, thin
from recipes.models.kernels import kernel

CELL = 0.25
NUM_NEIGHBOURS = 16
NEIGHBOURHOOD = 3.0
FAR, NEAR, FINE = (3.0, 1.5, 0.7), (0.3, 0.15), (0.08, 0.05)
"""In turn, the gap at which a match counts a quarter as much as a perfect one."""
FEW, SOME, MANY, MOST = 400, 500, 1500, 10_000
"""Matches for a start that is only tried; for coarse steps; in the end; and between two sweeps alone."""
YAWS = (0.1, -0.1, 0.25, -0.25)
SHIFTS = np.arange(-8, 8.01, 0.25)
"""Other turns to start from, and metres along the direction that the scene fixes least."""
MISFIT = 0.15
MAX_STEPS = 8
OWN_VEHICLE = 2.5
"""Metres around the sensor in which points may ride with it."""
FACING = 0.5
"""The cosine from which a surface faces a direction."""
LEAST_FACING = 0.02
"""The share of the matched surface that must face a direction, for the motion along that to be known;"""
POST, LEAST_POSTS = 4.0, 6
"""or else, in so many cubes of this side some of it must: more than a vehicle or two would fill."""
STANDING = 0.03
"""Metres within which the sensor seems not to have moved."""


class Surface:
    """Thinned points, with the plane through each worked out when it is first asked for."""

    def __init__(self, cells: np.ndarray, sensors: np.ndarray | None = None) -> None:
        """`sensors` are the places that they were seen from; by default, the origin."""
        self.sensors = np.zeros((1, 3)) if sensors is None else sensors
        self.points = cells
        self.grid = Grid(cells, 2 * CELL)
        self._planes = np.full((len(cells) + 1, 4), np.nan)
        self._planes[-1] = 0

    def planes(self, rows: np.ndarray) -> np.ndarray:
        """[N, 4] unit normals and flatnesses; zeros for the row -1.

        A LiDAR's ring moves with the sensor, so a line of points must not be taken for a plane.
        """
        if len(new := rows[np.isnan(self._planes[rows, 0])]):
            variances, axes = self.grid.shapes(self.points[new], NEIGHBOURHOOD, NUM_NEIGHBOURS)
            self._planes[new, :3] = axes[..., 0]
            self._planes[new, 3] = (variances[:, 1] - variances[:, 0]) / (variances[:, 2] + 1e-12) + 1e-3
        return self._planes.take(rows, axis=0)


def cells_of(points: np.ndarray) -> np.ndarray:
    """What ICP uses of a sweep whose sensor is at the origin."""
    cells = thin(points, CELL)[0].astype(np.float32)
    outside = cells[:, 0] ** 2 + cells[:, 2] ** 2 > OWN_VEHICLE**2
    return cells.compress(outside, axis=0) if outside.sum() > len(cells) / 2 else cells


@dataclass
class Sample:
    points: np.ndarray
    planes: np.ndarray
    target: Surface

    @classmethod
    def of(cls, cells: np.ndarray, target: Surface, count: int = MANY) -> "Sample":
        rows = np.random.default_rng(0).permutation(len(cells))[:count]
        return cls(cells[rows], Surface(cells).planes(rows), target)

    def some(self, rows: np.ndarray | slice) -> "Sample":
        return Sample(self.points[rows], self.planes[rows], self.target)

    def matched(self, motion: np.ndarray, reach: float) -> tuple[np.ndarray, np.ndarray]:
        """[N, 7] slopes of the gaps by rotation and shift, then the gaps; and [N] how far each is to be trusted."""
        moved = transform(self.points, motion)
        rows = self.target.grid.nearest(moved, 2 * reach + 0.6)[1]
        normals = self.planes[:, :3] @ motion[:3, :3].T
        matches = self.target.points.take(rows, axis=0)
        return _residuals(moved, normals, matches, self.target.planes(rows), motion[:3, 3].copy(), reach < NEAR[0])

    def fitted(self, motion: np.ndarray, reaches: tuple[float, ...]) -> np.ndarray:
        for reach in reaches:
            for _ in range(MAX_STEPS):
                products = _normal_equations(*self.matched(motion, reach), reach)
                step = np.linalg.solve(products[:6, :6] + 1e-3 * np.eye(6), products[:6, 6])
                motion = homogeneous(rotation_about(step[:3]) @ motion[:3, :3], motion[:3, 3] + step[3:])
                if 20 * np.linalg.norm(step[:3]) + np.linalg.norm(step[3:]) < reach / 30:
                    break
        return motion

    def fit(self, motion: np.ndarray) -> float:
        """How much of the sample a motion lays on the target's planes."""
        rows, weights = self.matched(motion, MISFIT)
        return float(np.mean(robust_weights(weights, rows[:, 6], MISFIT)))

    def searched(self, start: np.ndarray) -> np.ndarray:
        """One start may end on the wrong houses in a sharp turn, or follow a lorry that fills the view."""
        some = self.some(slice(SOME))
        few = self.some(slice(FEW))
        found = [max((some.fitted(start, x) for x in (NEAR, FAR + NEAR)), key=self.fit)]
        rows, weights = self.matched(found[0], NEAR[0])
        if len(rest := np.flatnonzero((np.abs(rows[:, 6]) > MISFIT) & (weights > 0))[:FEW]):
            found.append(few.fitted(self.some(rest).fitted(found[0], FAR[2:]), NEAR[1:]))
        for yaw in YAWS:
            found.append(few.fitted(start @ homogeneous(rotation_about(np.array([0, yaw, 0]))), FAR[1:] + NEAR))
        fits = np.array([self.fit(motion) for motion in found])
        return self._slid(found[fits.argmax() if fits.max() > 1.03 * fits[0] else 0])

    def _slid(self, motion: np.ndarray) -> np.ndarray:
        """Moved along the street to where the few surfaces that face that way fit best."""
        normals = self.planes[:, :3]
        flatness = self.planes[:, 3]
        along = np.linalg.eigh(np.einsum("n,nd,ne->de", flatness, normals, normals))[1][:, 0]
        if not len(rows := np.flatnonzero(np.abs(np.einsum("nd,d->n", normals, along)) > FACING)[:FEW]):
            return motion
        facing = self.some(rows)
        others = [motion @ homogeneous(np.eye(3), shift * along) for shift in SHIFTS]
        best = self.some(slice(SOME)).fitted(max(others, key=facing.fit), NEAR)
        return best if facing.fit(best) > 1.2 * facing.fit(motion) else motion

    def settled(self, motion: np.ndarray, expected: np.ndarray, is_known: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """The motion after its last steps, and [0 to 3, 3] directions in which it is left as `expected`.

        Those are the ones that next to no surface faces, such as that of a tunnel. Unless the expected motion
        `is_known`, a few posts are enough. The pattern of the beams on a bare wall says that the sensor stands, so
        that needs a closer look. The vertical may be left as expected too, but is not listed, as vehicles
        keep their height.
        """
        rows, weights = self.matched(motion := self.fitted(motion, FINE[1:]), MISFIT)
        weights = robust_weights(weights, rows[:, 6], MISFIT)
        normals = rows[:, 3:6]
        free = np.zeros((0, 3))
        for direction in np.linalg.eigh(np.einsum("n,nd,ne->de", weights, normals, normals))[1].T:
            facing = weights * (np.abs(np.einsum("nd,d->n", normals, direction)) > FACING)
            if np.abs((self.target.sensors - motion[:3, 3]) @ direction).min() < STANDING:
                facing = facing * _stand_out(transform(self.points, motion), direction, facing, weights)
            if facing.sum() > LEAST_FACING * weights.sum():
                break
            posts = (np.bincount(thin(self.points, POST)[1], facing) > 0.3).sum()
            if is_known or posts < LEAST_POSTS:
                free = np.vstack([free, direction])
        shift = motion[:3, 3] + free.T @ free @ (expected - motion)[:3, 3]
        return homogeneous(motion[:3, :3], shift), free[np.abs(free[:, 1]) < 0.9]


def robust_weights(weights: np.ndarray, gaps: np.ndarray, reach: float) -> np.ndarray:
    """[N] by Geman and McClure: a match whose gap is `reach` keeps a quarter of its weight."""
    return weights / (1 + (gaps / reach) ** 2) ** 2


def _stand_out(points: np.ndarray, direction: np.ndarray, facing: np.ndarray, weights: np.ndarray) -> bool:
    """Whether the `facing` points lie off the other surfaces, seen along a direction.

    Far down a corridor, one column of beams meets each wall, and together they look like a plane across it.
    """
    across = points - np.outer(points @ direction, direction)
    rows = facing > 0
    gaps = Grid(across[~rows & (weights > 0.1)], MISFIT).nearest(across[rows], 1.0)[0]
    is_apart = gaps > MISFIT + 0.006 * np.abs(points[rows] @ direction)  # The direction is no surer than that.
    return bool(facing.sum() > 5 * LEAST_FACING * weights.sum() or facing[rows] @ is_apart > facing.sum() / 10)


def sensor_motion(source: np.ndarray, target: np.ndarray, known: np.ndarray | None = None) -> np.ndarray:
    """[4, 4] the rigid motion that lays most of the source on the target, found near the `known` one if given."""
    sample = Sample.of(cells_of(source), Surface(cells_of(target)), MOST)
    start = np.eye(4) if known is None else known
    motion = sample.some(slice(SOME)).fitted(sample.searched(start) if known is None else start, NEAR + FINE[:1])
    return sample.settled(motion, start, known is not None)[0]


def refitted(source: np.ndarray, target: np.ndarray, motion: np.ndarray, movers: np.ndarray) -> np.ndarray:
    """A [4, 4] motion, fitted without these rows of the source: the side of a moving car drags the fit along."""
    if not 0 < len(movers) < 0.8 * len(source):
        return motion
    sample = Sample.of(cells_of(np.delete(source, movers, axis=0)), Surface(cells_of(target)), MOST)
    return sample.settled(motion, motion)[0]


def contradictions(source: np.ndarray, target: np.ndarray, motions: list[np.ndarray]) -> list[float]:
    """The metres by which each [4, 4] motion is off, if the one that ICP finds fits the clouds much better; else 0."""
    sample = Sample.of(cells_of(source), Surface(cells_of(target)))
    found = sample.searched(np.eye(4))
    gaps = []
    for motion in motions:
        nearest = sample.settled(found, motion)[0]
        gap = np.median(np.linalg.norm(transform(sample.points, motion) - transform(sample.points, nearest), axis=1))
        gaps.append(float(gap) if sample.fit(motion) < 0.95 * sample.fit(nearest) else 0)
    return gaps


@kernel
def _residuals(
    moved: np.ndarray, normals: np.ndarray, matches: np.ndarray, planes: np.ndarray, centre: np.ndarray, is_close: bool
) -> tuple[np.ndarray, np.ndarray]:
    rows = np.empty((len(moved), 7))
    weights = np.empty(len(moved))
    for at in range(len(moved)):
        a = planes[at, 0]
        b = planes[at, 1]
        c = planes[at, 2]
        weights[at] = planes[at, 3]
        if is_close:  # The mean of both normals is right on a curved surface too.
            cosine = a * normals[at, 0] + b * normals[at, 1] + c * normals[at, 2]
            half = 0.5 if cosine > 0 else -0.5
            a = a / 2 + half * normals[at, 0]
            b = b / 2 + half * normals[at, 1]
            c = c / 2 + half * normals[at, 2]
            weights[at] *= cosine**8
        x = moved[at, 0] - centre[0]
        y = moved[at, 1] - centre[1]
        z = moved[at, 2] - centre[2]
        rows[at, 0] = y * c - z * b
        rows[at, 1] = z * a - x * c
        rows[at, 2] = x * b - y * a
        rows[at, 3] = a
        rows[at, 4] = b
        rows[at, 5] = c
        rows[at, 6] = (
            a * (matches[at, 0] - moved[at, 0])
            + b * (matches[at, 1] - moved[at, 1])
            + c * (matches[at, 2] - moved[at, 2])
        )
    return rows, weights


@kernel
def _normal_equations(rows: np.ndarray, weights: np.ndarray, reach: float) -> np.ndarray:
    products = np.zeros((7, 7))
    for at in range(len(rows)):
        weight = weights[at] / (1 + (rows[at, 6] / reach) ** 2) ** 2
        for first in range(6):
            for second in range(7):
                products[first, second] += weight * rows[at, first] * rows[at, second]
    return products
