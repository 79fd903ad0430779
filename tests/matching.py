"""Pairs whose objects go any way, so that only the target can tell how."""

import json
from pathlib import Path

import numpy as np

from common import draws
from recipes import sceneflow
from recipes.models.flow.pair import Pair
from recipes.synthetic.simulated import write_pair

NUM_OBJECTS = 6
POINTS_EACH = 60
SPACING = 5.0
MAX_MOTION = 1.0
PILLARS = {
    "network": {"kind": "pillars", "pillars": {"radius": 5}},
    "rigid_first": True,
    "lr": {"kind": "cosine", "initial": 3e-3, "ramp": 20},
}


def matching_pair(seed: int, shuffled: bool = False) -> Pair:
    """Boxes, of which half move. Each cloud has its own points on them.

    A `shuffled` target has the same boxes with their motions dealt out anew, so it looks as right as the true one.
    """
    random = draws.generator("matching", seed)
    places = np.mgrid[-1:2, 0:1, -1:2].reshape(3, -1).T[random.permutation(9)[:NUM_OBJECTS]]
    middles = SPACING * places + random.uniform(-0.7, 0.7, places.shape) * [1, 0, 1]
    halves = random.uniform(0.3, 0.7, places.shape)
    angles = random.uniform(0, 2 * np.pi, NUM_OBJECTS)
    lengths = random.uniform(0.3, 1, NUM_OBJECTS) * MAX_MOTION * (np.arange(NUM_OBJECTS) % 2)
    motions = lengths[:, None] * np.stack([np.sin(angles), 0 * angles, np.cos(angles)], axis=1)

    def cloud(shifts: np.ndarray) -> np.ndarray:
        rays = random.normal(size=(NUM_OBJECTS, POINTS_EACH, 3))
        points = (middles + shifts)[:, None] + halves[:, None] * rays / np.abs(rays).max(axis=2, keepdims=True)
        return points.reshape(-1, 3).astype(np.float32)

    flow = motions.repeat(POINTS_EACH, axis=0).astype(np.float32)
    shown = np.roll(motions, 2 * shuffled, axis=0)
    return Pair(cloud(0 * motions), cloud(shown), flow, flow.any(axis=1), ego_motion=np.eye(4))


def write_pairs(folder: Path, seeds: range, shuffled: bool = False) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        write_pair(folder / f"{seed}.npz", matching_pair(seed, shuffled))
    return folder


def errors(folder: Path, steps: int, held_out: int) -> tuple[float, float]:
    """The held-out error on what moves, with the true targets and with shuffled ones, after training in `folder`."""
    write_pairs(folder / "pairs" / "train", range(held_out, held_out + min(2 * steps, 4000)))
    write_pairs(folder / "pairs" / "val", range(held_out))
    spec = {"data": str(folder.absolute() / "pairs"), "up": "y", "points": None, "batch_size": 2, "steps": steps}
    (folder / "matching.json").write_text(json.dumps(spec | {"eval_every": max(steps // 8, 100)} | PILLARS))
    run = ["--run", str(folder / "run")]
    found = []
    shuffled = write_pairs(folder / "shuffled", range(held_out), shuffled=True)
    for command in (
        ["--spec", str(folder / "matching.json")],
        ["evaluate", f"--set=val_data={shuffled}"],
    ):
        sceneflow.main([*command, *run])
        found.append(json.loads((folder / "run" / "results.json").read_text())["metrics"]["epe3d_moving"])
    return found[0], found[1]
