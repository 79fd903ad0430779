"""Generated streets: what stands in them, and where it is at any time. x is left, y up and z along the street.

Time counts sweeps, so speeds are metres a sweep. The road is the plane y = 0.
"""

# Axes: T objects, P their parts.

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

BACKGROUND, CYCLIST, TRUCK, WALKER, CAR = 0, 4, 6, 17, 19
"""Argoverse 2's numbers for these classes."""
LANE = 3.4
MARGIN = 70.0
"""How far the street goes on at both ends of the drive."""
PLOT = 0.5
"""The side of the squares that an object claims, so that no other is put on it."""


class Part(NamedTuple):
    """What a box has in common with an ellipsoid about the same centre, in its object's frame."""

    x: float
    y: float
    z: float
    half_x: float
    half_y: float
    half_z: float
    squareness: float = 2.0
    """The ellipsoid's size over the box's: 1 leaves the ellipsoid, and √3 the box."""
    gaps: float = 0.0
    """The share of rays that pass through, as through glass or a fence."""
    depth: float = 0.0
    """How far a ray gets in on average, as into leaves."""
    swing: float = 0.0
    """How far it swings to and fro, as a leg does."""


@dataclass(frozen=True)
class Street:
    parts: np.ndarray
    """[P, 10] as in `Part`."""
    owners: np.ndarray
    """[P] the object that each belongs to."""
    classes: np.ndarray
    """[T]"""
    courses: np.ndarray
    """[T, 5] x, z and heading at time 0; speed; and turn in radians a sweep."""
    speed: float
    """The sensor's."""
    sway: np.ndarray
    """[3, 3] amplitude, frequency and phase of the sensor's yaw, pitch and roll."""

    def places(self, time: float) -> tuple[np.ndarray, np.ndarray]:
        """[T, 3] positions and [T] headings. An object that turns follows a circle."""
        x, z, heading, speed, turn = self.courses.T
        chord = speed * time * np.sinc(turn * time / (2 * np.pi))
        towards = heading + turn * time / 2
        return np.stack([x + chord * np.sin(towards), 0 * x, z + chord * np.cos(towards)], 1), heading + turn * time

    def vehicle_to_world(self, time: float) -> np.ndarray:
        """[4, 4] of the vehicle that carries the sensor. Its origin is on the road."""
        amplitude, frequency, phase = self.sway
        pose = np.eye(4)
        pose[:3, :3] = Rotation.from_euler("YXZ", amplitude * np.sin(frequency * time + phase)).as_matrix()
        pose[2, 3] = self.speed * time
        return pose


def new_street(random: np.random.Generator, num_sweeps: int = 2, traffic: float = 1.0) -> Street:
    """A street for a drive of so many sweeps. `traffic` scales the number of objects that move.

    For a single pair, vehicles go any way. On a longer drive they keep their lanes, so as not to run through walls.
    """
    uniform = random.uniform
    objects = []
    taken = set[tuple[int, int]]()
    speed = uniform(0, 1.8) * (num_sweeps > 2 or random.random() < 0.85)
    first = -MARGIN
    last = MARGIN + speed * num_sweeps
    lanes = LANE * np.arange(-random.integers(0, 3), random.integers(1, 4))

    def add(parts: list[Part], kind: int, x: float, z: float, heading: float = 0, *motion: float) -> None:
        if kind == BACKGROUND or _claim(taken, parts[0], x, z, heading):
            objects.append((parts, kind, (x, z, heading, *(motion or (0, 0)))))

    def along(mean_gap: float, beyond: float = 0) -> np.ndarray:
        return uniform(first - beyond, last + beyond, random.poisson((last - first + 2 * beyond) / mean_gap))

    _claim(taken, Part(0, 0, 0, 1.2, 1, 4), 0, 0, 0)
    for side, edge in ((-1, lanes[0] - 4.2), (1, lanes[-1] + 4.2)):
        walk = uniform(2, 7)
        kerb = uniform(0.03, 0.16)
        built = uniform(0.2, 1.3)
        add([Part(0, 0, 0, 40, kerb, last - first)], BACKGROUND, edge + 40 * side, 0)
        z = first
        while z < last:
            half = uniform(2.5, 12)
            if random.random() < built:
                x = edge + side * (walk + 4 + random.exponential(2))
                add(_building(random, half, side), BACKGROUND, x, z + half, random.normal(0, 0.05))
            z += 2 * half + random.exponential(2)
        for z in along(uniform(3, 12)):
            heading = random.normal(0, 0.05) if random.random() < 0.7 else uniform(0, np.pi)
            add(_furniture(random), BACKGROUND, edge + side * uniform(0.5, walk + 4), z, heading)
        for z in along(uniform(4, 25)):
            add(*_vehicle(random), edge - 1.1 * side, z, random.normal(np.pi * (side > 0), 0.04))
        for z in along(uniform(8, 30)):
            gait = (uniform(0.06, 0.2), random.normal(0, 0.02)) if random.random() < 0.7 * traffic else (0, 0)
            add(_walker(random, gait[0]), WALKER, edge + side * uniform(-1, walk), z, uniform(0, 2 * np.pi), *gait)
    for x in lanes:
        pace = speed if x == 0 else uniform(0.1, 2)
        for z in along(uniform(12, 35) / max(traffic, 1e-9), 2 * num_sweeps):
            heading = np.pi * (x > 0)
            motion = (pace, 0.0)
            if num_sweeps == 2:
                heading = uniform(0, 2 * np.pi) if random.random() < 0.35 else random.normal(heading, 0.05)
                moved = 0 if random.random() < 0.15 else 0.06 + 2.9 * random.beta(1.1, 2.6)
                motion = moved, np.clip(random.normal(0, 0.04), -moved / 5, moved / 5) * (random.random() < 0.5)
            add(*_vehicle(random), x + random.normal(0, 0.2), z, heading, *motion)
    sway = [[0.15, 0.012, 0.012], uniform(0, [0.25, 0.4, 0.4]), uniform(0, 2 * np.pi, 3)]
    return Street(
        np.array([part for parts, _, _ in objects for part in parts], float),
        np.repeat(np.arange(len(objects)), [len(parts) for parts, _, _ in objects]),
        np.array([kind for _, kind, _ in objects], np.uint8),
        np.array([course for _, _, course in objects], float),
        speed,
        np.array(sway),
    )


def _claim(taken: set[tuple[int, int]], body: Part, x: float, z: float, heading: float) -> bool:
    """Whether the place is free. If so, it is not any more."""
    across, ahead = (np.linspace(-half, half, int(3 * half / PLOT) + 2) for half in (body.half_x, body.half_z))
    spots = (ahead[:, None] + 1j * across).ravel() * np.exp(1j * heading) + complex(z, x)
    plots = set(zip((spots.real // PLOT).tolist(), (spots.imag // PLOT).tolist(), strict=True))
    if is_free := taken.isdisjoint(plots):
        taken |= plots
    return is_free


def _building(random: np.random.Generator, half: float, side: int) -> list[Part]:
    height = random.uniform(1.5, 7)
    parts = [Part(0, height, 0, 4, height, half)]
    for _ in range(random.integers(0, 4)):  # Bays, steps and balconies.
        halves = random.uniform([0.1, 0.2, 0.2], [0.8, 1.5, 1.5])
        parts.append(Part(-4 * side, random.uniform(0, 4), random.uniform(-half, half), *halves))
    return parts


def _furniture(random: np.random.Generator) -> list[Part]:
    """A tree, a bush or hedge, a pole with or without a sign, a wall or fence, a mound, or a box."""
    uniform = random.uniform
    kind = random.integers(6)
    if kind == 0:
        trunk = uniform(0.08, 0.3)
        radius = uniform(1, 3)
        height = uniform(1.8, 3.5)
        crown = Part(0, height + radius, 0, radius, radius, radius, 1, uniform(0, 0.5), uniform(0.3, 1.5))
        return [Part(0, height, 0, trunk, height, trunk, 1.3), crown]
    if kind == 1:
        x, y, z = uniform([0.3, 0.3, 0.3], [1, 1.1, 3])
        return [Part(0, 0.8 * y, 0, x, y, z, uniform(1, 1.5), uniform(0, 0.3), uniform(0.05, 0.4))]
    if kind == 2:
        radius = uniform(0.03, 0.15)
        height = uniform(0.5, 4)
        sign = Part(0, 2 * height, 0, uniform(0.1, 0.5), 0.3, 0.03)
        return [Part(0, height, 0, radius, height, radius), sign][: random.integers(1, 3)]
    if kind == 3:
        height = uniform(0.3, 1.2)
        return [Part(0, height, 0, uniform(0.02, 0.2), height, uniform(1, 8), 2, max(0, uniform(-0.8, 0.8)))]
    if kind == 4:
        x, y, z = uniform([0.8, 0.25, 1], [2.5, 0.9, 6])
        return [Part(0, 0, 0, x, y, z, uniform(1, 1.3), 0, uniform(0, 0.1))]
    x, y, z = uniform(0.2, [0.8, 0.9, 1.2])
    return [Part(0, y, 0, x, y, z, uniform(1.2, 2))]


def _vehicle(random: np.random.Generator) -> tuple[list[Part], int]:
    uniform = random.uniform
    kind = random.random()
    if kind < 0.1:
        rider = Part(0, 1.2, -0.1, 0.25, 0.55, 0.25, 1.1)
        return [Part(0, 0.5, 0, uniform(0.06, 0.25), 0.5, 0.9, 1.2, 0.4), rider], CYCLIST
    if kind < 0.22:
        width, height, length = uniform([1, 0.9, 2.6], [1.3, 1.6, 6])
        parts = [Part(0, 0.4 + height, 0, width, height, length, uniform(1.5, 1.8), uniform(0, 0.1))]
    else:
        width, height, length = uniform([0.82, 0.3, 1.9], [1, 0.45, 2.6])
        cabin = 0.9 * width, uniform(0.5, 0.8), uniform(0.55, 0.8) * length, uniform(1.1, 1.35), uniform(0.1, 0.6)
        parts = [
            Part(0, 0.22 + height, 0, width, height, length, uniform(1.25, 1.6), uniform(0, 0.15)),
            Part(0, 0.15 + 2 * height, -uniform(0.05, 0.2) * length, *cabin),
        ]
    wheels = [Part(x * (width - 0.12), 0.33, z * length, 0.11, 0.33, 0.33, 1.2) for x in (-1, 1) for z in (-0.6, 0.6)]
    return parts + wheels, TRUCK if kind < 0.22 else CAR


def _walker(random: np.random.Generator, speed: float) -> list[Part]:
    size = random.uniform(0.8, 1.1)
    body = Part(0, 1.15 * size, 0, random.uniform(0.2, 0.3), 0.38 * size, random.uniform(0.13, 0.22), 1.25)
    legs = [Part(0.1 * x, 0.42 * size, 0, 0.08, 0.45 * size, 0.09, 1.3, swing=x * speed) for x in (-1, 1)]
    return [body, Part(0, 1.63 * size, 0, 0.09, 0.12, 0.1, 1), *legs]
