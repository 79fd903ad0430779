"""Short simulated drives with z up, and what `predict` makes of them."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.drives import TO_FILE_AXES
from benchmarks.odometry import read_poses
from recipes.models.flow.motions import in_other_axes
from recipes.synthetic.lidar import Drive

FREE = ("predict", "--spec", "label_free", "--run", "run", "--output", "out", "--input")


@cache
def simulated(count=10, seed=3):
    """Each sweep with its labels, and [T, 4, 4] poses that lead to the first one's frame."""
    drive = Drive(seed, "beams32", count)
    drive.sensor = replace(drive.sensor, num_columns=600)
    pairs = [drive.labelled(drive.sweep(k), np.zeros((0, 3)), k).turned(TO_FILE_AXES) for k in range(count)]
    poses = np.stack([in_other_axes(drive.sensor_to_world(k), TO_FILE_AXES) for k in range(count)])
    return pairs, np.linalg.inv(poses[0]) @ poses


def write_sweeps(clouds, folder="sweeps"):
    Path(folder).mkdir(parents=True)
    for index, points in enumerate(clouds):
        np.save(f"{folder}/{index:06}.npy", points)
    return Path(folder)


def scenes(folder="out"):
    return [dict(np.load(file)) for file in sorted(Path(folder).glob("*.scene.npz"))]


def flows(folder="out"):
    return [np.load(file) for file in sorted(Path(folder).glob("*.npy"))]


def trajectory(folder="out"):
    return read_poses(Path(folder, "poses.txt"))


def mean_error(flow, truth, rows):
    return np.linalg.norm(flow - truth, axis=1)[rows].mean()
