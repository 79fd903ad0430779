"""Generated pairs: a LiDAR that drives along a street of boxes, some of which move. x is left, y up and z ahead."""

# Axes: R rays, B boxes.

from pathlib import Path

import numpy as np

from common import draws
from common.files import atomic, atomic_folder
from recipes.models.flow.pair import Pair

SENSOR_HEIGHT = 1.8
CAR, WALKER, POLE = (0.9, 0.75, 2.1), (0.25, 0.85, 0.2), (0.15, 1.8, 0.15)
"""Half sides."""


def write_toy_streets(folder: Path, num_pairs: int) -> None:
    with atomic_folder(folder) as partial:
        for index in range(num_pairs):
            pair = toy_street(index)
            with atomic(partial / f"{index:05}.npz") as file:
                np.savez(file, pc1=pair.source, pc2=pair.target, flow=pair.flow, dynamic=pair.moving)  # type: ignore[arg-type]


def toy_street(seed: int, beams: int = 12, columns: int = 360, length: float = 16.0, ground: bool = False) -> Pair:
    """Two sweeps a tenth of a second apart, of a street that reaches `length` metres each way."""
    random = draws.generator("street", seed)
    boxes: list[tuple[float, ...]] = []  # x, z, heading, half sides, and metres moved along the heading
    for side in (-1, 1):
        for z in np.arange(-length, length, 8.0) + random.uniform(0, 8):
            depth = random.uniform(1, 2)
            height = random.uniform(1.5, 3)
            boxes.append(
                (side * random.uniform(10, 12), z, random.normal(0, 0.1), depth, height, random.uniform(2, 3.5), 0)
            )
            boxes.append((side * 7.2, z + random.uniform(0, 8), 0, *POLE, 0))
            if random.random() < 0.3:
                boxes.append(
                    (side * 8, z + random.uniform(0, 8), random.uniform(0, 7), *WALKER, random.uniform(0.1, 0.2))
                )
        for lane, speeds in ((3.3, (0.4, 1.4)), (5.8, (0, 0))):
            for z in np.arange(-length, length, 8.0) + random.uniform(0, 8):
                heading = np.pi * (side > 0) + random.normal(0, 0.04)
                car = (side * lane, z + random.uniform(-1, 1), heading, *np.multiply(CAR, random.uniform(0.9, 1.15)))
                boxes += [(*car, random.uniform(*speeds))] * (random.random() < 0.4)
    x, z, headings, *sides, speeds = np.array(boxes).T
    halves = np.stack(sides, axis=1)
    centers = np.stack([x, halves[:, 1] - SENSOR_HEIGHT, z], axis=1)
    turns = np.stack([_turn(angle) for angle in headings])
    motions = speeds[:, None] * turns[:, :, 2]
    own_turn = _turn(random.normal(0, 0.01))
    own_shift = np.array([random.normal(0, 0.02), 0, random.uniform(0.3, 1.3)])

    def sweep(centers: np.ndarray, turns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        up, around = np.meshgrid(
            np.linspace(-0.35, 0.1, beams), (np.arange(columns) + random.random()) / columns * 2 * np.pi
        )
        rays = np.stack([np.cos(up) * np.sin(around), np.sin(up), np.cos(up) * np.cos(around)], axis=-1).reshape(-1, 3)
        inverse = 1 / (turns.mT @ rays.T + 1e-12)
        middles = turns.mT @ centers[..., None]  # [B, 3, R], in each box's axes
        middles = middles * inverse
        slack = halves[..., None] * np.abs(inverse)
        enter = (middles - slack).max(axis=1)
        leave = (middles + slack).min(axis=1)
        to_ground = np.where(rays[:, 1] < 0, -SENSOR_HEIGHT / np.minimum(rays[:, 1], -1e-9), np.inf)
        distances = np.vstack([np.where((enter > 0) & (enter < leave), enter, np.inf), to_ground])
        objects = distances.argmin(axis=0)
        distances = distances.min(axis=0) + random.normal(0, 0.01, len(rays))
        kept = (distances < 1.5 * length) & (ground | (objects < len(centers)))
        return rays[kept] * distances[kept, None], objects[kept]

    source, objects = sweep(centers, turns)
    target, _ = sweep((centers + motions - own_shift) @ own_turn, own_turn.T @ turns)
    motion = np.vstack([motions, np.zeros(3)])[objects]
    flow = (source + motion - own_shift) @ own_turn - source
    return Pair(source, target, flow, motion.any(axis=1)).turned(np.eye(3))


def _turn(angle: float) -> np.ndarray:
    return np.array([[np.cos(angle), 0, np.sin(angle)], [0, 1, 0], [-np.sin(angle), 0, np.cos(angle)]])
