"""Make a field follow a scan where it has points, as closely as its noise allows, and leave it alone elsewhere."""

import math
from dataclasses import dataclass

import numpy as np

from recipes.models.scans.splines import SplineField, likeliest, stencils
from recipes.models.scans.thinning import cell_means, cells_of, spacing_of

NUM_ROUNDS, NUM_GUIDED_ROUNDS, SOLVER_STEPS = 5, 2, 40
MAX_CELLS, WIDEST_CELL = 256, 0.3
ROUGHNESS, MAX_SPREAD = 0.6, 0.05
"""On cells of width h, the change is expected to be ROUGHNESS · h^1.5, as for a thin plate, up to MAX_SPREAD."""
MIN_NOISE = 4e-4
SLOPE_ERROR, NORMAL_ERROR = 0.6, 0.5
"""How strictly the field must rise by 1 across its surface. With less, it would flatten out in a band of noise."""
USUAL_BEND = 0.35
"""The spread of neighbouring normals at which ROUGHNESS holds. Flatter parts are kept smoother, and edges sharper."""


@dataclass
class Detailed:
    base: SplineField
    change: SplineField
    noise: float
    """The scan's noise, as far as points that were left out of the fit tell."""

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return self.base(points) + self.change(points)

    def distances(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[N] signed distances to first order, and [N, 3] outward normals."""
        parts = zip(self.base.with_gradients(points), self.change.with_gradients(points), strict=True)
        values, gradients = map(np.add, *zip(*parts, strict=True))
        lengths = np.linalg.norm(gradients, axis=1).clip(min=1e-6)
        return values / lengths.clip(min=0.5), gradients / lengths[:, None]


def follow(base: SplineField, points: np.ndarray, normals: np.ndarray | None, least_noise: float = 0.0) -> Detailed:
    """`points` are in random order. `normals` need only be rough: they say which side is out in the first rounds."""
    spacing, num_checks = spacing_of(points), max(1, len(points) // 10)
    field = Detailed(base, SplineField(np.zeros((3, 3, 3), np.float32), base.bound), math.inf)
    for index in range(NUM_ROUNDS):
        distances, outward = field.distances(points)
        # The last round but one is the first to use the points that measure the noise. Half their variance is taken
        # to be the fit's own.
        noise = max(MIN_NOISE, 0.65 * least_noise, 1.04 * np.median(np.abs(distances[:num_checks])))
        noise = field.noise if index == NUM_ROUNDS - 1 else float(noise)
        used = slice(num_checks if index < NUM_ROUNDS - 2 else 0, None)
        distances, outward = distances[used], outward[used].astype(np.float32)
        guides = normals[used] if normals is not None and index < NUM_GUIDED_ROUNDS else None

        # A noisy point speaks of its foot on the surface, not of the place where it lies.
        offsets = distances.clip(-3 * noise, 3 * noise) * (guides is None)
        feet = points[used] - offsets[:, None] * outward
        cells = min(MAX_CELLS, 16 * math.ceil(2 * base.bound / max(0.8 * spacing, 1.5 * noise) / 16))
        columns, weights, slopes = stencils(feet, cells, base.bound)
        values, gradients = base.with_gradients(feet)
        equations = [(weights, -offsets - values, noise)]
        if guides is None:
            across = np.einsum("nd,ndk->nk", outward, slopes)
            equations += [(across, 1 - (outward * gradients).sum(axis=1), SLOPE_ERROR)]
        else:
            equations += [(slopes[:, axis], (guides - gradients)[:, axis], NORMAL_ERROR) for axis in range(3)]
        reach = max(3 * noise, spacing / 2, 0 if guides is None else 0.05)
        trust = ((1 + (distances / reach) ** 2) ** -0.5).astype(np.float32)  # Cauchy's loss, for points that stray.
        freedom = _bends(feet, outward, max(spacing, 2 * noise)) if index else np.ones(len(feet))

        widths = (2 * base.bound / cells) * 2.0 ** np.arange(5)
        change = likeliest(
            cells,
            np.tile(columns, (len(equations), 1)),
            np.vstack([rows * (trust[:, None] / error) for rows, _, error in equations]),
            np.concatenate([targets * trust / error for _, targets, error in equations]),
            [min(MAX_SPREAD, ROUGHNESS * width**1.5) for width in widths if width < max(WIDEST_CELL, 1.5 * widths[0])],
            np.tile(freedom, len(equations)),
            SOLVER_STEPS,
        )
        field = Detailed(base, SplineField(change, base.bound), noise)
    return field


def _bends(places: np.ndarray, normals: np.ndarray, width: float) -> np.ndarray:
    """[N] how much the normals around each place differ, beside what is usual."""
    from scipy.spatial import cKDTree

    first, cell_of = cells_of(places, width)
    neighbours = cKDTree(places[first]).query(places[first], range(1, min(12, len(first)) + 1))[1]
    agreement = np.linalg.norm(cell_means(normals, cell_of)[neighbours].mean(axis=1), axis=1)
    return (np.sqrt((1 - agreement**2).clip(min=0)) / USUAL_BEND).clip(0.2, 1.5)[cell_of]
