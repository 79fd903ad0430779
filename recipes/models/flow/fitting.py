"""The motions of many things at once, each fitted so that it lays its thing on the next cloud.

A motion is a shift in x, y and z and a yaw, about the thing's middle. A gap is measured against the scatter of the
points around it, so it counts little along a wall, in a bush or where beams are far apart, whatever the sensor.
"""

# Axes: N probes, C things, K neighbours.

from dataclasses import dataclass

import numpy as np

from recipes.models.flow.clusters import SQUASH, Groups
from recipes.models.flow.motions import turned
from recipes.models.flow.rigid import thin
from recipes.models.flow.surfaces import nearest, tree_of

NUM_NEIGHBOURS = 14
NOISE = 0.015
"""Metres of scatter that even a perfect plane is given."""
TAILS = 1.0
"""The squared gap, in units of the scatter, at which a match pulls half as hard as it would by least squares."""
MISS = 25.0
"""The squared gap beyond which a point has no counterpart."""
PRIOR = np.array([3.0, 0.02, 3.0, 0.03])
"""How large the parts of a motion tend to be. It decides only what the points leave open."""
COARSE = 0.2
"""The scatter is that of the points thinned to cells of this side, so that it spans several rings."""
ALONG = 2.0
"""Along a surface, the variance counts this many times: it goes on beyond the neighbours."""
RING = 0.05
"""The share of a level line's variance that it is given across itself, as the next sweep cuts its surface elsewhere."""
OVERSHOOT = 1.5
"""Matches to the nearest points understate a gap, so a step is made this much longer."""
SETTLED = 0.003


class Cloud:
    """Thinned points, with the shape of their surroundings worked out only where it is asked for."""

    def __init__(self, points: np.ndarray, reach: float, origin: np.ndarray) -> None:
        """`origin` is where the sensor was."""
        self.points, self.reach, self.origin, self.tree = points, reach, origin, tree_of(points * SQUASH)
        self._coarse, self._cells = thin(points, COARSE)
        self._coarse_tree = tree_of(self._coarse)
        self._metrics = np.full((len(self._coarse), 3, 3), np.nan)
        self._matches: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def matches_of(self, other: "Cloud") -> tuple[np.ndarray, np.ndarray]:
        """`match` of all the other's points, which is worked out once."""
        if id(other) not in self._matches:
            self._matches[id(other)] = self.match(other.points)
        return self._matches[id(other)]

    def match(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[N] distances to the nearest points, infinite if they are out of reach; and their rows."""
        return nearest(self.tree, places * SQUASH, self.reach)

    def metrics(self, rows: np.ndarray) -> np.ndarray:
        """[N, 3, 3] inverse covariances of the points around these."""
        rows = self._cells[rows]
        if len(new := np.unique(rows[np.isnan(self._metrics[rows, 0, 0])])):
            ranks = np.arange(1, 1 + min(NUM_NEIGHBOURS, len(self._coarse)))
            around = self._coarse.take(nearest(self._coarse_tree, self._coarse[new], k=ranks)[1], axis=0)  # [N, K, 3]
            around -= np.einsum("nkd->nd", around)[:, None] / len(ranks)
            variances, axes = np.linalg.eigh(around.mT @ around / len(ranks))
            least, middle, most = variances.clip(min=0).T
            is_ring = (1 - axes[:, 1, 2] ** 2) * (1 - middle / (most + 1e-9)) ** 8
            variances = np.stack([least, ALONG * middle, ALONG * most], axis=1)
            variances += (RING * is_ring * most)[:, None] + NOISE**2
            self._metrics[new] = axes / variances[:, None] @ axes.mT
        return self._metrics.take(rows, axis=0)


@dataclass
class Motions:
    middles: np.ndarray
    """[C, 3]"""
    values: np.ndarray
    """[C, 4]"""

    @property
    def distances(self) -> np.ndarray:
        return np.hypot(self.values[:, 0], self.values[:, 2])

    def of(self, rows: np.ndarray) -> "Motions":
        return Motions(self.middles[rows], self.values[rows])

    def where(self, flags: np.ndarray, others: "Motions | None" = None) -> "Motions":
        """These where flagged; elsewhere the `others`, or rest."""
        others, flags = others or Motions(self.middles, 0 * self.values), flags[:, None]
        return Motions(np.where(flags, self.middles, others.middles), np.where(flags, self.values, others.values))

    def apply(self, points: np.ndarray, owners: np.ndarray, backward: bool = False) -> np.ndarray:
        """[N, 3] points, each moved by the motion of its owner, or moved back."""
        middles, values = self.middles.take(owners, axis=0), self.values.take(owners, axis=0)
        if backward:
            return middles + turned(points - middles - values[:, :3], -values[:, 3])
        return middles + turned(points - middles, values[:, 3]) + values[:, :3]


@dataclass
class Probes:
    """Some points of each thing in one cloud, to be laid on the `other`. Those of the later cloud go `backward`."""

    points: np.ndarray
    metrics: np.ndarray
    owners: np.ndarray
    """[N] their things."""
    other: Cloud
    backward: bool = False

    def some(self, rows: np.ndarray, owners: np.ndarray | None = None) -> "Probes":
        owners = self.owners[rows] if owners is None else owners
        return Probes(self.points[rows], self.metrics[rows], owners, self.other, self.backward)

    def for_each(self, things: np.ndarray, count: int) -> tuple["Probes", Groups]:
        """For each of some `things`, which may repeat, a copy of its probes. They must come thing by thing."""
        sizes = np.bincount(self.owners, minlength=count)
        firsts, sizes = (sizes.cumsum() - sizes)[things], sizes[things]
        owners = np.arange(len(things)).repeat(sizes)
        rows = np.arange(len(owners)) + (firsts - (sizes.cumsum() - sizes))[owners]
        return self.some(rows, owners), Groups(owners, len(things))

    def places(self, motions: Motions | None) -> np.ndarray:
        return self.points if motions is None else motions.apply(self.points, self.owners, self.backward)

    def costs(self, motions: Motions | None = None) -> np.ndarray:
        """[N] negative log-likelihoods, up to a constant, of lying on the other cloud; by default, without moving."""
        distances, rows = self.other.match(places := self.places(motions))
        gaps = self.other.points[rows] - places
        squares = np.einsum("nd,nd->n", gaps, np.einsum("nde,ne->nd", self.metrics, gaps))
        return np.log1p(np.where(distances < np.inf, squares, MISS).clip(max=MISS) / TAILS)

    def equations(self, motions: Motions) -> np.ndarray:
        """[C, 4, 5] normal equations for the change of the motions that closes the robustly weighted gaps."""
        distances, rows = self.other.match(places := self.places(motions))
        arms, gaps = places - motions.middles[self.owners], self.other.points[rows] - places
        arms, gaps = (arms, -gaps) if self.backward else (arms - motions.values[self.owners, :3], gaps)
        slopes = np.zeros((len(arms), 3, 5))
        slopes[:, :, :3], slopes[:, 0, 3], slopes[:, 2, 3], slopes[:, :, 4] = np.eye(3), arms[:, 2], -arms[:, 0], gaps
        products = slopes.mT @ (self.metrics @ slopes)  # [N, 5, 5]
        squares = products[:, 4, 4]
        weights = (distances < np.inf) / (TAILS + squares + squares**2 / MISS)
        return Groups(self.owners, len(motions.values)).sum(products[:, :4] * weights[:, None, None])


def fit(motions: Motions, probes: list[Probes], steps: int) -> Motions:
    """By the steps of Gauss and Newton, from the given motions to the nearest that fit."""
    motions = Motions(motions.middles, motions.values.copy())
    active = np.isin(np.arange(len(motions.values)), probes[0].owners)
    for _ in range(steps):
        if not active.any():
            break
        equations = np.sum([x.equations(motions) for x in probes], axis=0)
        right = equations[..., 4] - motions.values / PRIOR**2
        change = np.linalg.solve(equations[..., :4] + np.diag(PRIOR**-2.0), right[..., None])[..., 0] * active[:, None]
        motions.values += OVERSHOOT * change
        active = np.abs(change * [1, 1, 1, 2]).max(axis=1) > SETTLED
        probes = [x.some(np.flatnonzero(active[x.owners])) for x in probes]
    return motions
