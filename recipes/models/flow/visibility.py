"""What a sweep saw in each direction: which places it shows to be empty, and which were hidden from it."""

# Axes: N points, Q places. The sensor is at the origin, and up is +y.

import math
from dataclasses import dataclass

import numpy as np

from recipes.models.kernels import kernel

COLUMNS, ROWS = 800, 360
"""All the way round, and from straight down to straight up. A pixel at the horizon is about 0.4° wide and 0.3° high."""
BEAM_GAP = 10
"""Rows within which the beams above and below a place are looked for."""
MARGIN = 0.1
MARGIN_PER_METRE = 0.005
IN_FRONT = 0.3


@dataclass
class RangeImage:
    ranges: np.ndarray
    """[COLUMNS, some rows] of the nearest return in each pixel; infinite for none."""
    first_row: int

    @classmethod
    def of(cls, points: np.ndarray) -> "RangeImage":
        ranges = _rendered(np.ascontiguousarray(points, float))
        first, last = np.flatnonzero(ranges.min(axis=0) < np.inf)[[0, -1]] if ranges.min() < np.inf else (0, 0)
        return cls(ranges[:, first : last + 1].copy(), int(first))

    def sees_through(self, places: np.ndarray, margin: float = MARGIN) -> np.ndarray:
        """[Q] flags of the places that the beams on all sides went past."""
        ranges, nearest, is_enclosed = _looked_up(self.ranges, self.first_row, places, BEAM_GAP)
        return is_enclosed & (nearest > ranges * (1 + MARGIN_PER_METRE) + margin)

    def hides(self, places: np.ndarray) -> np.ndarray:
        """[Q] flags of the places that something stands in front of."""
        ranges, nearest, _ = _looked_up(self.ranges, self.first_row, places, 2)
        return nearest < ranges - IN_FRONT


@kernel
def _pixel(x: float, y: float, z: float) -> tuple[int, int, float]:
    """Column, row and range. Any measure that grows with the angle will do, and these need no arc tangent."""
    length = math.sqrt(x * x + y * y + z * z) + 1e-9
    turn = x / (abs(x) + abs(z) + 1e-9)
    turn = turn + 1 if z >= 0 else 3 - turn
    return int(turn * (COLUMNS / 4)) % COLUMNS, int((y / length + 1) * (ROWS / 2)) % ROWS, length


@kernel
def _rendered(points: np.ndarray) -> np.ndarray:
    ranges = np.full((COLUMNS, ROWS), np.inf, np.float32)
    for at in range(len(points)):
        column, row, length = _pixel(points[at, 0], points[at, 1], points[at, 2])
        ranges[column, row] = min(ranges[column, row], length)
    return ranges


@kernel
def _looked_up(
    image: np.ndarray, first_row: int, places: np.ndarray, gap: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each place's range, that of the nearest return around it, and whether there are some both above and below."""
    ranges = np.empty(len(places))
    nearest = np.empty(len(places))
    is_enclosed = np.empty(len(places), np.bool_)
    for at in range(len(places)):
        column, row, ranges[at] = _pixel(places[at, 0], places[at, 1], places[at, 2])
        left = (column - 1) % COLUMNS
        right = (column + 1) % COLUMNS
        row = row - first_row
        least = np.inf
        sides = 0
        for way in (1, -1):
            for step in range(int(way < 0), gap + 1):
                other = row + way * step
                if 0 <= other < image.shape[1]:
                    found = min(image[left, other], image[column, other], image[right, other])
                    least = min(least, found)
                    if step and found < np.inf:
                        sides += 1
                        break
        nearest[at] = least
        is_enclosed[at] = sides == 2
    return ranges, nearest, is_enclosed
