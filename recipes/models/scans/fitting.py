"""Make a field follow a scan where it has points, as closely as its noise allows, and stay smooth elsewhere."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from recipes.models.scans.cells import side_by_side
from recipes.models.scans.multilevel import Equations, Grids
from recipes.models.scans.octree import Octree
from recipes.models.scans.splines import SplineField

LEAST_ERRORS = (0.3, 0.12, 0.07, 0.04, 0.03)
"""How closely each round may follow the points, in cells. The solver converges sooner by such stages."""
SOLVER_STEPS = 35
FEW_POINTS, QUICK_ROUNDS, QUICK_STEPS = 15_000, 3, 14
"""A scan with more points gets fewer rounds and steps. One that needs a base field may have ten times as many."""
CAUTION, NOISY = 1.0, 0.2
"""A point's error is the noise, and this many times more if that reaches such a share of a cell."""
SLOPE_ERROR, NORMAL_ERROR = 1.0, 0.35
"""How strictly the field must rise by 1 across its surface. With less, it would flatten out in a band of noise."""
INERTIA = 0.5
"""The weight of a normal beside the gradient that replaces it. On a sharp edge the gradient says little."""
NUM_CHECKS = 40
"""A point's noise is judged by this many left-out points around it."""
LEAST_BEND, LEAST_CHANGE = 0.35, 0.1
"""How much detail a flat part may have, beside a cell's width: on its own, and on top of a base field."""
WIDEST_CHANGE = 0.3
"""A base field is changed by grids up to this width."""


@dataclass
class Fitted:
    octree: Octree
    coefficients: np.ndarray
    base: SplineField | None
    noise: float = 0.0
    """The scan's usual noise, as far as points that were left out of the fit tell."""

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return self.octree.values(self.coefficients, points) + (self.base(points) if self.base else 0)


def follow(
    points: np.ndarray,
    normals: np.ndarray | None,
    widths: np.ndarray,
    noise: np.ndarray,
    base: SplineField | None = None,
    max_change: float = 0.1,
    advance: Callable[[], object] = lambda: None,
) -> Fitted:
    """A field that is about the signed distance near the points, which are in random order.

    Args:
        normals: need only be rough. They say which side is out in the first round. Without them `base` says it.
        widths: [N] of the finest cells around each point.
        noise: [N] a first guess.
        max_change: about the most that each grid adds to `base`.
        advance: is called after each round.
    """
    from scipy.spatial import cKDTree

    order = side_by_side(points)
    points, widths, noise = (x[order] for x in (points, widths, noise))
    is_check = order < max(1, len(points) // 10)
    tree = cKDTree(checks := points[is_check])
    check_of = tree.query(points, eps=0.5)[1]
    around = tree.query(checks, range(1, min(NUM_CHECKS, tree.n) + 1))[1]
    grids = Grids(octree := Octree(points, widths))
    details = np.zeros(octree.size, np.float32)
    offsets, distances, bias = np.zeros((3, len(points)))
    is_guided = normals is not None
    if normals is None:
        assert base is not None
        normals = base.normals(points)
        distances = base(points)
    else:
        normals = normals[order]
    is_small = len(points) < FEW_POINTS * (10 if base else 1)
    num_rounds, num_steps = (len(LEAST_ERRORS), SOLVER_STEPS) if is_small else (QUICK_ROUNDS, QUICK_STEPS)
    for index, least in enumerate(LEAST_ERRORS[:num_rounds]):
        # A noisy point speaks of its foot on the surface, not of the place where it lies.
        feet = points - offsets[:, None] * normals
        normals = normals.astype(np.float32)
        values, *slopes = octree.matrices(feet)
        base_values, base_slopes = base.with_gradients(feet) if base else (0, np.zeros((1, 3), np.float32))
        trust = (1 + (distances / np.maximum(3 * noise, widths / 2)) ** 2) ** -0.5  # Cauchy's loss, for outliers.
        trust[is_check] *= (is_last := index == num_rounds - 1)
        errors = np.maximum(noise * (1 + np.minimum(noise / (NOISY * widths), CAUTION)), least * widths)
        equations = [Equations(values, bias - offsets - base_values, trust / errors)]
        if is_guided and not index:
            targets = (normals - base_slopes).T
            equations += [Equations(x, target, trust / NORMAL_ERROR) for x, target in zip(slopes, targets, strict=True)]
        else:
            across = sum(x.data.reshape(-1, 27) * n[:, None] for x, n in zip(slopes, normals.T, strict=True))
            across = type(values)((np.ravel(across), values.indices, values.indptr), values.shape)
            equations += [Equations(across, 1 - (normals * base_slopes).sum(axis=1), trust / SLOPE_ERROR)]
        spreads = grids.spreads(values, normals, LEAST_CHANGE if base else LEAST_BEND)
        if base:
            spreads = spreads.clip(max=max_change) * (grids.widths < max(WIDEST_CHANGE, 1.5 * widths.max()))
        details = grids.likeliest(equations, spreads, details, num_steps)
        field = Fitted(octree, grids.summed(details), base)
        advance()
        if is_last:
            break

        gradients = np.column_stack([x @ field.coefficients for x in slopes]) + base_slopes
        lengths = np.linalg.norm(gradients, axis=1).clip(min=1e-6)
        heights = values @ field.coefficients + base_values + offsets * (gradients * normals).sum(axis=1)
        distances = heights / lengths.clip(min=0.5)
        normals = gradients + INERTIA * normals
        normals /= np.linalg.norm(normals, axis=1, keepdims=True).clip(min=1e-6)
        # Half of the left-out points' variance is taken to be the fit's own.
        noise = 1.04 * np.median(np.abs(distances[is_check][around]), axis=1)[check_of]
        offsets = distances.clip(-3 * noise, 3 * noise)
        rows = np.flatnonzero(noise > NOISY * widths)
        bias[rows] = _swelling(field, (points - offsets[:, None] * normals)[rows], normals[rows], noise[rows], index)
        del values, slopes, equations
    field.noise = float(np.median(noise))
    return field


def _swelling(field: Fitted, feet: np.ndarray, normals: np.ndarray, noise: np.ndarray, seed: int) -> np.ndarray:
    """How far noise along a curved surface takes a point off it: a random sample for each, right on average."""
    steps = np.cross(normals, np.random.default_rng(seed).normal(size=feet.shape))
    steps *= (2**0.5 * noise / np.linalg.norm(steps, axis=1).clip(min=1e-12))[:, None]
    return (field(feet + steps) + field(feet - steps)) / 2 - field(feet)
