"""The sensor's own motion between two sweeps: `rigid.icp_flow`'s method on a sample, from several starts."""

# Axes: N sampled source points.

from dataclasses import dataclass

import numpy as np

from recipes.models.flow.motions import homogeneous, transform
from recipes.models.flow.rigid import CELL, thin
from recipes.models.flow.surfaces import Surface, nearest, tree_of

FAR, NEAR = (3.0, 1.5, 0.7), (0.3, 0.15)
"""In turn, the gap at which a match counts a quarter as much as a perfect one. Poses make the first ones needless."""
FINE = (0.08, 0.05)
FEW, SOME, MANY = 400, 1500, 6000
"""Matches for another start, for the first, and in the end."""
STARTS = ((0.1, 0.0), (-0.1, 0.0), (0.0, 2.5), (0.0, -2.5))
"""Other yaws and ways ahead to start from."""
MISFIT = 0.15
MAX_STEPS = 8


@dataclass
class Sample:
    points: np.ndarray
    normals: np.ndarray
    target: Surface

    def some(self, rows: np.ndarray | slice) -> "Sample":
        return Sample(self.points[rows], self.normals[rows], self.target)

    def gaps(self, motion: np.ndarray, reach: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """[N] from the target's planes, those planes' [N, 3] normals, and [N] how far they are to be trusted."""
        moved = transform(self.points, motion)
        distances, matches = nearest(self.target.tree, moved, 3 * reach + 1)
        normals, variances = self.target.planes(matches)
        # A ring moves with the sensor, so a line of points must not be taken for a plane.
        weights = ((variances[:, 1] - variances[:, 0]) / (variances[:, 2] + 1e-12) + 1e-3) * (distances < np.inf)
        if reach < NEAR[0]:  # The mean of both normals is right on a curved surface too.
            others = self.normals @ motion[:3, :3].T
            cosines = np.einsum("nd,nd->n", others, normals)
            normals, weights = (normals + others * np.sign(cosines)[:, None]) / 2, weights * cosines**8
        return np.einsum("nd,nd->n", self.target.points[matches] - moved, normals), normals, weights

    def fitted(self, motion: np.ndarray, reaches: tuple[float, ...]) -> np.ndarray:
        from scipy.spatial.transform import Rotation

        center = np.median(self.points, axis=0)
        for reach in reaches:
            for _ in range(MAX_STEPS):
                gaps, normals, weights = self.gaps(motion, reach)
                weights = weights / (1 + (gaps / reach) ** 2) ** 2
                slopes = np.hstack([np.cross(transform(self.points, motion) - center, normals), normals])  # [N, 6]
                step = np.linalg.solve((slopes.T * weights) @ slopes + 1e-3 * np.eye(6), slopes.T @ (weights * gaps))
                turn = Rotation.from_rotvec(step[:3]).as_matrix()
                motion = homogeneous(turn, center - turn @ center + step[3:]) @ motion
                if 20 * np.linalg.norm(step[:3]) + np.linalg.norm(step[3:]) < reach / 50:
                    break
        return motion

    def fit(self, motion: np.ndarray) -> float:
        """How much of the sample a motion lays on the target's planes."""
        gaps, _, weights = self.gaps(motion, MISFIT)
        return float((weights / (1 + (gaps / MISFIT) ** 2) ** 2).sum())

    def misfits(self, motion: np.ndarray) -> np.ndarray:
        gaps, _, weights = self.gaps(motion, NEAR[0])
        return (np.abs(gaps) > MISFIT) & (weights > 0)


def sensor_motion(source: Surface, target: Surface, start: np.ndarray | None = None) -> np.ndarray:
    """[4, 4] the rigid motion that lays most of the source on the target, found near `start` if that is given."""
    sample = _sample(source, target, np.ones(len(source.points), bool))
    motion = sample.some(slice(SOME)).fitted(_searched(sample) if start is None else start, NEAR + FINE[:1])
    return sample.fitted(motion, FINE[1:])


def refitted(source: Surface, target: Surface, motion: np.ndarray, movers: np.ndarray) -> np.ndarray:
    """A [4, 4] motion, fitted without the source's [K, 3] `movers`: the side of a moving car drags the fit along."""
    still = nearest(tree_of(movers), source.points, CELL)[0] == np.inf
    return _sample(source, target, still).fitted(motion, FINE[1:]) if 0.2 < still.mean() < 0.98 else motion


def _sample(source: Surface, target: Surface, wanted: np.ndarray) -> Sample:
    rows = np.random.default_rng(0).permutation(len(wanted))
    rows = rows[wanted[rows]][:MANY]
    return Sample(source.points[rows], source.planes(rows)[0], target)


def _searched(sample: Sample) -> np.ndarray:
    """One start may end on the wrong houses in a sharp turn, or follow a lorry that fills the view."""
    from scipy.spatial.transform import Rotation

    some, few = sample.some(slice(SOME)), sample.some(slice(FEW))
    found = [some.fitted(np.eye(4), FAR + NEAR)]
    if len(rest := np.flatnonzero(sample.misfits(found[0]))[:FEW]):
        found.append(few.fitted(sample.some(rest).fitted(found[0], FAR[2:]), NEAR[1:]))
    for yaw, ahead in STARTS:
        start = homogeneous(Rotation.from_rotvec([0, yaw, 0]).as_matrix(), np.array([0, 0, ahead]))
        found.append(few.fitted(start, FAR[1:] + NEAR))
    fits = np.array([some.fit(motion) for motion in found])
    return found[fits.argmax() if fits.max() > 1.03 * fits[0] else 0]


def contradictions(source: np.ndarray, target: np.ndarray, motions: list[np.ndarray]) -> list[float]:
    """The metres by which each [4, 4] motion is off, if the one that ICP finds fits the clouds much better; else 0."""
    first, second = (Surface(thin(cloud.astype(float), CELL)[0]) for cloud in (source, target))
    sample = first.points[:: -(-len(first.points) // 3000)]
    places = [transform(sample, x) for x in (sensor_motion(first, second), *motions)]
    misses = [np.mean(nearest(second.tree, moved, CELL)[0] == np.inf) for moved in places]
    gaps = [float(np.median(np.linalg.norm(moved - places[0], axis=1))) for moved in places]
    return [gap if missed > misses[0] + 0.05 else 0 for gap, missed in zip(gaps[1:], misses[1:], strict=True)]
