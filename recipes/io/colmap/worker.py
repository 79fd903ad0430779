"""The only program that imports pycolmap. It and torch each bring an OpenMP runtime, and the two abort on macOS.

So nothing here may import torch. It does the job in `job.json` of the folder that it is given, and writes
`answer.json` there, and its progress in `progress.jsonl`. Its second argument is the id of its parent.
"""

import json
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from common.errors import UserError, reading
from common.files import atomic
from common.workers import end_with_parent
from recipes.io.colmap.files import read_model
from recipes.io.colmap.stages import Stages

Posed = dict[str, Any]
"""A photo's `name`, [4, 4] `camera_to_world` in OpenCV's axes, `depths`, `model`, `params`, `width` and `height`."""
Described = dict[str, Any]
"""A model's `photos`, and the NPZ file of its `points`, from above the job's folder. That has `positions`, `colors`,
and the indices of the points that each photo observed: `counts` of them, one photo after another, in `seen`."""


def read(pycolmap: ModuleType, work: Path, listings: list[str]) -> list[Described | str]:
    """For each `cameras.bin` or `cameras.txt`, its model or why it cannot be read."""
    models: list[Described | str] = []
    for index, listing in enumerate(map(Path, listings)):
        try:
            with reading(listing, "a COLMAP model, with `images` and `points3D` beside it"):
                models.append(describe(read_model(pycolmap, listing), work / f"points-{index}.npz"))
        except UserError as error:
            models.append(str(error))
    return models


def reconstruct(
    pycolmap: ModuleType,
    work: Path,
    names: list[str],
    pairs: list[list[int]],
    num_similar: int,
    one_camera: bool,
    sift: dict[str, int],
    threads: int,
) -> dict[str, Any]:
    """The `model` of the photos in `work/photos`, or None; and the `inliers` of the pairs that match.

    Besides the `pairs`, each photo is matched with the `num_similar` that look most like it.
    """

    def tell(title: str, done: int, total: int) -> None:
        with (work / "progress.jsonl").open("a") as file:
            print(json.dumps([title, done, total]), file=file)

    stages = Stages(pycolmap, work, names, threads, tell)
    stages.extract(one_camera, sift)
    similar = stages.similar(num_similar) if num_similar else set()
    stages.match(sorted(similar | {(first, second) for first, second in pairs}))
    model = stages.map()
    return {"model": None if model is None else describe(model, work / "points.npz"), "inliers": stages.inliers()}


def describe(model: Any, file: Path) -> Described:
    """Writes the points to `file`. An observation counts if its point has a track: users filter or replace clouds."""
    rows = np.fromiter(
        ((key, point.xyz, point.color, point.track.length()) for key, point in model.points3D.items()),
        [("id", "u8"), ("position", "f8", 3), ("color", "u1", 3), ("track", "u4")],
    )
    rows = rows[rows["id"].argsort()]
    known = rows["id"].copy()
    photos = []
    seen = [np.empty(0, np.int64)]
    for image in sorted((image for image in model.images.values() if image.has_pose), key=lambda image: image.name):
        pose = np.linalg.inv(np.vstack([image.cam_from_world().matrix(), [0, 0, 0, 1]]))
        camera = image.camera
        ids = np.array([x.point3D_id for x in image.get_observation_points2D()], np.uint64)
        indices = known.searchsorted(ids)
        indices = indices[indices < len(known)]
        indices = indices[np.isin(known[indices], ids) & (rows["track"][indices] > 0)]
        seen.append(np.unique(indices))
        depths = (rows["position"][indices] - pose[:3, 3]) @ pose[:3, 2].copy()
        photos.append(
            {
                "name": image.name,
                "camera_to_world": pose.tolist(),
                "depths": np.percentile(depths[depths > 0], [1, 50, 99]).tolist() if (depths > 0).any() else [],
                "model": camera.model.name,
                "params": dict(zip(camera.params_info.split(", "), camera.params.tolist(), strict=False)),
                "width": camera.width,
                "height": camera.height,
            }
        )
    counts = np.array([len(x) for x in seen[1:]], np.int64)
    with atomic(file) as stream:
        np.savez(stream, positions=rows["position"], colors=rows["color"], seen=np.concatenate(seen), counts=counts)
    return {"photos": photos, "points": f"{file.parent.name}/{file.name}"}


def main() -> None:
    end_with_parent(int(sys.argv[2]))
    import pycolmap

    pycolmap.logging.minloglevel = int(pycolmap.logging.FATAL)
    work = Path(sys.argv[1])
    job = json.loads((work / "job.json").read_bytes())
    answer = (read if "listings" in job else reconstruct)(pycolmap, work, **job)
    (work / "answer.json").write_text(json.dumps(answer))


if __name__ == "__main__":
    main()
