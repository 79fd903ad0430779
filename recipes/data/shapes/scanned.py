"""A user's scan, ready to be fitted: without its stray points, thinned, and in the unit sphere."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from common.console import log
from common.errors import UserError, reading
from common.metrics import Surface
from common.spec import Settings
from recipes.data.clouds import read_geometry, require_volume
from recipes.data.meshes import Frame, sample_surface
from recipes.data.shapes.observations import Observations, bounds, is_sample_file, outward_normals, what_sides_tell
from recipes.data.shapes.solids import Solid
from recipes.data.shapes.strays import find_strays
from recipes.models.scans.registration import Poses, free_axes
from recipes.models.scans.thinning import evenly_first

MAX_POINTS = 80_000
"""A larger scan is thinned to this many, where it is densest."""
MESH_POINTS, MIN_POINTS_ALONE = 30_000, 100

Meshes = Literal["open", "closed"] | None
"""Whether a mesh counts as a scan: all its faces, those that can be seen from outside, or not at all."""


class ScanSpec(Settings):
    """What `predict` does with a cloud."""

    method: Literal["robust", "original"] = "robust"
    """robust uses the keys below. original is the paper's way: it trusts every point, and turns nothing."""
    drop_strays: bool = True
    """Leave out lone points, haze and clumps that lie apart."""
    detail: bool = True
    """Follow the points beyond what the model can express, and leave the model the holes."""

    def require_turning(self, align: bool) -> None:
        if align and self.method == "original":
            raise UserError(
                "The model learnt from shapes that align has turned, and scan.method=original would not turn the "
                "input. Set scan.method=robust, or normalized=true if it lies as those do."
            )


def with_scan_method(stored: dict[str, Any], as_original: bool) -> dict[str, Any]:
    """Releases before 0.3 told the method from other keys, which are `as_original` if it was the original's."""
    scan = stored.get("scan") or {}
    if scan.get("method", "auto") != "auto":
        return stored
    as_original = bool(stored.get("normalized")) or (as_original and not stored.get("align"))
    return stored | {"scan": scan | {"method": "original" if as_original else "robust"}}


class PosedScanSpec(ScanSpec):
    """What `predict` does with a cloud."""

    rotation: bool = True
    """Search for the scan's rotation. If false, it is turned like the training shapes."""
    position: bool = True
    """Search for its position. If false, the middle of its box is that of the shape."""
    scale: bool = True
    """Search for its scale. If false, it reaches as far as the whole shape."""
    starts: int = Field(default=8000, ge=1, le=1_000_000)
    """Poses that the search begins with. A small fragment may need more."""

    @property
    def free(self) -> Tensor:
        return free_axes(self.rotation, self.position, self.scale)


@dataclass
class Scan(Surface):
    """The points are in random order, and the normals face outward."""

    frame: Frame = field(default_factory=Frame)
    """From the file's own units to those of the points."""
    eye: np.ndarray | None = None
    """Where the sensor was."""
    num_read: int = 0
    num_strays: int = 0

    @classmethod
    def of_rows(cls, rows: np.ndarray, frame: Frame) -> "Scan":
        """Of points with distances, those on the surface or, if there are next to none, those nearest to it."""
        rows = np.random.default_rng(0).permutation(rows)
        heights = np.abs(rows[:, 3:]).max(axis=1)
        on_surface = np.sum(heights == 0) >= 4
        near = heights <= (0 if on_surface else np.sort(heights)[: max(4, min(2000, len(rows) // 20))][-1])
        return cls(rows[near, :3].astype(np.float64), None, frame, num_read=int(near.sum()))

    @classmethod
    def of_observations(cls, seen: Observations) -> "Scan":
        return cls.of_rows(np.vstack(seen.groups), seen.frame)

    def moved(self, frame: Frame) -> "Scan":
        return replace(
            self,
            points=frame.normalize(self.points),
            normals=None if self.normals is None else frame.turn(self.normals),
            frame=self.frame.then(frame),
            eye=None if self.eye is None else frame.normalize(self.eye),
        )

    def taken_to(self, frame: Frame) -> "Scan":
        """In another frame of the file's own units."""
        return replace(self.moved(self.frame.undone().then(frame)), frame=frame)

    def placed(self, pose: Poses) -> "Scan":
        """By the first of these poses."""
        left, _, right = np.linalg.svd(pose.rotation[0].double().numpy())  # Exactly a rotation, in doubles too.
        rotation, scale = left @ right, pose.scale[0].item()
        return self.moved(Frame(pose.shift[0].numpy() @ rotation / scale, scale, rotation))

    def rows(self) -> Tensor:
        """[N, 5] x, y, z, lowest and highest distance. Any first few are spread evenly, and most are on the surface."""
        random, first = np.random.default_rng(0), evenly_first(self.points, 0.05)[:2000]
        cloud = Surface(self.points[first], None if self.normals is None else self.normals[first])
        groups = [bounds(cloud.points, 0, 0)]
        groups += [random.permutation(rows)[: len(first) // 4] for rows in what_sides_tell(cloud, self.eye, random)]
        turns = np.concatenate([np.arange(len(rows)) / len(rows) for rows in groups])
        return torch.from_numpy(np.vstack(groups)[np.argsort(turns, kind="stable")]).float()


def require_scan(path: Path, spec: ScanSpec, viewpoint: tuple[float, ...] | None) -> Scan:
    """For a mesh without a prior."""
    scan = read_scan(path, spec, "open", viewpoint)
    if scan is None or len(scan.points) < MIN_POINTS_ALONE:
        found = "signed distances" if scan is None else f"only {len(scan.points)} points"
        raise UserError(f"{path} has {found}. Without a trained model, give a cloud of {MIN_POINTS_ALONE} or more.")
    return scan


def read_scan(
    path: Path, spec: ScanSpec, meshes: Meshes, viewpoint: tuple[float, ...] | None = None, within: float | None = None
) -> Scan | None:
    """None for a sample file, and for a mesh unless `meshes` of some kind count as scans.

    A scan that is `normalized` already is not moved or scaled, and must lie `within` so much of the origin.
    """
    if is_sample_file(path):
        return None
    geometry, random = read_geometry(path), np.random.default_rng(0)
    if isinstance(geometry, Surface):
        require_volume(path, geometry.points)
        num_read, order = len(geometry.points), np.lexsort(geometry.points.T)  # So the file's order does not matter.
        order = order[np.append(True, np.diff(geometry.points[order], axis=0).any(axis=1))]
        strays = find_strays(geometry.points[order]) if spec.drop_strays else np.zeros(len(order), bool)
        kept, num_strays = random.permutation(order[~strays]), int(strays.sum())
        if num_strays:
            message = f"{path}: {num_strays:,} of its {num_read:,} points are left out as strays."
            log.info(message, extra={"every_process": True})
    elif meshes is None:
        return None
    else:
        num_read, num_strays, kept, sphere = MESH_POINTS, 0, np.arange(MESH_POINTS), Frame.around(geometry.vertices)
        with reading(path, "a mesh"):
            mesh = sphere.normalize(geometry.vertices), geometry.faces
            if meshes == "open":
                geometry = sample_surface(*mesh, MESH_POINTS, random)
            else:
                geometry = Solid.of_any_mesh(*mesh).surface(MESH_POINTS, random)
        geometry.points = sphere.restore(geometry.points)
    require_volume(path, geometry.points[kept])
    if within and (reach := np.abs(geometry.points[kept]).max()) > within:
        raise UserError(f"{path} reaches {reach:.3g} from the origin, so it is not `normalized`. Unset that.")
    frame = Frame() if within else Frame.around(geometry.points[kept])
    if len(kept) > MAX_POINTS:
        kept = random.permutation(kept[evenly_first(frame.normalize(geometry.points[kept]), 0.05)[:MAX_POINTS]])
    cloud = Surface(
        frame.normalize(geometry.points[kept]), None if geometry.normals is None else geometry.normals[kept]
    )
    eye = None if viewpoint is None else frame.normalize(np.array(viewpoint))
    return Scan(cloud.points, outward_normals(cloud, eye), frame, eye, num_read, num_strays)
