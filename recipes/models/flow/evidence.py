"""Whether an object has moved, or only seems to: by chance, by the sweeps' own misfit, or as it went out of sight."""

# Axes: N probes.

import numpy as np

from recipes.models.flow.fitting import Probes
from recipes.models.flow.motions import transform
from recipes.models.flow.neighbours import evenly, thin
from recipes.models.flow.sweep import SQUASH, Sweep

BLOCK = 0.2
"""Points this close err alike, and count as one witness."""
SIGNIFICANT, FURTHER = 2.0, 1.5
"""The standard errors that a gain needs, and how that grows with the motion: a wider search finds more by chance."""
FEW, POOR = 40, 1.5
"""So few probes cannot give many standard errors. But after so high a loss they seldom fit far better by chance."""
EACH_WAY = 0.4
"""The share of them that the earlier sweeps, and the later ones, must give by themselves."""
NOISE = 0.01
"""Metres of gap between two sweeps of a wall that say nothing of their misfit."""
LEAST_BENT = 0.001
MOST_BENT = 0.025
MISFITS = 25
"""A motion must be this many times the median misfit. Most walls hide most of it, as it runs along them."""


def has_moved(
    probes: list[Probes], middle: np.ndarray, motion: np.ndarray, resting: np.ndarray, min_gain: float, doubt: float
) -> bool:
    """Whether `motion` explains the probes better than `resting` does. `doubt` is a factor on the evidence needed."""
    losses = np.zeros(2)
    in_sight = np.zeros(2)
    each_way = np.zeros((2, 2))
    for some in probes:
        still, moving = (some.compare(middle, x)[0] for x in (resting, motion))
        gains = still - moving
        blocks = thin(some.points * SQUASH, BLOCK)[1]
        is_hidden = some.other.range_image.hides(transform(some.points, some.to_other))
        losses += still.mean(), moving.mean()
        each_way[int(some.steps > 0)] += _sums(gains, blocks)
        in_sight += _sums(np.where(is_hidden, gains.clip(max=0), gains), blocks)
    left = losses[1] / max(losses[0], 1e-9)
    needed = doubt * (SIGNIFICANT + FURTHER * np.log1p(np.hypot(motion[0], motion[2]) / 0.4))
    if len(probes[0].points) < FEW and losses[0] > POOR * len(probes):
        needed *= min(1, 0.5 + left)
    is_steady = _significance(in_sight) > needed and min(map(_significance, each_way)) > EACH_WAY * needed
    return bool(is_steady and left < 1 - min_gain)


def bending(source: Sweep, target: Sweep, clusters: np.ndarray, still: np.ndarray) -> float:
    """The angle, seen from the sensor, that a motion must have to stand out from the misfit of two sweeps' walls.

    A sensor that sways while it spins bends each sweep in its own way, which no rigid motion takes out. Traffic must
    not pass for that, so it is measured on many `clusters`, and only on the cells that may be `still`.
    """
    ranges = np.sqrt(np.einsum("nd,nd->n", source.cells, source.cells))
    rows = evenly(np.flatnonzero((ranges > 8) & (ranges < 35) & still), 600)
    sharpness, axes = np.linalg.eigh(source.precisions(rows))
    matches = target.match(transform(source.cells[rows], source.motion_to(target)))[1]
    walls = (sharpness[:, 2] > 16 * sharpness[:, 1]) & (np.abs(axes[:, 1, 2]) < 0.5) & (matches >= 0)
    rows = rows[walls]
    normals = axes[walls, :, 2]
    if len(rows) < 30 or len(np.unique(clusters[rows])) < 6:
        return LEAST_BENT
    gaps = transform(target.cells[matches[walls]], target.motion_to(source)) - source.cells[rows]
    angle = np.median((np.abs(np.einsum("nd,nd->n", gaps, normals)) - NOISE) / ranges[rows])
    return float(np.clip(MISFITS * angle, LEAST_BENT, MOST_BENT))


def _significance(sums: np.ndarray) -> float:
    return sums[0] / np.sqrt(sums[1] + 1e-9)


def _sums(gains: np.ndarray, blocks: np.ndarray) -> tuple[float, float]:
    """Of the blocks' gains, and of their squares."""
    sums = np.bincount(blocks, gains)
    return float(sums.sum()), float(sums @ sums)
