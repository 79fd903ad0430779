"""Cameras and their rays. docs/captures.md states the conventions."""

# Axes: V views, R rays.

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from recipes.io.images import MAX_PIXELS, Orientation
from recipes.models.lenses import COEFFICIENTS, Lens
from recipes.models.radiance.rendering import Rays, split_in_float32
from recipes.models.splats.formulas import Viewpoint
from recipes.models.transfers import send

OPENCV_AXES = np.diag([1.0, -1.0, -1.0, 1.0])
"""Multiplied from the right, it turns a pose in OpenCV's camera axes into ours, and back."""
PINHOLE = Lens()


@dataclass(frozen=True, eq=False)
class Camera:
    """Making one checks it, and raises ValueError."""

    camera_to_world: np.ndarray
    """[3, 4]. The camera's x is right and y up, and it looks along −z."""
    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    lens: Lens = PINHOLE

    def __post_init__(self) -> None:
        if not np.isfinite(self.camera_to_world).all():
            raise ValueError("its pose is not finite")
        scales = np.linalg.svd(self.camera_to_world[:, :3], compute_uv=False)
        if scales[-1] <= 1e-3 * scales[0]:
            raise ValueError("its pose is singular")
        coefficients = [x for part in COEFFICIENTS for x in getattr(self.lens, part)]
        if not (np.isfinite([self.fx, self.fy, self.cx, self.cy, *coefficients]).all() and self.fx and self.fy):
            raise ValueError("a focal length is zero, or an intrinsic is not finite")
        if min(self.width, self.height) < 1 or self.width * self.height > MAX_PIXELS:
            raise ValueError(f"its size is {self.width}×{self.height}, and must be of 1 to {MAX_PIXELS:,} pixels")

    @classmethod
    def all_around(cls, camera_to_world: np.ndarray, width: int, height: int) -> "Camera":
        """That of an equirectangular panorama."""
        pinhole = width / (2 * math.pi), height / math.pi, width / 2, height / 2
        return cls(camera_to_world, width, height, *pinhole, Lens("equirectangular"))

    @property
    def intrinsics(self) -> tuple[int, int, float, float, float, float, Lens]:
        """All but the pose."""
        return self.width, self.height, self.fx, self.fy, self.cx, self.cy, self.lens

    @property
    def position(self) -> np.ndarray:
        return self.camera_to_world[:, 3]

    @property
    def forward(self) -> np.ndarray:
        return -self.camera_to_world[:, 2]

    def from_opencv(self) -> "Camera":
        """For a pose that has OpenCV's axes."""
        return replace(self, camera_to_world=self.camera_to_world @ OPENCV_AXES)

    def relative_to(self, origin: Sequence[float]) -> "Camera":
        """The same camera in the frame that has its zero at `origin`."""
        return replace(self, camera_to_world=self.camera_to_world - np.outer(origin, [0, 0, 0, 1]))

    def resized(self, width: int, height: int) -> "Camera":
        """The same view in another number of pixels."""
        x, y = width / self.width, height / self.height
        return replace(self, width=width, height=height, fx=self.fx * x, fy=self.fy * y, cx=self.cx * x, cy=self.cy * y)

    def reduced(self, factor: int) -> "Camera":
        """For an image whose blocks of factor² pixels are averaged. What is left at the right and bottom is cut off."""
        width = max(1, self.width // factor)
        height = max(1, self.height // factor)
        return replace(self, width=width * factor, height=height * factor).resized(width, height)

    def turned(self) -> "Camera":
        """For an image that is turned a quarter anticlockwise."""
        right, up, back, position = self.camera_to_world.T
        return replace(
            self,
            camera_to_world=np.stack([-up, right, back, position], axis=1),
            width=self.height,
            height=self.width,
            fx=self.fy,
            fy=self.fx,
            cx=self.cy,
            cy=self.width - self.cx,
            lens=self.lens.turned(),
        )

    def oriented(self, orientation: Orientation) -> "Camera":
        """The camera with which each pixel of `orientation.of_image` keeps its ray."""
        camera = self.mirrored() if orientation.mirrored else self
        for _ in range(orientation.turns):
            camera = camera.turned()
        return camera

    def mirrored(self) -> "Camera":
        """For an image whose left and right are swapped."""
        pose = self.camera_to_world * [-1, 1, 1, 1]
        return replace(self, camera_to_world=pose, cx=self.width - self.cx, lens=self.lens.mirrored())

    def viewpoint(self, origin: Sequence[float], near: float, pixel_center: float = 0.5) -> Viewpoint:
        """For splats whose positions count from `origin`."""
        turn = np.linalg.inv(self.camera_to_world[:, :3]) * [[1], [-1], [-1]]
        shift = 0.5 - pixel_center
        pinhole = (self.fx, self.fy, self.cx + shift, self.cy + shift)
        size = self.width, self.height
        field = _field_of_view(*size, *pinhole, self.lens)
        angle = math.pi if self.lens.is_usual else _widest_angle(*size, *pinhole, self.lens)
        return Viewpoint(turn, self.position - origin, *size, pinhole, self.lens, field, angle, near)

    def project(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """For [P, 3] points: [P] pixels that show them, counted row by row, or −1; and [P] depths along the rays."""
        column, row, depth, seen = self.locate(points)
        return torch.where(seen, row.long() * self.width + column.long(), -1), depth

    def rays(self) -> Rays:
        """Through the middle of each pixel, row by row."""
        pixels = torch.arange(self.width * self.height)
        return Cameras([self], 0.5).rays(torch.zeros_like(pixels), pixels)

    def locate(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For [P, 3] points: their columns and rows as fractions, their depths, and whether they are in view."""
        world_to_camera = send(np.linalg.inv(self.camera_to_world[:, :3]) * [[1], [-1], [-1]], points)
        x, y, z = world_to_camera @ (points - send(self.position, points)).T
        u, v = self.lens.project(x, y, z)
        column = self.fx * u + self.cx
        row = self.fy * v + self.cy
        distance = (x * x + y * y + z * z).sqrt()
        seen = z > distance * math.cos(_widest_angle(*self.intrinsics))
        seen &= (column >= 0) & (column < self.width) & (row >= 0) & (row < self.height)
        return column, row, distance if self.lens.is_wide else z, seen


class Cameras:
    """Several cameras, from which rays are made when they are needed."""

    def __init__(self, cameras: Sequence[Camera], pixel_center: float, device: torch.device | str = "cpu") -> None:
        """The ray of column i and row j goes through (i + `pixel_center`, j + `pixel_center`)."""
        self.pixel_center = pixel_center
        poses, remainders = split_in_float32(np.stack([x.camera_to_world for x in cameras]))
        self.poses = torch.tensor(poses, device=device)
        self._remainders = torch.tensor(remainders[..., 3], device=device)
        self._pinholes = torch.tensor([[x.fx, x.fy, x.cx, x.cy] for x in cameras], dtype=torch.float32, device=device)
        self.widths = torch.tensor([x.width for x in cameras], device=device)
        self.heights = torch.tensor([x.height for x in cameras], device=device)
        self._projections = [x.lens.projection for x in cameras]
        self._coefficients = {  # Each is [number of coefficients, V].
            part: self._pinholes.new_tensor([*zip_longest(*(getattr(x.lens, part) for x in cameras), fillvalue=0)])
            for part in COEFFICIENTS
        }

    def rays(self, views: Tensor, pixels: Tensor) -> Rays:
        """The rays of [R] pixels, counted row by row, of [R] views."""
        return self.turned(views, self.own_directions(views, pixels))

    def turned(self, views: Tensor, own_directions: Tensor) -> Rays:
        """The rays of [R] views that have [R, 3] directions along their camera's own axes."""
        poses = self.poses.index_select(0, views)
        directions = (poses[..., :3] * own_directions[:, None]).sum(dim=2)
        return Rays(poses[..., 3], directions, self._remainders.index_select(0, views))

    def own_directions(self, views: Tensor, pixels: Tensor) -> Tensor:
        fx, fy, cx, cy = self._pinholes[views].T
        widths = self.widths[views]
        u = (pixels % widths + self.pixel_center - cx) / fx
        v = (pixels // widths + self.pixel_center - cy) / fy
        directions = u.new_empty(len(u), 3)
        for projection in (projections := set(self._projections)):
            own: Tensor | slice = slice(None)
            if len(projections) > 1:
                own = views.new_tensor([x == projection for x in self._projections], dtype=torch.bool)[views]
            parts = {part: [row[views[own]] for row in table] for part, table in self._coefficients.items()}
            directions[own] = Lens(projection, **parts).unproject(u[own], v[own])
        return directions * send([1, -1, -1], directions)


@lru_cache(maxsize=4096)
def _field_of_view(
    width: int, height: int, fx: float, fy: float, cx: float, cy: float, lens: Lens
) -> tuple[float, ...]:
    """As `Viewpoint.field`, from the corners and the middles of the sides."""
    columns, rows = (torch.tensor([0, side // 2, side - 1]) + 0.5 for side in (width, height))
    x, y, _ = lens.unproject(*torch.cartesian_prod((columns - cx) / fx, (rows - cy) / fy).T).T
    return tuple(float(limit) for limit in (x.min(), x.max(), y.min(), y.max(), x.hypot(y).max().clamp(min=1e-3)))


@lru_cache(maxsize=4096)
def _widest_angle(width: int, height: int, fx: float, fy: float, cx: float, cy: float, lens: Lens) -> float:
    """Between the axis and any direction that the image shows. A lens is trusted no further."""
    shares = torch.linspace(0, 1, 65, dtype=torch.float64)
    u, v = torch.cartesian_prod((shares * width - cx) / fx, (shares * height - cy) / fy).T
    x, y, z = lens.unproject(u, v).T
    back_u, back_v = lens.project(x, y, z)
    is_shown = torch.hypot(fx * (back_u - u), fy * (back_v - v)) < 0.5  # The corners around a circle may not be.
    return float((torch.atan2(x.hypot(y), z) * is_shown).nan_to_num().max())


def spread(count: int, most: int | None) -> list[int]:
    """At most `most` of `range(count)`, evenly spaced."""
    return np.linspace(0, count - 1, min(count, most or count)).round().astype(int).tolist()
