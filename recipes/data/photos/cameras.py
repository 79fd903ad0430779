"""Cameras and their rays. docs/nerf.md states the conventions."""

# Axes: V views, R rays.

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from recipes.models.radiance.rendering import Rays, split_in_float32
from recipes.models.splats.formulas import Viewpoint

MAX_PIXELS = 1 << 27
OPENCV_AXES = np.diag([1.0, -1.0, -1.0, 1.0])
"""Multiplied from the right, it turns a pose in OpenCV's camera axes into ours, and back."""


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
    radial: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)
    """k1 to k4 of OpenCV."""
    tangential: tuple[float, ...] = (0.0, 0.0)
    """p1 and p2."""
    fisheye: bool = False

    def __post_init__(self) -> None:
        if not np.isfinite(self.camera_to_world).all():
            raise ValueError("its pose is not finite")
        scales = np.linalg.svd(self.camera_to_world[:, :3], compute_uv=False)
        if scales[-1] <= 1e-3 * scales[0]:
            raise ValueError("its pose is singular")
        if not (np.isfinite(self.lens).all() and self.fx and self.fy):
            raise ValueError("a focal length is zero, or an intrinsic is not finite")
        if min(self.width, self.height) < 1 or self.width * self.height > MAX_PIXELS:
            raise ValueError(f"its size is {self.width}×{self.height}, and must be of 1 to {MAX_PIXELS:,} pixels")

    @property
    def lens(self) -> list[float]:
        return [self.fx, self.fy, self.cx, self.cy, *self.radial, *self.tangential, self.fisheye]

    @property
    def position(self) -> np.ndarray:
        return self.camera_to_world[:, 3]

    @property
    def forward(self) -> np.ndarray:
        return -self.camera_to_world[:, 2]

    def relative_to(self, origin: Sequence[float]) -> "Camera":
        """The same camera in the frame that has its zero at `origin`."""
        return replace(self, camera_to_world=self.camera_to_world - np.outer(origin, [0, 0, 0, 1]))

    def resized(self, width: int, height: int) -> "Camera":
        """The same view in another number of pixels."""
        x, y = width / self.width, height / self.height
        return replace(self, width=width, height=height, fx=self.fx * x, fy=self.fy * y, cx=self.cx * x, cy=self.cy * y)

    def reduced(self, factor: int) -> "Camera":
        """For an image whose blocks of factor² pixels are averaged. What is left at the right and bottom is cut off."""
        width, height = max(1, self.width // factor), max(1, self.height // factor)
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
            tangential=(-self.tangential[1], self.tangential[0]),
        )

    def mirrored(self) -> "Camera":
        """For an image whose left and right are swapped."""
        tangential = (self.tangential[0], -self.tangential[1])
        pose = self.camera_to_world * [-1, 1, 1, 1]
        return replace(self, camera_to_world=pose, cx=self.width - self.cx, tangential=tangential)

    def viewpoint(self, origin: Sequence[float], near: float, pixel_center: float = 0.5) -> Viewpoint:
        """For splats whose positions count from `origin`."""
        turn, shift = np.linalg.inv(self.camera_to_world[:, :3]) * [[1], [-1], [-1]], 0.5 - pixel_center
        lens = (self.fx, self.fy, self.cx + shift, self.cy + shift, *self.lens[4:])
        field = _field_of_view(self.width, self.height, lens)
        return Viewpoint(turn, self.position - origin, self.width, self.height, lens, field, near)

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
        world_to_camera = points.new_tensor(np.linalg.inv(self.camera_to_world[:, :3]) * [[1], [-1], [-1]])
        x, y, depth = world_to_camera @ (points - points.new_tensor(self.position)).T
        in_front, scale = depth > 0, 1 / depth
        if self.fisheye:
            off_axis = torch.hypot(x, y).clamp(min=1e-12)
            scale, depth = torch.atan2(off_axis, depth) / off_axis, torch.hypot(off_axis, depth)
        x, y = x * scale, y * scale
        if any(self.radial + self.tangential):
            x, y, _, slope = _distort(x, y, self.radial, self.tangential)
            in_front &= slope > 0  # Far outside the image, the polynomial folds back into it.
        column, row = self.fx * x + self.cx, self.fy * y + self.cy
        seen = in_front & (column >= 0) & (column < self.width) & (row >= 0) & (row < self.height)
        return column, row, depth, seen


class Cameras:
    """Several cameras, from which rays are made when they are needed."""

    def __init__(self, cameras: Sequence[Camera], pixel_center: float, device: torch.device | str = "cpu") -> None:
        """The ray of column i and row j goes through (i + `pixel_center`, j + `pixel_center`)."""
        self.pixel_center = pixel_center
        poses, remainders = split_in_float32(np.stack([x.camera_to_world for x in cameras]))
        self.poses = torch.tensor(poses, device=device)
        self._remainders = torch.tensor(remainders[..., 3], device=device)
        self.lenses = torch.tensor([x.lens for x in cameras], dtype=torch.float32, device=device)
        self.widths = torch.tensor([x.width for x in cameras], device=device)
        self.heights = torch.tensor([x.height for x in cameras], device=device)
        self._distorted = any(any(x.radial + x.tangential) for x in cameras)
        self._fisheye = any(x.fisheye for x in cameras)

    def rays(self, views: Tensor, pixels: Tensor) -> Rays:
        """The rays of [R] pixels, counted row by row, of [R] views."""
        return self.turned(views, self.own_directions(views, pixels))

    def turned(self, views: Tensor, own_directions: Tensor) -> Rays:
        """The rays of [R] views that have [R, 3] directions along their camera's own axes."""
        poses = self.poses.index_select(0, views)
        directions = (poses[..., :3] * own_directions[:, None]).sum(dim=2)
        return Rays(poses[..., 3], directions, self._remainders.index_select(0, views))

    def own_directions(self, views: Tensor, pixels: Tensor) -> Tensor:
        (fx, fy, cx, cy, *coefficients, fisheye), widths = self.lenses[views].T, self.widths[views]
        x, y = (pixels % widths + self.pixel_center - cx) / fx, (pixels // widths + self.pixel_center - cy) / fy
        if self._distorted:
            x, y = _undistort(x, y, coefficients[:4], coefficients[4:])
        ahead = torch.ones_like(x)
        if self._fisheye:  # There, (x, y) is as long as the angle from the axis.
            angle = torch.hypot(x, y) * fisheye
            x, y, ahead = x * torch.sinc(angle / torch.pi), y * torch.sinc(angle / torch.pi), angle.cos()
        return torch.stack([x, -y, -ahead], dim=1)


@lru_cache(maxsize=4096)
def _field_of_view(width: int, height: int, lens: tuple[float, ...]) -> tuple[float, ...]:
    """As `Viewpoint.field`, from the corners and the middles of the sides. A fisheye's ends 80° from its axis."""
    fx, fy, cx, cy = lens[:4]
    camera = Camera(np.eye(3, 4), width, height, fx, fy, cx, cy, lens[4:8], lens[8:10], bool(lens[10]))
    rim = torch.tensor([i * width + j for i in (0, height // 2, height - 1) for j in (0, width // 2, width - 1)])
    directions = Cameras([camera], 0.5).rays(torch.zeros_like(rim), rim).directions
    ahead = (-directions[:, 2]).maximum(directions[:, :2].norm(dim=1) * 0.176 * camera.fisheye)
    x, y = directions[:, 0] / ahead, -directions[:, 1] / ahead
    return tuple(float(limit) for limit in (x.min(), x.max(), y.min(), y.max(), x.hypot(y).max().clamp(min=1e-3)))


Coefficients = Sequence[float] | Sequence[Tensor]


def _distort(x: Tensor, y: Tensor, radial: Coefficients, tangential: Coefficients) -> tuple[Tensor, ...]:
    """OpenCV's distortion of ideal coordinates; and the radial part's slopes across and along the radius."""
    (k1, k2, k3, k4), (p1, p2) = radial, tangential
    r2 = x * x + y * y
    gain = 1 + r2 * (k1 + r2 * (k2 + r2 * (k3 + r2 * k4)))
    slope = 1 + r2 * (3 * k1 + r2 * (5 * k2 + r2 * (7 * k3 + r2 * (9 * k4))))
    shared = gain + 2 * (p1 * y + p2 * x)
    return x * shared + p2 * r2, y * shared + p1 * r2, gain, slope


def _undistort(seen_x: Tensor, seen_y: Tensor, radial: Coefficients, tangential: Coefficients) -> tuple[Tensor, Tensor]:
    """Newton's method, with the slopes of the radial part, which is by far the larger."""
    x, y = seen_x, seen_y
    for _ in range(6):
        now_x, now_y, across, along = _distort(x, y, radial, tangential)
        off_x, off_y, across, along = seen_x - now_x, seen_y - now_y, across.clamp(min=0.2), along.clamp(min=0.2)
        outward = (off_x * x + off_y * y) / (x * x + y * y + 1e-12) * (1 / along - 1 / across)
        x, y = x + off_x / across + outward * x, y + off_y / across + outward * y
    return x, y
