"""An object's motion, fitted so that it lays the object on other sweeps.

A motion is a shift in x, y and z and a yaw about the object's middle, from one sweep to the next. Kept up, it also
leads to the sweeps before and after those. A gap is measured against the scatter of the points around it, so it counts
little along a wall, in a bush or where beams are far apart, whatever the sensor.
"""

# Axes: N probes, the points of an object that are compared.

import math
from dataclasses import dataclass

import numpy as np

from recipes.models.flow.sweep import Sweep
from recipes.models.kernels import kernel

MISS = 25.0
"""The squared gap, in units of the scatter, beyond which a point has no counterpart."""
REST = np.zeros(4)
USUAL = np.array([3.0, 0.02, 3.0, 0.03])
"""How large the parts of a motion tend to be. It decides only what the points leave open."""
OVERSHOOT = 1.5
"""Matches to the nearest points understate a gap, so a step is made this much longer."""
MOMENTUM = 0.8
"""Along a flat side only the ends pull, so steps that keep their direction add up."""
SETTLED = 0.003
IDENTITY = np.eye(4)


@dataclass
class Probes:
    """Some points of an object, in the frame of its own sweep, to be laid on an `other` one."""

    points: np.ndarray
    precisions: np.ndarray
    """[N, 3, 3]"""
    other: Sweep
    to_other: np.ndarray
    """[4, 4] from the points' frame to that sweep's."""
    steps: float
    """How many times over the object moves until that sweep. It is negative for an earlier one."""

    def compare(self, middle: np.ndarray, motion: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[N] negative log-likelihoods, up to a constant; and [4, 5] normal equations for a better motion."""
        places, arms = _moved(self.points, middle, motion, self.steps, self.to_other)
        rows = self.other.match(places)[1]
        return _compared(places, arms, self.precisions, self.other.cells, rows, self.steps, self.to_other)


def moved(points: np.ndarray, middle: np.ndarray, motion: np.ndarray, steps: float = 1.0) -> np.ndarray:
    return _moved(points, middle, motion, steps, IDENTITY)[0]


def cost(probes: list[Probes], middle: np.ndarray, motion: np.ndarray) -> float:
    """The mean over all the probes."""
    return sum(x.compare(middle, motion)[0].sum() for x in probes) / sum(len(x.points) for x in probes)


def fit(
    probes: list[Probes],
    middle: np.ndarray,
    motion: np.ndarray,
    steps: int,
    expected: np.ndarray = REST,
    spread: np.ndarray = USUAL,
) -> np.ndarray:
    """By Gauss-Newton, the nearest motion that fits, given that it lies within about `spread` of the `expected` one."""
    step = REST
    for _ in range(steps):
        equations = sum(x.compare(middle, motion)[1] for x in probes)
        step, size = _step(equations, expected - motion, spread, step)
        motion = motion + step
        if size <= SETTLED:
            break
    return motion


@kernel
def _step(equations: np.ndarray, wanted: np.ndarray, spread: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, float]:
    """The next step, and its size in metres. On four unknowns, NumPy would spend more time than the matching does."""
    for part in range(4):
        equations[part, part] += 1 / spread[part] ** 2
        equations[part, 4] += wanted[part] / spread[part] ** 2
    for part in range(4):  # Gauss-Jordan, which needs no pivoting on a positive definite matrix.
        for row in range(4):
            factor = equations[row, part] / equations[part, part] * (row != part)
            for column in range(5):
                equations[row, column] -= factor * equations[part, column]
    step = np.empty(4)
    agreement = 0.0
    for part in range(4):
        step[part] = OVERSHOOT * equations[part, 4] / equations[part, part]
        agreement += step[part] * last[part]
    for part in range(4):
        step[part] += MOMENTUM * last[part] * (agreement > 0)
    return step, max(abs(step[0]), abs(step[1]), abs(step[2]), 2 * abs(step[3]))


@kernel
def _moved(
    points: np.ndarray, middle: np.ndarray, motion: np.ndarray, steps: float, frame: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Where the points go along an arc, in another frame; and x and z of each one's turned arm from the middle."""
    cos = math.cos((steps - 1) * motion[3] / 2)
    sin = math.sin((steps - 1) * motion[3] / 2)
    middle_x = middle[0] + steps * (cos * motion[0] + sin * motion[2])
    middle_z = middle[2] + steps * (cos * motion[2] - sin * motion[0])
    cos = math.cos(steps * motion[3])
    sin = math.sin(steps * motion[3])
    places = np.empty_like(points)
    arms = np.empty((len(points), 2))
    for at in range(len(points)):
        x, z = points[at, 0] - middle[0], points[at, 2] - middle[2]
        arms[at, 0] = cos * x + sin * z
        arms[at, 1] = cos * z - sin * x
        x = middle_x + arms[at, 0]
        y = points[at, 1] + steps * motion[1]
        z = middle_z + arms[at, 1]
        for axis in range(3):
            places[at, axis] = frame[axis, 0] * x + frame[axis, 1] * y + frame[axis, 2] * z + frame[axis, 3]
    return places, arms


@kernel
def _compared(
    places: np.ndarray,
    arms: np.ndarray,
    precisions: np.ndarray,
    cells: np.ndarray,
    rows: np.ndarray,
    steps: float,
    frame: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    costs = np.full(len(places), math.log1p(MISS))
    equations = np.zeros((4, 5))
    slopes = np.zeros((5, 3))  # By each part of the motion, and then the gap.
    weighed = np.empty((5, 3))
    for axis in range(3):
        slopes[axis, axis] = steps
    for at in range(len(places)):
        if rows[at] < 0:
            continue
        x = cells[rows[at], 0] - places[at, 0]
        y = cells[rows[at], 1] - places[at, 1]
        z = cells[rows[at], 2] - places[at, 2]
        slopes[3, 0] = steps * arms[at, 1]
        slopes[3, 2] = -steps * arms[at, 0]
        for axis in range(3):
            slopes[4, axis] = frame[0, axis] * x + frame[1, axis] * y + frame[2, axis] * z
        for part in range(5):
            x, y, z = slopes[part, 0], slopes[part, 1], slopes[part, 2]
            for axis in range(3):
                weighed[part, axis] = (
                    precisions[at, axis, 0] * x + precisions[at, axis, 1] * y + precisions[at, axis, 2] * z
                )
        square = slopes[4, 0] * weighed[4, 0] + slopes[4, 1] * weighed[4, 1] + slopes[4, 2] * weighed[4, 2]
        costs[at] = math.log1p(min(square, MISS))
        weight = 1 / (1 + square + square**2 / MISS)
        for part in range(4):
            x = weight * slopes[part, 0]
            y = weight * slopes[part, 1]
            z = weight * slopes[part, 2]
            for other in range(5):
                equations[part, other] += x * weighed[other, 0] + y * weighed[other, 1] + z * weighed[other, 2]
    return costs, equations
