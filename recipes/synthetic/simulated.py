"""A labelled data set from the simulated LiDAR: windows to learn from, and whole pairs to score."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from common import draws
from common.console import progress
from common.files import atomic_folder
from common.spec import Settings
from recipes.models.flow.ground import GROUND_THICKNESS, heights_above_ground
from recipes.models.flow.motions import homogeneous, transform
from recipes.models.flow.neighbours import thin
from recipes.models.flow.pair import Pair
from recipes.synthetic.lidar import SENSORS, Drive, SensorName

WINDOWS = 4
"""Taken from each street, as most of a whole sweep teaches little."""
WINDOW_RADIUS = 13.0
CELL = 0.07
"""One point is kept in each cube of this side."""
HELD_OUT_SEEDS = 1 << 40


class SimulatedSpec(Settings):
    streets: NonNegativeInt = 0
    """Without `data`, learn from simulated sweeps of this many streets. Adapting learns from both."""
    held_out: PositiveInt = 12
    """Further streets, whose whole pairs are scored."""
    sensors: tuple[SensorName, ...] = Field(default=tuple(SENSORS), min_length=1)
    """The sensors to simulate. Streets use them in turn."""
    per_pair: PositiveInt = 4
    """In adapting: simulated pairs beside each of `data`."""

    @property
    def folder_name(self) -> str:
        return f"generated-lidar-{self.streets}-{self.held_out}-{'-'.join(self.sensors)}"


def write_simulated(folder: Path, spec: SimulatedSpec) -> None:
    with atomic_folder(folder) as partial, progress("Simulating", spec.streets + spec.held_out, 0, True) as advance:
        for part, count in (("train", spec.streets), ("val", spec.held_out)):
            (partial / part).mkdir()
            for index in range(count):
                sensor = spec.sensors[index % len(spec.sensors)]
                if part == "val":  # Without poses, so that the scores include finding the sensor's motion.
                    pair = replace(Drive(HELD_OUT_SEEDS + index, sensor).pair(), ego_motion=None)
                    write_pair(partial / part / f"{index:05}-{sensor}.npz", pair)
                else:
                    for number, window in enumerate(windows(Drive(index, sensor, traffic=1.5))):
                        write_pair(partial / part / f"{index:05}-{number}-{sensor}.npz", window)
                advance(sensor)


def write_pair(path: Path, pair: Pair) -> None:
    arrays = {"pc1": pair.source, "pc2": pair.target, "flow": pair.flow, "dynamic": pair.moving}
    arrays |= {"av2_classes": pair.classes, "is_ground": pair.ground, "source_to_target": pair.ego_motion}
    arrays |= {"has_ground": np.array(pair.has_ground)}
    np.savez(path, **{name: x for name, x in arrays.items() if x is not None})  # type: ignore[arg-type]


def windows(drive: Drive) -> Iterator[Pair]:
    """What stands on the ground around a vehicle or a person, with the sensor's motion about as ICP would find it."""
    from scipy.spatial.transform import Rotation

    random = draws.generator("windows", drive.seed)
    sweeps = []
    clearance = random.uniform(0.8, 1.3) * GROUND_THICKNESS
    for sweep in map(drive.sweep, (0, 1)):
        # The ground is taken out as it will be in use, so that the network also meets what is left of it.
        heights = heights_above_ground(sweep.points)
        rows = np.flatnonzero((heights > clearance) & (heights < 5))
        rows = rows[np.unique(thin(sweep.points[rows], CELL)[1], return_index=True)[1]]
        sweeps.append(replace(sweep, **{name: x[rows] for name, x in vars(sweep).items()}))
    pair = drive.labelled(sweeps[0], sweeps[1].points, 0)
    assert pair.ego_motion is not None and pair.classes is not None
    error = homogeneous(Rotation.from_rotvec(random.normal(0, 4e-4, 3)).as_matrix(), random.normal(0, 0.008, 3))
    motion = error @ pair.ego_motion
    pair = replace(pair, ego_motion=motion, has_ground=False, classes=None, ground=None)
    objects, first, counts = np.unique(sweeps[0].objects, return_index=True, return_counts=True)
    weights = np.sqrt(counts) * ((drive.street.classes[objects] > 0) + 1e-6)
    places = transform(pair.source, motion)
    for row in random.choice(first, WINDOWS, p=weights / weights.sum()):
        if not (window := window_around(pair, places[row], random)).is_empty:
            yield window


def window_around(pair: Pair, place: np.ndarray, random: np.random.Generator) -> Pair:
    """Of a pair with the sensor's motion, what is near a place in the target's frame."""
    assert pair.ego_motion is not None
    middle = place + random.uniform(-5, 5, 3)
    clouds = transform(pair.source, pair.ego_motion), pair.target
    near = [np.hypot(*(cloud - middle).T[::2]) < WINDOW_RADIUS for cloud in clouds]
    share = min(1, random.uniform(0.2, 2))  # Users thin their clouds too.
    return pair.rows(*(flags & (random.random(len(flags)) < share) for flags in near))
