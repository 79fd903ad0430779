"""The files of a whole drive: its trajectory, its tracks and its map, in the first sweep's frame, axes and units."""

# Axes: T sweeps, K objects of a sweep, M points of the map.

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from common.files import atomic
from recipes.io.ply import write_ply
from recipes.models.flow.motions import homogeneous, transform

NAMES = "poses.txt", "poses.tum", "tracks.csv", "map.ply"
TRACK_COLUMNS = "sweep,time,track_id,points,x,y,z,length,width,height,yaw,vx,vy,vz"


class DriveFiles:
    def __init__(self, folder: Path, to_file: np.ndarray) -> None:
        """`to_file` leads from the model's coordinates to the files'."""
        self.paths = [folder / name for name in NAMES]
        self.to_file = to_file

    def write_poses(self, poses: np.ndarray, times: np.ndarray) -> None:
        """[T, 4, 4] from each sweep's frame to the first one's, in KITTI's form and in TUM's."""
        from scipy.spatial.transform import Rotation

        poses = self.to_file @ poses @ np.linalg.inv(self.to_file)
        with atomic(self.paths[0]) as file:
            np.savetxt(file, poses[:, :3].reshape(-1, 12), "%.16g")
        with atomic(self.paths[1]) as file:
            rows = np.column_stack([times, poses[:, :3, 3], Rotation.from_matrix(poses[:, :3, :3]).as_quat()])
            np.savetxt(file, rows, ["%.6f"] + ["%.16g"] * 7)

    def write_tracks(self, boxes: Iterable[np.ndarray], times: np.ndarray) -> None:
        """Each sweep's [K, 14] boxes, as `scene.boxes_of` has them, in the first sweep's frame."""
        turn = homogeneous(self.to_file[:3, :3])
        unit = np.linalg.norm(self.to_file[:3, 0])
        with atomic(self.paths[2]) as file:
            file.write(f"{TRACK_COLUMNS}\n".encode())
            for index, rows in enumerate(boxes):
                when = np.tile([index, times[index]], (len(rows), 1))
                yaws = np.arctan2(rows[:, 8], rows[:, 10])
                columns = when, rows[:, :2], transform(rows[:, 5:8], self.to_file), unit * rows[:, 2:5], yaws
                table = np.column_stack([*columns, transform(rows[:, 11:], turn)])
                np.savetxt(file, table, ["%d", "%.6f", "%d", "%d"] + ["%.3f"] * 10, ",")

    def write_map(self, points: np.ndarray) -> None:
        write_ply(self.paths[3], transform(points, self.to_file))
