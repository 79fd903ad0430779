"""Whether a thing has moved, or only seems to: by chance, by the sweeps' own misfit, or as it went out of sight."""

# Axes: N probes, C things.

import numpy as np

from recipes.models.flow.clusters import SQUASH, Groups
from recipes.models.flow.fitting import Cloud, Motions, Probes
from recipes.models.flow.motions import MOVING
from recipes.models.flow.rigid import thin
from recipes.models.flow.surfaces import nearest, tree_of

BLOCK = 0.2
"""Points this close err alike, and count as one witness."""
SIGNIFICANT, FURTHER = 2.0, 1.5
"""The standard errors that a gain needs, and how that grows with the motion: a wider search finds more by chance."""
FEW = 40
EACH_WAY = 0.4
"""The share of them that each sweep must give by itself."""
SIGHT, IN_FRONT = 0.012, 0.3
"""A return hides a place if it is within these radians of it, and these metres nearer."""
NOISE = 0.01
"""Metres of gap between two sweeps of a wall that say nothing of their misfit."""
LEAST_BENT, MOST_BENT = 0.001, 0.025
MISFITS = 25
"""A motion must be this many times the median misfit. Most walls hide most of it, as it runs along them."""


def has_moved(motions: Motions, resting: Motions, both: list[Probes], min_gain: float, doubt: np.ndarray) -> np.ndarray:
    """[C] flags of the things that `motions` explain better than `resting` does.

    Args:
        both: the probes of the source and those of the target.
        doubt: [C] factors on the evidence that is needed.
    """
    count = len(motions.values)
    (losses, in_sight), each_way = np.zeros((2, 2, count)), []
    for probes in both:
        groups, still, moved = Groups(probes.owners, count), probes.costs(resting), probes.costs(motions)
        losses += groups.mean(still), groups.mean(moved)
        gains = still - moved
        each_way.append(_significance(_sums(probes, gains, count)))
        in_sight += _sums(probes, np.where(_is_hidden(probes.points, probes.other), gains.clip(max=0), gains), count)
    left = losses[1] / losses[0].clip(min=1e-9)
    needed = doubt * (SIGNIFICANT + FURTHER * np.log1p(motions.distances / 0.4))
    # A few points cannot give many standard errors, but neither do they often fit far better by chance.
    needed *= np.where(np.bincount(both[0].owners, minlength=count) < FEW, np.minimum(1, 0.5 + left), 1)
    return (_significance(in_sight) > needed) & (np.minimum(*each_way) > EACH_WAY * needed) & (left < 1 - min_gain)


def least_motions(source: Cloud, owners: np.ndarray, target: Cloud, motions: Motions) -> np.ndarray:
    """[C] metres that each thing must go to stand out from the misfit of the sweeps' walls.

    A sensor that sways while it spins bends each sweep in its own way, by an angle that no rigid motion takes out.
    Traffic must not pass for that, so it is measured on many things, and on none that goes further than it could.
    """
    ranges, away = (np.linalg.norm(x - source.origin, axis=1) for x in (source.points, motions.middles))
    rows = np.flatnonzero((ranges > 8) & (ranges < 35) & (motions.distances < MOST_BENT * away)[owners])
    rows = rows[:: len(rows) // 1500 + 1]
    sharpness, axes = np.linalg.eigh(source.metrics(rows))
    distances, matches = target.match(source.points[rows])
    gaps = np.abs(np.einsum("nd,nd->n", target.points[matches] - source.points[rows], axes[..., 2]))
    walls = (sharpness[:, 2] > 16 * sharpness[:, 1]) & (np.abs(axes[:, 1, 2]) < 0.5) & (distances < np.inf)
    is_known = walls.sum() >= 60 and len(np.unique(owners[rows[walls]])) >= 6
    angle = np.median(((gaps - NOISE) / ranges[rows])[walls]) if is_known else 0
    return np.maximum(MOVING, np.clip(MISFITS * angle, LEAST_BENT, MOST_BENT) * away)


def _significance(sums: np.ndarray) -> np.ndarray:
    return sums[0] / np.sqrt(sums[1] + 1e-9)


def _sums(probes: Probes, gains: np.ndarray, count: int) -> np.ndarray:
    """[2, C] sums of the blocks' gains, and of their squares."""
    if not len(gains):
        return np.zeros((2, count))
    blocks, rows = np.unique(thin(probes.points * SQUASH, BLOCK)[1] * count + probes.owners, return_inverse=True)
    sums = np.bincount(rows, gains)
    return Groups(blocks % count, count).sum(np.stack([sums, sums**2], axis=1)).T


def _is_hidden(points: np.ndarray, other: Cloud) -> np.ndarray:
    """[N] flags of the places that something stands in front of, as the other sweep saw them."""
    rays, returns = points - other.origin, other.points - other.origin
    ranges, lengths = (np.linalg.norm(x, axis=1).clip(min=1e-6) for x in (rays, returns))
    angles, rows = nearest(tree_of(returns / lengths[:, None] * SQUASH), rays / ranges[:, None] * SQUASH, SIGHT, 2)
    return ((angles < np.inf) & (lengths[rows] < ranges[:, None] - IN_FRONT)).any(axis=1)
