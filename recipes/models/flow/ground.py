"""The ground of a sweep, and the feet and wheels that were taken for it. Up is +y."""

# Axes: N points.

import math

import numpy as np

from recipes.models.flow.neighbours import Grid
from recipes.models.kernels import kernel

GROUND_THICKNESS = 0.25
SLOPE = 0.12
REACH = 4
"""Metres for which the ground is followed under what hides it."""
AROUND = np.array([(i, j) for i, j in np.ndindex(9, 9) if math.hypot(i - REACH, j - REACH) <= REACH]) - REACH
SIDE = 512
"""Cells of a square metre along each side of the table, which wraps round."""
ECHO = 0.18
"""Metres under the ground around it, from which a point is taken for a reflection."""


def heights_above_ground(points: np.ndarray) -> np.ndarray:
    """[N] heights over the highest surface of gentle slope that stays under the points.

    A wet road or a car's paint mirrors the scene to below the ground. Such echoes lie under both the usual level of
    the ground and most of the cells around them. The roof of the sensor's own vehicle hides all ground near it, so
    the surface may rise from that level no more steeply than it may anywhere.
    """
    points = np.ascontiguousarray(points, float)
    if not len(points):
        return np.zeros(0)
    cells, places, table = _cells(points)
    lowest = _lowest(points, cells, np.full(len(places), -np.inf))
    ranges = np.hypot(*(places + 0.5).T)
    level = _usual_level(places, lowest, ranges <= np.median(ranges))
    around = _around(lowest - level, places, table)
    counts = np.isfinite(around).sum(axis=1)
    around = np.sort(around, axis=1)
    quartiles, medians = (around[np.arange(len(places)), counts // part] for part in (4, 2))
    depths = np.clip(2 * (medians - quartiles), ECHO, 3 * ECHO)  # Where they disagree, few of them are ground.
    lowest = _lowest(points, cells, level + np.minimum(quartiles, 0) - depths)
    ground = (_around(lowest, places, table) + SLOPE * (np.hypot(*AROUND.T) - 1).clip(min=0)).min(axis=1)
    return points[:, 1] - np.minimum(ground, level + GROUND_THICKNESS + SLOPE * ranges).take(cells)


def feet_of(points: np.ndarray, heights: np.ndarray, moving: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows of the wheels and feet that were taken for ground, and of the `moving` points right above them."""
    legs = np.flatnonzero(moving & (heights < 3 * GROUND_THICKNESS))
    cells, places, table = _cells(np.ascontiguousarray(points, float))
    around_legs = (places[np.unique(cells[legs]), None] + AROUND[np.abs(AROUND).max(axis=1) <= 1]) % SIDE
    is_near = np.isin(np.arange(len(places)), table[around_legs[..., 0], around_legs[..., 1]])
    low = np.flatnonzero((heights <= GROUND_THICKNESS) & is_near.take(cells))
    plan = np.array([1.0, 0.0, 1.0])
    distances, above = Grid(points[legs] * plan, 0.3).nearest(points[low] * plan, 2 * GROUND_THICKNESS)
    # Heights are over the lowest point nearby, so a rough or sloping road has some too.
    road = low[distances > GROUND_THICKNESS]
    near = distances < np.inf
    low = low[near]
    above = legs[above[near]]
    distances = distances[near]
    around = Grid(points[road] * plan, 0.3).neighbours(points[low] * plan, 2.0, 15)
    raised = heights[low] - np.median(np.append(heights[road], 0)[around], axis=1).clip(0, GROUND_THICKNESS / 2)
    under = (raised > GROUND_THICKNESS / 8) & (distances < 3 * raised)
    return low[under], above[under]


def _usual_level(places: np.ndarray, lowest: np.ndarray, is_near: np.ndarray) -> np.ndarray:
    """For each cell, the height of the plane that the lowest points of most near ones lie in."""
    terms = np.column_stack([places, np.ones(len(places))])
    plane = np.array([0, 0, np.median(lowest[is_near])])
    for _ in range(4):
        rows = is_near & (np.abs(lowest - terms @ plane) < GROUND_THICKNESS)
        plane += np.linalg.solve(terms[rows].T @ terms[rows] + np.eye(3), (lowest - terms @ plane)[rows] @ terms[rows])
    return terms @ plane


@kernel
def _cells(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each point's cell, each cell's x and z, and the table that finds a cell by those."""
    table = np.full((SIDE, SIDE), -1, np.int32)
    cells = np.empty(len(points), np.int64)
    places = np.empty((min(len(points), SIDE * SIDE), 2), np.int64)
    count = 0
    for row in range(len(points)):
        i, j = math.floor(points[row, 0]), math.floor(points[row, 2])
        if table[i % SIDE, j % SIDE] < 0:
            table[i % SIDE, j % SIDE] = count
            places[count, 0] = i
            places[count, 1] = j
            count += 1
        cells[row] = table[i % SIDE, j % SIDE]
    return cells, places[:count], table


@kernel
def _lowest(points: np.ndarray, cells: np.ndarray, floors: np.ndarray) -> np.ndarray:
    lowest = np.full(len(floors), np.inf)
    for row in range(len(points)):
        if points[row, 1] >= floors[cells[row]]:
            lowest[cells[row]] = min(lowest[cells[row]], points[row, 1])
    return lowest


@kernel
def _around(lowest: np.ndarray, places: np.ndarray, table: np.ndarray) -> np.ndarray:
    """For each cell, the `lowest` of those around it. Infinite for an empty one."""
    found = np.full((len(places), len(AROUND)), np.inf)
    for cell in range(len(places)):
        for column in range(len(AROUND)):
            other = table[(places[cell, 0] + AROUND[column, 0]) % SIDE, (places[cell, 1] + AROUND[column, 1]) % SIDE]
            if other >= 0:
                found[cell, column] = lowest[other]
    return found
