"""A simulated LiDAR on a drive through a generated street, with the true flow of every point."""

# Axes: N points of a sweep.

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from common import draws
from recipes.models.flow.motions import MOVING, transform, turned
from recipes.models.flow.pair import Pair

SensorName = Literal["beams16", "beams32", "beams64", "twin32"]


@dataclass(frozen=True)
class Sensor:
    elevations: np.ndarray
    """Of the beams, in degrees."""
    num_columns: int
    heads: tuple[tuple[float, float, float], ...]
    """Where each is on the vehicle. A second one turns half a turn behind the first."""
    frame_height: float
    """Of the origin of the points' frame, over the road."""


_DENSE_AT_THE_HORIZON = np.r_[
    -25, -15.6, -11.3, -8.8, -7.3, -6.1, -5.3, np.linspace(-4.6, 1.7, 19), 2.3, 3.3, 4.7, 7, 10, 15
]
SENSORS: dict[SensorName, Sensor] = {
    "beams16": Sensor(np.linspace(-15, 15, 16), 1500, ((0, 1.6, 0),), 1.6),
    "beams32": Sensor(np.linspace(-30.7, 10.7, 32), 1100, ((0, 1.85, 0),), 1.85),
    "beams64": Sensor(np.r_[np.linspace(-24.3, -8.8, 32), np.linspace(-8.3, 2, 32)], 1700, ((0, 1.73, 0),), 1.73),
    "twin32": Sensor(_DENSE_AT_THE_HORIZON, 1750, ((0, 2.0, 1.35), (0, 1.88, 1.35)), 0.35),
}
"""Roughly a Velodyne VLP-16, those of nuScenes and of KITTI, and the two stacked ones of Argoverse 2."""
MAX_RANGE = 80.0


@dataclass(frozen=True)
class Sweep:
    points: np.ndarray
    """[N, 3] in the sensor's frame, with its own motion during the sweep taken out."""
    objects: np.ndarray
    """[N] what each lies on."""
    heights: np.ndarray
    """[N] over the road, which is level."""


class Drive:
    """Every sweep is a function of the seed and its number."""

    def __init__(self, seed: int, sensor: SensorName, num_sweeps: int = 2, traffic: float = 1.0) -> None:
        from recipes.synthetic.streets import new_street

        random = draws.generator("drive", seed)
        self.seed = seed
        self.sensor = SENSORS[sensor]
        self.street = new_street(random, num_sweeps, traffic)
        self._noise = random.uniform(0.005, 0.025)
        self._lost = random.uniform(0, 0.15)
        self._elevations = np.radians(self.sensor.elevations + random.normal(0, 0.05, (2, 1)) + [[0], [0.15]])

    def sensor_to_world(self, time: int) -> np.ndarray:
        lift = np.eye(4)
        lift[1, 3] = self.sensor.frame_height
        return self.street.vehicle_to_world(time) @ lift

    def sweep(self, time: int) -> Sweep:
        from recipes.synthetic.rays import cast

        street = self.street
        random = draws.generator("sweep", self.seed, time)
        places, headings = street.places(time)
        later, _ = street.places(time + 1)
        vehicle = street.vehicle_to_world(time)
        parts = street.parts.copy()
        owners = street.owners
        parts[:, 2] += parts[:, 9] * np.sin(0.6 * time + owners)
        parts[:, :3] = places[owners] + turned(parts[:, :3], headings[owners])
        near = np.linalg.norm(parts[:, :3] - vehicle[:3, 3], axis=1) < MAX_RANGE + parts[:, 3:6].sum(axis=1)
        parts = parts[near]
        owners = owners[near]
        found = []
        for number, (head, up) in enumerate(zip(self.sensor.heads, self._elevations, strict=False)):
            turns = (np.arange(self.sensor.num_columns) + random.random()) / self.sensor.num_columns
            around = 2 * np.pi * (turns[:, None] + 0.5 + number / 2)
            rays = np.stack(
                np.broadcast_arrays(np.cos(up) * np.sin(around), np.sin(up), np.cos(up) * np.cos(around)), 2
            )
            origin = transform(np.array(head), vehicle)
            rays = rays @ vehicle[:3, :3].T
            moving = headings[owners], (later - places)[owners]
            distances, met = cast(origin, rays, turns - 0.5, parts, *moving, int(random.integers(2**31)))
            # Far returns are weak, and more of them are lost.
            kept = (distances < MAX_RANGE) & (random.random(met.shape) > self._lost * (1 + distances / 30))
            measured = distances[kept] + random.normal(0, self._noise, kept.sum())
            found.append((origin + rays[kept] * measured[:, None], np.append(owners, 0)[met[kept]]))
        points, objects = map(np.concatenate, zip(*found, strict=True))
        return Sweep(transform(points, np.linalg.inv(self.sensor_to_world(time))), objects, points[:, 1])

    def pair(self, time: int = 0) -> Pair:
        """From this sweep to the next, with all labels and the sensor's motion."""
        return self.labelled(self.sweep(time), self.sweep(time + 1).points, time)

    def labelled(self, sweep: Sweep, target: np.ndarray, time: int) -> Pair:
        places, headings = self.street.places(time)
        later, later_headings = self.street.places(time + 1)
        to_world = self.sensor_to_world(time)
        from_world = np.linalg.inv(self.sensor_to_world(time + 1))
        start = transform(sweep.points, to_world)
        objects = sweep.objects
        end = later[objects] + turned(start - places[objects], (later_headings - headings)[objects])
        flow = transform(end, from_world) - sweep.points
        moving = np.linalg.norm(end - start, axis=1) >= MOVING
        source, target, flow = (x.astype(np.float32) for x in (sweep.points, target, flow))
        pair = Pair(source, target, flow, moving, has_ground=True, ego_motion=from_world @ to_world)
        return replace(pair, classes=self.street.classes[objects], ground=sweep.heights < 0.3)
