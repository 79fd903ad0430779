"""Lenses, from a direction to a place on the image and back. Between them they cover every camera model of COLMAP.

Directions are in OpenCV's axes: x right, y down and z ahead. A place (u, v) is counted in focal lengths from the
principal point.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

Projection = Literal["perspective", "fisheye", "fov", "division", "eucm", "equirectangular"]
Coefficients = Sequence[Any]
"""Numbers, or tensors with a value for each ray. Those that are left off the end are zero."""

COEFFICIENTS = ("shape", "radial", "denominator", "tangential", "prism")
NEWTON_STEPS = 8


@dataclass(frozen=True)
class Lens:
    """An ideal projection, followed by OpenCV's distortion."""

    projection: Projection = "perspective"
    shape: Coefficients = ()
    """fisheye: the coefficients of θ³, θ⁵, …; fov: ω; division: k; eucm: α and β."""
    radial: Coefficients = ()
    """Those of r², r⁴, … in the radial gain."""
    denominator: Coefficients = ()
    """The same in what the rational model divides that gain by."""
    tangential: Coefficients = ()
    """p1 and p2."""
    prism: Coefficients = ()
    """Those of r² and r⁴ in what is added to u, and then to v."""

    @property
    def is_wide(self) -> bool:
        """Whether it may see past 90° from its axis. A depth is then a distance, and is not measured along the axis."""
        return self.projection in ("fisheye", "eucm", "equirectangular")

    @property
    def is_usual(self) -> bool:
        """Whether it is a pinhole with radial and tangential distortion alone, which has a closed Jacobian."""
        return self.projection == "perspective" and not (self.denominator or self.prism)

    def turned(self) -> "Lens":
        """For an image that is turned a quarter anticlockwise."""
        if self.projection == "equirectangular":
            raise ValueError("an equirectangular image cannot be turned on its side")
        return replace(
            self,
            tangential=self.tangential and (-self.tangential[1], self.tangential[0]),
            prism=self.prism and (*self.prism[2:], -self.prism[0], -self.prism[1]),
        )

    def mirrored(self) -> "Lens":
        """For an image whose left and right are swapped."""
        return replace(
            self,
            tangential=self.tangential and (self.tangential[0], -self.tangential[1]),
            prism=self.prism and (-self.prism[0], -self.prism[1], *self.prism[2:]),
        )

    def project(self, x: Tensor, y: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        """The places of these directions. Far outside an image they mean nothing, as polynomials fold back."""
        if self.projection == "equirectangular":
            return torch.atan2(x, z), torch.atan2(y, _length(x, z))
        if self.projection == "perspective":
            scale = 1 / z
        elif self.projection == "fisheye":
            angle = torch.atan2(off_axis := _length(x, y), z)
            scale = angle / off_axis * _gain(self.shape, angle * angle)[0]
        elif self.projection == "fov":
            omega = torch.as_tensor(self.shape[0])
            scale = torch.atan2(2 * torch.tan(omega / 2) * (off_axis := _length(x, y)), z) / (omega * off_axis)
        elif self.projection == "division":
            scale = 2 / (z + (z * z - 4 * self.shape[0] * (x * x + y * y)).clamp(min=1e-12).sqrt())
        else:
            alpha, beta = self.shape[:2]
            scale = 1 / (alpha * (beta * (x * x + y * y) + z * z).sqrt() + (1 - alpha) * z)
        return self._distort(x * scale, y * scale)[:2]

    def unproject(self, u: Tensor, v: Tensor) -> Tensor:
        """[..., 3] directions of these places, each one unit of depth long."""
        if self.radial or self.denominator or self.tangential or self.prism:
            u, v = self._undistort(u, v)
        if self.projection == "perspective":
            return torch.stack([u, v, torch.ones_like(u)], dim=-1)
        if self.projection == "equirectangular":
            return torch.stack([v.cos() * u.sin(), v.sin(), v.cos() * u.cos()], dim=-1)
        radius = _length(u, v)
        if self.projection == "fisheye":
            angle = radius
            for _ in range(NEWTON_STEPS * bool(self.shape)):
                gain, slope = _gain(self.shape, angle * angle)
                angle = (angle + (radius - angle * gain) / slope.clamp(min=0.2)).clamp(0, math.pi)
            across = angle.sin() / radius
            ahead = angle.cos()
        elif self.projection == "fov":
            omega = torch.as_tensor(self.shape[0])
            across = (radius * omega).sin() / (2 * radius * torch.tan(omega / 2))
            ahead = (radius * omega).cos()
        elif self.projection == "division":
            across = torch.ones_like(u)
            ahead = 1 + self.shape[0] * radius**2
        else:
            alpha, beta = self.shape[:2]
            root = (1 - (2 * alpha - 1) * beta * radius**2).clamp(min=0).sqrt()
            across = torch.ones_like(u)
            ahead = (1 - beta * (alpha * radius) ** 2) / (alpha * root + 1 - alpha)
        directions = torch.stack([u * across, v * across, ahead], dim=-1)
        return directions / (directions.norm(dim=-1) if self.is_wide else ahead.clamp(min=1e-3))[..., None]

    def _distort(self, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The distorted places, and the radial part's slopes across and along the radius."""
        r2 = u * u + v * v
        gain, slope = _gain(self.radial, r2)
        if self.denominator:
            below, its_slope = _gain(self.denominator, r2)
            gain, slope = gain / below, (slope - gain * (its_slope / below - 1)) / below
        p1, p2 = self.tangential or (0, 0)
        shared = gain + 2 * (p1 * v + p2 * u)
        u, v = u * shared + p2 * r2, v * shared + p1 * r2
        if self.prism:
            s1, s2, s3, s4 = self.prism
            u, v = u + r2 * (s1 + r2 * s2), v + r2 * (s3 + r2 * s4)
        return u, v, gain, slope

    def _undistort(self, seen_u: Tensor, seen_v: Tensor) -> tuple[Tensor, Tensor]:
        """Newton's method, with the slopes of the radial part, which is by far the larger."""
        u, v = seen_u, seen_v
        for _ in range(NEWTON_STEPS):
            now_u, now_v, across, along = self._distort(u, v)
            off_u = seen_u - now_u
            off_v = seen_v - now_v
            across = across.clamp(min=0.05)
            along = along.clamp(min=0.05)
            outward = (off_u * u + off_v * v) / (u * u + v * v + 1e-12) * (1 / along - 1 / across)
            # Where no direction has this place, as in the corners around a fisheye's circle, the steps would explode.
            u = (u + off_u / across + outward * u).clamp(-20, 20)
            v = (v + off_v / across + outward * v).clamp(-20, 20)
        return u, v


def _gain(coefficients: Coefficients, r2: Tensor) -> tuple[Tensor, Tensor]:
    """g = 1 + k₁r² + k₂r⁴ + …, and the slope of r · g."""
    gain = slope = torch.zeros_like(r2)
    for power, k in reversed(list(enumerate(coefficients, 1))):
        gain = r2 * (k + gain)
        slope = r2 * ((2 * power + 1) * k + slope)
    return 1 + gain, 1 + slope


def _length(a: Tensor, b: Tensor) -> Tensor:
    """Never zero, so that quotients and gradients are finite on the axis."""
    return (a * a + b * b + 1e-18).sqrt()
