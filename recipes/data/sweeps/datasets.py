"""The data sets of HPLFlowNet and DCA-SRSFE in their own layouts: which pairs each has, and how one is read."""

from pathlib import Path, PureWindowsPath
from typing import Literal

import numpy as np
from pydantic import Field, PositiveInt

from common.console import log
from common.errors import UserError, reading, some
from common.files import visible_files
from common.spec import Settings
from recipes.data.splits import MAX_SPLIT_BYTES, name_inside
from recipes.data.sweeps.pairs import MAX_POINTS, TO_MODEL_AXES
from recipes.io.arrays import Archive
from recipes.io.clouds import points_of, read_rows
from recipes.io.paths import any_case
from recipes.io.text import text_of
from recipes.models.flow.pair import Pair

Dataset = Literal["flyingthings", "kitti", "gtasf", "waymo", "lyft"]

FOLDERS: dict[Dataset, str] = {
    "flyingthings": "FlyingThings3D_subset_processed_35m",
    "kitti": "KITTI_processed_occ_final",
    "gtasf": "GTA-SF",
    "waymo": "waymo",
    "lyft": "Lyft",
}
LIDAR = ("gtasf", "waymo", "lyft")
LIDAR_RANGE = 60
LIDAR_HALF_WIDTH = 50
KITTI_GROUND = -1.4
KITTI_WITHOUT_RECORDING = {
    *(0, 1, 4, 5, 6, 82, 87, 156),
    *(
        scene
        for first, last in ((99, 104), (133, 140), (151, 154), (165, 167), (170, 198))
        for scene in range(first, last + 1)
    ),
}
KITTI_CAMERAS = {
    170: (718.856, 607.1928, 185.2157, 45.38225, -0.1130887, 0.003779761),
    157: (718.3351, 600.3891, 181.5122, 44.50382, -0.5951107, 0.002616315),
    155: (707.0493, 604.0814, 180.5066, 45.75831, -0.3454157, 0.004981016),
    0: (721.5377, 609.5593, 172.854, 44.85728, 0.2163791, 0.002745884),
}
"""By the first scene that has each."""
FLYINGTHINGS_CAMERA = (1050.0, 479.5, 269.5, 0.0, 0.0, 0.0)
WAYMO_BROKEN = "segment-14383152291533557785_"


class DatasetSpec(Settings):
    """What the originals do to their data sets without saying so."""

    flyingthings_stride: PositiveInt = 1
    """Use every n-th pair. The originals use every fourth unless `full` is set."""
    kitti_reversed: bool = False
    """Predict from pc2 to pc1, as DCA-SRSFE does. Such scores do not compare with published ones."""
    kitti_ground: bool = False
    """Keep the points more than 1.4 m below the camera."""
    gtasf_sequences: tuple[str, ...] = ("00", "01")
    """The sequences to train on. The others are held out."""
    waymo_share: float = Field(default=1.0, gt=0, le=1)
    """Use this first share of each split's pairs. DCA-SRSFE uses half."""


def list_pairs(dataset: Dataset, root: Path, split: str, spec: DatasetSpec) -> list[Path]:
    """The folders or files of the `train` or `val` pairs under a data set's own folder."""
    match dataset:
        case "flyingthings":
            return _folders(root / split)[:: spec.flyingthings_stride]
        case "kitti":
            return [x for x in _folders(root) if _scene(x) not in KITTI_WITHOUT_RECORDING] if split == "val" else []
        case "gtasf":
            chosen = {name.zfill(2) for name in spec.gtasf_sequences}
            files = visible_files(root, (".npz",))
            return [file for file in files if (file.parent.name in chosen) == (split == "train")]
        case "lyft":
            return visible_files(root / "lyft_scene_flow" / "trainval" / split, (".npz",))
    files = [file for folder in _waymo_segments(root, split) for file in visible_files(folder, (".npz",))]
    return files[: int(len(files) * spec.waymo_share)]


def read(dataset: Dataset, path: Path, spec: DatasetSpec) -> Pair:
    """A pair in the model's axes, cropped as the original crops it."""
    if dataset in LIDAR:
        with reading(path, f"a pair of {FOLDERS[dataset]}"), Archive(path, MAX_POINTS) as arrays:
            return _read_lidar(dataset, arrays)
    files = [any_case(path, f"pc{k}.npy") for k in (1, 2)][:: -1 if dataset == "kitti" and spec.kitti_reversed else 1]
    source, target = (read_rows(file, MAX_POINTS).astype(np.float32) for file in files)
    if len(source) != len(target):
        raise UserError(f"{some(files)} have {len(source)} and {len(target)} rows. Row by row, they must be one point.")
    if dataset == "flyingthings":
        return Pair(source, target, target - source, None, True, FLYINGTHINGS_CAMERA).turned(np.diag([-1, 1, -1]))
    camera = next(camera for first, camera in KITTI_CAMERAS.items() if _scene(path) >= first)
    kept = spec.kitti_ground | (source[:, 1] >= KITTI_GROUND) | (target[:, 1] >= KITTI_GROUND)
    return Pair(source, target, target - source, None, True, camera, spec.kitti_ground).rows(kept, kept)


def _read_lidar(dataset: Dataset, arrays: np.lib.npyio.NpzFile) -> Pair:
    order = ("pc1", "pc2", "flow") if dataset == "gtasf" else ("pc2", "pc1", "flow")
    source, target, flow = (points_of(arrays[name]) for name in order)
    if len(flow) != len(source):
        raise ValueError(f"{order[0]} has {len(source)} rows and flow has {len(flow)}")
    if dataset == "waymo":  # Its flow is a velocity in the world, and its clouds are a tenth of a second apart.
        then = arrays["pose1"]
        now = arrays["pose2"]
        flow = ((source - 0.1 * flow) @ np.linalg.inv(now[:3, :3]) + now[:3, 3] - then[:3, 3]) @ then[:3, :3] - source
    kept = []
    for index, cloud in enumerate((source, target)):
        x, y, z = cloud.T
        inside = (np.square(cloud).sum(axis=1) < LIDAR_RANGE**2) & (
            np.abs(x if dataset == "lyft" else y) < LIDAR_HALF_WIDTH
        )
        if dataset == "gtasf":
            inside &= arrays[f"is_ground{index}"].reshape(len(cloud)) == 0
        kept.append(inside & (x > np.abs(y)) & (z > 0.3) if dataset == "waymo" else inside)
    axes = np.diag([-1, 1, -1]) @ TO_MODEL_AXES["z"] if dataset == "lyft" else TO_MODEL_AXES["z"]
    return Pair(source, target, flow).rows(*kept).turned(axes)


def _waymo_segments(root: Path, split: str) -> list[Path]:
    lists = [root / "ImageSets" / f"{name}.txt" for name in (["train"] if split == "train" else ["valid", "val"])]
    listing = next(filter(Path.is_file, lists), lists[0])
    with reading(listing, "a list of Waymo's segments", MAX_SPLIT_BYTES):
        names = (PureWindowsPath(path).name for path in text_of(listing.read_bytes()).split())
        segments = [name_inside(name.removesuffix(".tfrecord")) for name in names]
    folders = [root / "scene_flow_data_npz" / name for name in segments if not name.startswith(WAYMO_BROKEN)]
    if absent := [folder.name for folder in folders if not folder.is_dir()]:
        log.info(f"{listing} names {len(absent)} segments that are not there and are left out: {some(absent, 3)}.")
    return folders


def _folders(root: Path) -> list[Path]:
    return sorted({file.parent for file in visible_files(root, ("pc1.npy", "pc2.npy"))})


def _scene(folder: Path) -> int:
    if not folder.name.isdecimal():
        raise UserError(
            f"{folder}: KITTI's pairs are named by their scene's number, which tells the camera. Rename it."
        )
    return int(folder.name)
