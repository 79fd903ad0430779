"""A user's scan, ready to be fitted: without its outliers, and in the unit sphere."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from common.console import log
from common.errors import UserError, reading
from common.spec import Settings
from recipes.data.shapes.observations import Observations, bounds, is_sample_file, what_sides_tell
from recipes.io.clouds import read_geometry, require_volume
from recipes.io.records import Cloud, Surface
from recipes.models.geometry import Frame, sample_surface
from recipes.models.scans.normals import agree_with_neighbours, outward_normals
from recipes.models.scans.outliers import find_outliers
from recipes.models.scans.registration import Poses, free_axes
from recipes.models.scans.support import above_support
from recipes.models.scans.thinning import cell_means, cells_of, evenly_first, spacing_of
from recipes.models.solids import Solid

MAX_POINTS = 2_000_000
"""In a larger scan, the points that share a cell of a fine grid are merged into their mean."""
MESH_POINTS = 30_000
MIN_POINTS_ALONE = 100

Meshes = Literal["open", "closed"] | None
"""Whether a mesh counts as a scan: all its faces, those that can be seen from outside, or not at all."""


class ScanSpec(Settings):
    """What `predict` does with a cloud."""

    method: Literal["robust", "original"] = "robust"
    """robust uses the keys below. original fits a trained model as its paper does, with no outliers or alignment."""
    drop_strays: bool = True
    """Leave out lone points, haze and clumps that lie apart."""
    detail: bool = True
    """Refine the model's surface to follow the points. Where there are none, it stays as it is."""
    faces: int | None = Field(default=None, ge=100)
    """Simplify each mesh to at most this many triangles."""

    def require_turning(self, align: bool) -> None:
        if align and self.method == "original":
            raise UserError(
                "The model learnt from shapes that align has turned, and scan.method=original would not turn the "
                "input. Set scan.method=robust, or normalized=true if it lies as those do."
            )


class PosedScanSpec(ScanSpec):
    """What `predict` does with a cloud."""

    rotation: bool = True
    """Search for the scan's rotation. If false, it is oriented like the training shapes."""
    position: bool = True
    """Search for its position. If false, the middle of its box is that of the shape."""
    scale: bool = True
    """Search for its scale. If false, it is taken to span the whole shape."""
    starts: int = Field(default=8000, ge=1, le=1_000_000)
    """Poses that the search begins with. A small fragment may need more."""
    closed: bool = False
    """Without a trained model: close every hole and open side, as for printing. A model's meshes are always closed."""

    @property
    def free(self) -> Tensor:
        return free_axes(self.rotation, self.position, self.scale)


@dataclass
class Scan(Cloud):
    """The points are in random order."""

    frame: Frame = field(default_factory=Frame)
    """From the file's own units to those of the points."""
    eye: np.ndarray | None = None
    """Where the sensor was."""
    num_read: int = 0
    num_outliers: int = 0

    @classmethod
    def of_rows(cls, rows: np.ndarray, frame: Frame) -> "Scan":
        """Of points with distances, those on the surface or, if there are next to none, those nearest to it."""
        rows = np.random.default_rng(0).permutation(rows)
        heights = np.abs(rows[:, 3:]).max(axis=1)
        on_surface = np.sum(heights == 0) >= 4
        near = heights <= (0 if on_surface else np.sort(heights)[: max(4, min(2000, len(rows) // 20))][-1])
        return cls(rows[near, :3].astype(np.float64), frame=frame, num_read=int(near.sum()))

    @classmethod
    def of_observations(cls, seen: Observations) -> "Scan":
        return cls.of_rows(np.vstack(seen.groups), seen.frame)

    def moved(self, frame: Frame) -> "Scan":
        return replace(
            self,
            points=frame.normalize(self.points),
            normals=None if self.normals is None else frame.turn(self.normals),
            sensors=None if self.sensors is None else frame.normalize(self.sensors),
            frame=self.frame.then(frame),
            eye=None if self.eye is None else frame.normalize(self.eye),
        )

    def taken_to(self, frame: Frame) -> "Scan":
        """In another frame of the file's own units."""
        return replace(self.moved(self.frame.undone().then(frame)), frame=frame)

    def placed(self, pose: Poses) -> "Scan":
        """By the first of these poses."""
        left, _, right = np.linalg.svd(pose.rotation[0].double().numpy())  # Exactly a rotation, in doubles too.
        rotation = left @ right
        scale = pose.scale[0].item()
        return self.moved(Frame(pose.shift[0].numpy() @ rotation / scale, scale, rotation))

    def off_support(self, spec: ScanSpec) -> "Scan | None":
        """What stands on the scan's table or floor, in its own unit sphere. None if there is no such thing."""
        if (above := above_support(self.points)) is None or above.sum() < MIN_POINTS_ALONE:
            return None
        rest = self[above]
        outliers = find_outliers(rest.points) & spec.drop_strays
        rest = replace(rest[~outliers], num_read=len(outliers), num_outliers=int(outliers.sum()))
        log.info(
            f"{len(above) - len(outliers):,} points are left out as a table or floor.", extra={"every_process": True}
        )
        return rest.moved(Frame.around(rest.points))

    def rows(self) -> Tensor:
        """[N, 5] x, y, z, lowest and highest distance. Any first few are spread evenly, and most are on the surface."""
        random = np.random.default_rng(0)
        first = evenly_first(self.points, 0.05)[:2000]
        cloud = Surface(self.points[first], None if self.normals is None else self.normals[first])
        groups = [bounds(cloud.points, 0, 0)]
        groups += [random.permutation(rows)[: len(first) // 4] for rows in what_sides_tell(cloud, self.eye, random)]
        turns = np.concatenate([np.arange(len(rows)) / len(rows) for rows in groups])
        return torch.from_numpy(np.vstack(groups)[np.argsort(turns, kind="stable")]).float()


def require_scan(path: Path, spec: ScanSpec, viewpoint: tuple[float, ...] | None) -> Scan:
    """For a mesh without a prior. It may be flat, and of several objects. Its normals face as the file has them."""
    scan = _read(path, spec, "open", alone=True)
    if scan is None or len(scan.points) < MIN_POINTS_ALONE:
        found = "signed distances" if scan is None else f"only {len(scan.points)} points"
        raise UserError(f"{path} has {found}. Without a trained model, give a cloud of {MIN_POINTS_ALONE} or more.")
    spreads = np.linalg.svd(scan.points[:10_000] - scan.points[:10_000].mean(axis=0), compute_uv=False)
    if spreads[1] <= 1e-5 * spreads[0]:
        raise UserError(f"{path}: its points lie on one line. A surface needs width.")
    if viewpoint is not None:
        scan.sensors = np.broadcast_to(np.array(viewpoint), scan.points.shape)
    if scan.normals is not None and not agree_with_neighbours(scan.points, scan.normals):
        scan.normals = None
    return scan.moved(Frame.around(scan.points))


def read_scan(
    path: Path, spec: ScanSpec, meshes: Meshes, viewpoint: tuple[float, ...] | None = None, within: float | None = None
) -> Scan | None:
    """One object, with outward normals. None for a sample file, and for a mesh unless such `meshes` count as scans.

    A scan that is `normalized` already is not moved or scaled, and must lie `within` so much of the origin.
    """
    if (scan := _read(path, spec, meshes, alone=False)) is None:
        return None
    require_volume(path, scan.points)
    if within and (reach := np.abs(scan.points).max()) > within:
        raise UserError(f"{path} reaches {reach:.3g} from the origin, so it is not `normalized`. Unset that.")
    scan.eye = None if viewpoint is None else np.array(viewpoint)
    scan = scan.moved(Frame() if within else Frame.around(scan.points))
    return replace(scan, normals=outward_normals(scan, scan.eye))


def _read(path: Path, spec: ScanSpec, meshes: Meshes, alone: bool) -> Scan | None:
    """In the file's own units."""
    if is_sample_file(path):
        return None
    geometry = read_geometry(path)
    random = np.random.default_rng(0)
    if not isinstance(geometry, Cloud):
        if meshes is None:
            return None
        sphere = Frame.around(geometry.vertices)
        with reading(path, "a mesh"):
            mesh = sphere.normalize(geometry.vertices), geometry.faces
            if meshes == "open":
                surface = sample_surface(*mesh, MESH_POINTS, random)
            else:
                surface = Solid.of_any_mesh(*mesh).surface(MESH_POINTS, random)
        return Scan(sphere.restore(surface.points), surface.normals, num_read=MESH_POINTS)
    num_read = len(geometry.points)
    order = np.lexsort(geometry.points.T)  # So the file's order does not matter.
    order = order[np.append(True, np.diff(geometry.points[order], axis=0).any(axis=1))]
    outliers = find_outliers(geometry.points[order], alone) if spec.drop_strays else np.zeros(len(order), bool)
    if num_outliers := int(outliers.sum()):
        message = f"{path}: left out {num_outliers:,} of its {num_read:,} points as outliers."
        log.info(message, extra={"every_process": True})
    geometry = geometry[random.permutation(order[~outliers])]
    return Scan(**vars(_merged(geometry, random)), num_read=num_read, num_outliers=num_outliers)


def _merged(cloud: Cloud, random: np.random.Generator) -> Cloud:
    """At most MAX_POINTS. Sparse parts keep their points, and dense ones lose noise."""
    if len(cloud.points) <= MAX_POINTS:
        return cloud
    points = cloud.points - cloud.points[0]
    width = spacing_of(points[: MAX_POINTS // 100]) / 10
    while (excess := len((cells := cells_of(points, width))[0]) / MAX_POINTS) > 1:
        width *= 1.05 * excess**0.5
    merged = cloud[cells[0]]
    merged.points = cloud.points[0] + cell_means(points, cells[1])
    merged.colours = None if cloud.colours is None else cell_means(cloud.colours, cells[1]).round().astype(np.uint8)
    return merged[random.permutation(len(merged.points))]
