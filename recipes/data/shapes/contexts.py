"""A user's cloud or mesh as the context of a few-shot task."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from common.console import log
from common.errors import UserError, reading
from recipes.data.shapes.prepared import draw_samples
from recipes.data.shapes.scanned import Scan
from recipes.data.shapes.tasks import TaskSpec, frame_of
from recipes.io.clouds import read_geometry, require_volume
from recipes.io.records import Surface
from recipes.models.geometry import Frame
from recipes.models.solids import Solid


def context_of(scan: Scan, spec: TaskSpec, max_points: int, normalized: bool) -> tuple[Tensor, Frame]:
    """[P, 4] rows of a scan in the model's frame, and the frame that took them there from the scan's."""
    frame = Frame() if normalized else frame_of(spec, scan.points)
    if spec.context == "dense":
        log.info("This model learnt from dense samples, and is given points on the surface alone.")
    return torch.from_numpy(np.pad(frame.normalize(scan.points[:max_points]), ((0, 0), (0, 1)))).float(), frame


def read_context(path: Path, spec: TaskSpec, max_points: int, normalized: bool) -> tuple[Tensor, Frame]:
    """[P, 4] rows in the model's frame, in random order, and the frame that took them there from the file's units."""
    geometry = read_geometry(path)
    random = np.random.default_rng(0)
    if isinstance(geometry, Surface):
        points = np.unique(geometry.points, axis=0)  # Sorted, so that the file's order does not matter.
        require_volume(path, points)
        rows = np.pad(points[random.permutation(len(points))[:max_points]], ((0, 0), (0, 1)))
        if spec.context == "dense":
            log.info(f"{path} is a cloud, and this model learnt from dense samples. Give it a mesh for its best.")
    else:
        points = geometry.vertices
        sphere = Frame.around(geometry.vertices)
        require_volume(path, points)
        with reading(path, "a mesh"):
            solid = Solid.of_any_mesh(sphere.normalize(points), geometry.faces)
            if spec.context == "dense":
                rows = draw_samples(solid, max_points, random)
            else:
                rows = np.pad(solid.surface(max_points, random).points, ((0, 0), (0, 1)))
        rows = np.column_stack([sphere.restore(rows[:, :3]), rows[:, 3] / sphere.scale])
    if normalized and np.abs(points).max() > 1.5 * spec.bound:
        raise UserError(
            f"{path} reaches {np.abs(points).max():.3g} from the origin, so it is not `normalized`. Unset that."
        )
    frame = Frame() if normalized else frame_of(spec, np.array(points))
    return torch.from_numpy(np.column_stack([frame.normalize(rows[:, :3]), rows[:, 3] * frame.scale])).float(), frame
