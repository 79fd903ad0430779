"""A simulated drive on disk, in KITTI's and in Argoverse 2's layout."""

from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from recipes.data.sweeps.pairs import TO_MODEL_AXES
from recipes.models.flow.motions import homogeneous, in_other_axes
from recipes.models.flow.pair import Pair
from recipes.synthetic.lidar import Drive

TO_FILE_AXES = TO_MODEL_AXES["z"].T
LIDAR_TO_CAMERA = homogeneous(np.array([[0, -1, 0], [0, 0, -1], [1, 0, 0]]), np.array([0, -0.08, -0.27]))
CITY = homogeneous(Rotation.from_euler("z", 2.0).as_matrix(), np.array([5200.0, 2400.0, 70.0]))
FIRST_TIME = 315_966_265_259_836_000
PERIOD = 100_196_000


def write_drive(folder: Path, drive: Drive, num_sweeps: int) -> list[Pair]:
    """Write `folder/kitti` and `folder/argoverse`. Returns the pairs' labels, in the files' axes, without targets."""
    import pyarrow as pa
    from pyarrow import feather

    kitti = folder / "kitti"
    log = folder / "argoverse"
    pairs = []
    (kitti / "velodyne").mkdir(parents=True)
    (log / "sensors" / "lidar").mkdir(parents=True)
    times = FIRST_TIME + PERIOD * np.arange(num_sweeps)
    for index, stamp in enumerate(times):
        sweep = drive.sweep(index)
        pairs.append(pair := drive.labelled(sweep, sweep.points[:0], index).turned(TO_FILE_AXES))
        np.pad(pair.source, [(0, 0), (0, 1)]).tofile(kitti / "velodyne" / f"{index:06}.bin")
        columns = dict(zip("xyz", pair.source.astype(np.float16).T, strict=True))
        feather.write_feather(pa.table(columns), log / "sensors" / "lidar" / f"{stamp}.feather")

    poses = np.stack([in_other_axes(drive.sensor_to_world(index), TO_FILE_AXES) for index in range(num_sweeps)])
    of_camera = LIDAR_TO_CAMERA @ np.linalg.inv(poses[0]) @ poses @ np.linalg.inv(LIDAR_TO_CAMERA)
    np.savetxt(kitti / "poses.txt", of_camera[:, :3].reshape(-1, 12), "%.9e")
    lines = {"P0": np.eye(4), "Tr": LIDAR_TO_CAMERA}
    (kitti / "calib.txt").write_text("".join(f"{k}: {' '.join(map(str, x[:3].flat))}\n" for k, x in lines.items()))
    np.savetxt(kitti / "times.txt", np.arange(num_sweeps) / 10)
    rows = np.hstack([Rotation.from_matrix((poses := CITY @ poses)[:, :3, :3]).as_quat(), poses[:, :3, 3]])
    columns = dict(zip(("qx", "qy", "qz", "qw", "tx_m", "ty_m", "tz_m"), rows.T, strict=True))
    feather.write_feather(pa.table({"timestamp_ns": times, **columns}), log / "city_SE3_egovehicle.feather")
    return pairs[:-1]


def errors(predictions: Path, pairs: list[Pair]) -> tuple[float, float]:
    """The mean errors of all still points and of all moving ones."""
    files = sorted(predictions.glob("*.npy"))
    each = [np.linalg.norm(np.load(file) - pair.flow, axis=1) for file, pair in zip(files, pairs, strict=True)]
    gaps = np.concatenate(each)
    moving = np.concatenate([np.asarray(pair.moving) for pair in pairs])
    return float(gaps[~moving].mean()), float(gaps[moving].mean())
