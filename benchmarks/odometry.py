"""`sceneflow predict` on whole drives without poses, beside KISS-ICP if that is installed.

    python -m benchmarks.odometry [DRIVE]...

By default, a simulated one. A DRIVE has `sweeps/`, and may have a `*_poses.txt` in KITTI's form and
`labels/<sweep>.npz`: `valid`, `moving` and `track` for each point, and `moving_flow` for each moving one.
"""

import argparse
import contextlib
import io
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.drives import TO_FILE_AXES
from recipes import sceneflow
from recipes.io.clouds import read_rows
from recipes.models.flow.motions import homogeneous, in_other_axes
from recipes.synthetic.lidar import Drive

HEADER = (
    "Drive | Method | End, m off | Processor s a sweep | Wall s a sweep | Precision | Recall | Error, m | Id changes"
)


def write_simulated(folder: Path, count: int = 40) -> Path:
    drive = Drive(0, "beams64", count)
    (folder / "sweeps").mkdir(parents=True)
    (folder / "labels").mkdir()
    for index in range(count):
        pair = drive.labelled(sweep := drive.sweep(index), np.zeros((0, 3)), index).turned(TO_FILE_AXES)
        assert pair.flow is not None and pair.moving is not None
        np.save(folder / "sweeps" / f"{index:06}.npy", pair.source)
        valid = np.linalg.norm(pair.source, axis=1) < 35
        flow = pair.flow[pair.moving]
        np.savez(
            folder / f"labels/{index:06}.npz", valid=valid, moving=pair.moving, track=sweep.objects, moving_flow=flow
        )
    poses = [in_other_axes(drive.sensor_to_world(index), TO_FILE_AXES)[:3].ravel() for index in range(count)]
    np.savetxt(folder / "true_poses.txt", poses)
    return folder


def read_poses(file: Path) -> np.ndarray:
    return np.stack([homogeneous(x[:, :3], x[:, 3]) for x in np.loadtxt(file).reshape(-1, 3, 4)])


def end_error(found: np.ndarray, truth: np.ndarray) -> float:
    """Metres, counted from the second sweep: KISS-ICP takes the sensor to stand still at first."""
    ends = [(np.linalg.inv(poses[1]) @ poses[-1])[:3, 3] for poses in (found, truth)]
    return float(np.linalg.norm(ends[0] - ends[1]))


def motion_scores(predictions: Path, labels: Path) -> tuple[float, float, float, int]:
    """Of the valid points: precision, recall, the moving ones' mean error, and how often an object changes its id."""
    counts = np.zeros(3)
    errors = []
    ids = dict[int, int]()
    changes = 0
    for file in sorted(predictions.glob("*.npy")):
        truth = dict(np.load(labels / f"{file.stem}.npz"))
        scene = dict(np.load(file.with_suffix(".scene.npz")))
        moving = truth["moving"] & truth["valid"]
        found = scene["moving"] & truth["valid"]
        counts += (moving & found).sum(), found.sum(), moving.sum()
        gaps = np.load(file)[moving] - truth["moving_flow"][truth["valid"][truth["moving"]]]
        errors.append(np.linalg.norm(gaps, axis=1))
        tracked = moving & (scene["track_id"] >= 0)
        for label in np.unique(truth["track"][tracked]):
            number = int(np.bincount(scene["track_id"][tracked & (truth["track"] == label)]).argmax())
            changes += ids.get(label, number) != number
            ids[label] = number
    return counts[0] / counts[1], counts[0] / counts[2], float(np.concatenate(errors).mean()), changes


def ours(sweeps: list[Path], run: Path) -> np.ndarray:
    with contextlib.redirect_stdout(io.StringIO()):
        sceneflow.main(["predict", "--spec=label_free", f"--run={run}", "--input", *map(str, sweeps)])
    return read_poses(run / "predictions" / "poses.txt")


def kiss_icp(sweeps: list[Path], run: Path) -> np.ndarray:
    """With its defaults. The sweeps have no times, so there is no skew to undo."""
    from kiss_icp.config import load_config
    from kiss_icp.kiss_icp import KissICP

    config = load_config(None)
    config.data.deskew = False
    odometry = KissICP(config)
    poses = []
    for file in sweeps:
        odometry.register_frame(read_rows(file).astype(float), np.array([]))
        poses.append(odometry.last_pose)
    return np.stack(poses)


def rows(drive: Path, scratch: Path) -> Iterator[str]:
    """Both read the files. Each has first run on a few sweeps, so that start-up and compiling are left out."""
    sweeps = sorted((drive / "sweeps").iterdir())
    truth = next(drive.glob("*_poses.txt"), None)
    methods: dict[str, Callable[[list[Path], Path], np.ndarray]] = {"ours": ours}
    for name, method in (methods | ({"KISS-ICP": kiss_icp} if find_spec("kiss_icp") else {})).items():
        method(sweeps[-3:], scratch / "warm-up")
        began = np.array([time.process_time(), time.perf_counter()])
        poses = method(sweeps, scratch / "run")
        processor, wall = ([time.process_time(), time.perf_counter()] - began) / len(sweeps)
        cells = [f"{end_error(poses, read_poses(truth)):.3f}" if truth else "", f"{processor:.2f}", f"{wall:.2f}"]
        if method is ours and (drive / "labels").is_dir():
            *scores, changes = motion_scores(scratch / "run" / "predictions", drive / "labels")
            cells += [*(f"{x:.3f}" for x in scores), str(changes)]
        yield f"| {drive.name} | {name} | {' | '.join(cells + [''] * (7 - len(cells)))} |"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.odometry", description=__doc__)
    parser.add_argument("drives", nargs="*", type=Path)
    drives = parser.parse_args(argv).drives
    print(f"| {HEADER} |\n|{'---|' * 9}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for number, drive in enumerate(drives or [write_simulated(Path(folder, "simulated"))]):
            print(*rows(drive, Path(folder, str(number))), sep="\n", flush=True)


if __name__ == "__main__":
    main()
