"""What all rasterisers agree on. The functions use arithmetic alone, so they serve tensors and kernels alike."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from recipes.models.lenses import Lens

BLUR = 0.3
"""Variance in pixels² that is added to each splat on the screen, as the paper and other viewers do."""
FAINTEST, STRONGEST = 1 / 255, 0.99
"""A smaller alpha counts as none, and a larger one as this."""
HIDDEN = 1e-3
"""A pixel is finished once less than this share of light gets through."""
ROUGH_FAINTEST, ROUGH_HIDDEN = 0.02, 0.01
"""With these instead, blending takes a third less time."""
FLAT = 0.28209479177387814
"""The spherical harmonic of degree 0."""
TAPS = 11
C1 = 0.01**2
C2 = 0.03**2
_BELL = np.exp(-0.5 * np.square((np.arange(TAPS) - TAPS // 2) / 1.5))
WINDOW = (_BELL / _BELL.sum()).astype(np.float32)
"""SSIM's Gaussian window, of `TAPS` pixels. `C1` and `C2` are its constants."""


class Gaussians(NamedTuple):
    """N splats, as they are optimised and as the usual PLY files have them. A splat is a column."""

    positions: Tensor
    """[3, N]"""
    scales: Tensor
    """[3, N] logarithms of the deviations along its own axes."""
    rotations: Tensor
    """[4, N] quaternions of any length, the real part first."""
    opacities: Tensor
    """[1, N] logits."""
    colors: Tensor
    """[3, N] coefficients of `FLAT`; zero is mid grey."""
    harmonics: Tensor
    """[3·K, N] K further coefficients for red, then for green and blue. K is 0, 3, 8 or 15."""


@dataclass(frozen=True)
class Viewpoint:
    """A camera as rasterisers take it: x right, y down, z ahead, and the middle of the first pixel at (½, ½)."""

    world_to_camera: np.ndarray
    """[3, 3]"""
    position: np.ndarray
    width: int
    height: int
    pinhole: tuple[float, float, float, float]
    """fx, fy, cx and cy."""
    lens: Lens
    field: tuple[float, ...]
    """The least and greatest x/z in view, the same of y/z, and the greatest radius. It serves usual lenses."""
    widest_angle: float
    """Between the axis and any direction in view. It serves the others."""
    near: float
    """Splats whose centres are nearer than this are not drawn."""
    blur: float = BLUR
    faintest: float = FAINTEST
    hidden: float = HIDDEN
    has_planes: bool = False
    """Whether to blend the splats' planes too, which takes longer."""

    @property
    def thinnest(self) -> float:
        """The blur as an angle. For its plane, a splat is widened by so much."""
        return self.blur**0.5 / abs(self.pinhole[0])

    @property
    def distortion(self) -> tuple[float, ...]:
        """k1 to k4, p1 and p2 of a lens that `is_usual`."""
        return *self.lens.radial, *[0.0] * (4 - len(self.lens.radial)), *(self.lens.tangential or (0.0, 0.0))

    @property
    def limits(self) -> tuple[float, ...]:
        """The field's sides, 30 % wider. A splat beyond them is shaped as if it were on them, and so does not smear."""
        left, right, top, bottom, _ = self.field
        x, y = 0.15 * (right - left), 0.15 * (bottom - top)
        return left - x, right + x, top - y, bottom + y


def axes(w: Any, x: Any, y: Any, z: Any) -> Any:
    """The three columns of a unit quaternion's rotation."""
    return (
        (1 - 2 * (y * y + z * z), 2 * (x * y + w * z), 2 * (x * z - w * y)),
        (2 * (x * y - w * z), 1 - 2 * (x * x + z * z), 2 * (y * z + w * x)),
        (2 * (x * z + w * y), 2 * (y * z - w * x), 1 - 2 * (x * x + y * y)),
    )


def distort(x: Any, y: Any, k1: float, k2: float, k3: float, k4: float, p1: float, p2: float) -> Any:
    """OpenCV's distorted x and y, and the entries xx, xy and yy of its Jacobian, which is symmetric."""
    r2 = x * x + y * y
    shared = 1 + r2 * (k1 + r2 * (k2 + r2 * (k3 + r2 * k4))) + 2 * (p1 * y + p2 * x)
    bend = 2 * k1 + r2 * (4 * k2 + r2 * (6 * k3 + r2 * (8 * k4)))
    xx = shared + x * (bend * x + 4 * p2)
    yy = shared + y * (bend * y + 4 * p1)
    return x * shared + p2 * r2, y * shared + p1 * r2, xx, bend * x * y + 2 * (p1 * x + p2 * y), yy


def spherical_harmonics(x: Any, y: Any, z: Any) -> Any:
    """The 15 of degrees 1 to 3 at a unit vector, in the order and with the signs of the usual PLY files."""
    xx, yy, zz = x * x, y * y, z * z
    return (
        -0.4886025119 * y,
        0.4886025119 * z,
        -0.4886025119 * x,
        1.0925484306 * x * y,
        -1.0925484306 * y * z,
        0.3153915653 * (3 * zz - 1),
        -1.0925484306 * x * z,
        0.5462742153 * (xx - yy),
        -0.5900435899 * y * (3 * xx - yy),
        2.8906114426 * x * y * z,
        -0.4570457995 * y * (5 * zz - 1),
        0.3731763326 * z * (5 * zz - 3),
        -0.4570457995 * x * (5 * zz - 1),
        1.4453057213 * z * (xx - yy),
        -0.5900435899 * x * (xx - 3 * yy),
    )
