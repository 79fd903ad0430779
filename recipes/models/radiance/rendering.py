"""What all radiance fields share: rays, the scene's extent and volume rendering."""

# Axes: R rays, S samples along a ray. A depth is the z of origin + z · direction.

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from recipes.models.transfers import send

Draw = Callable[[int, str], Tensor]
"""Gives [R, count] uniform numbers for a count and a purpose. A field that has one is training."""


@dataclass
class Rays:
    """[R, 3] origins and directions. Directions are not of unit length: a step of one is a unit of depth."""

    origins: Tensor
    directions: Tensor
    remainders: Tensor | None = None
    """[R, 3] what float32 rounded off the origins. In map coordinates, that is up to half a metre."""

    def __len__(self) -> int:
        return len(self.origins)

    def __getitem__(self, index: slice | Tensor) -> "Rays":
        remainders = None if self.remainders is None else self.remainders[index]
        return Rays(self.origins[index], self.directions[index], remainders)

    def relative_to(self, origin: Sequence[float]) -> "Rays":
        """The same rays in the frame that has its zero at `origin`, with the precision that float32 has there."""
        if not any(origin):
            return self
        rounded, rest = (send(x, self.origins.device) for x in split_in_float32(np.array(origin)))
        # Close numbers subtract exactly, so the large parts cancel before the small ones are added.
        fine = -rest if self.remainders is None else self.remainders - rest
        return Rays((self.origins - rounded) + fine, self.directions)

    def at(self, depths: Tensor) -> Tensor:
        """[R, S, 3] points at [R, S] depths."""
        return torch.addcmul(self.origins[:, None], depths[..., None], self.directions[:, None])


@dataclass
class Scene:
    """Where there is something to see, in the cameras' own frame and units."""

    near: float
    far: float
    center: list[float]
    half_sides: list[float]
    """With `center`, the box that holds the subject."""
    is_object: bool
    """Whether there is nothing outside the box."""
    image_size: list[int]
    """Width and height of the first training view."""
    focal: list[float]
    """Its focal lengths in pixels, which fix the normalised device coordinates."""
    landmarks: dict[str, list[float]] = field(default_factory=dict)
    """Where a few training views were taken from, by which to know the capture and its frame again."""
    origin: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])
    """The point that a field takes for its zero. It is another only for cameras far from that, as on a map."""
    longest_focal: float | None = None
    """Of the training views, in pixels. Nothing finer than their pixels has been learnt."""

    @property
    def local_center(self) -> list[float]:
        """`center`, counted from `origin`."""
        return [center - origin for center, origin in zip(self.center, self.origin, strict=True)]

    def __str__(self) -> str:
        sides, center = (
            np.array2string(np.array(x), precision=2, suppress_small=True) for x in (self.half_sides, self.center)
        )
        return f"{'a lone object' if self.is_object else 'an open scene'} in the box {center} ± {sides}"


@dataclass
class Rendering:
    color: Tensor
    """[R, 3] light from the field alone, as if on black."""
    weights: Tensor
    """[R, S] share of each sample in that."""
    depths: Tensor
    """[R, S] depth of each sample, from near to far."""
    spacing: Tensor
    """[R, S] the same in the field's own measure, which grows from 0 to about 1 with evenly spaced samples."""
    raw_density: Tensor | None = None
    """[R, S] before noise and ReLU, from the fields that have those."""
    coarse: "Rendering | None" = None

    @property
    def opacity(self) -> Tensor:
        return self.weights.sum(dim=1)

    @property
    def depth(self) -> Tensor:
        """[R] depths at which half of the light is stopped; 0 where it never is. They have a mean depth's gradient."""
        before_half = (self.weights.cumsum(dim=1) < 0.5).sum(dim=1, keepdim=True)
        median = torch.nn.functional.pad(self.depths, (0, 1)).gather(1, before_half)[:, 0].detach()
        if not self.weights.requires_grad:
            return median
        mean = (self.weights * self.depths.detach()).sum(dim=1) / self.opacity.clamp(min=1e-6)
        return median + (mean - mean.detach())

    def on(self, background: Tensor | float) -> Tensor:
        """[R, 3] colours in front of a background."""
        return self.color + (1 - self.opacity[:, None]) * background

    def distortion(self) -> Tensor:
        """[R] sums of wᵢ·wⱼ·|sᵢ − sⱼ| over pairs of samples: small if a ray meets one surface (Barron et al. 2022)."""
        moments = self.weights * self.spacing
        return 2 * (moments * self.weights.cumsum(dim=1) - self.weights * moments.cumsum(dim=1)).sum(dim=1)

    def exposed(self, gains: Tensor, offsets: Tensor) -> "Rendering":
        """As photos with these [R, 3] gains and offsets would show it."""
        coarse = self.coarse and self.coarse.exposed(gains, offsets)
        return replace(self, color=gains * self.color + offsets * self.opacity[:, None], coarse=coarse)


def split_in_float32(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rounded values and their remainders. Together they keep 48 bits, on devices that have no float64 too."""
    rounded = values.astype(np.float32)
    return rounded, (values - rounded).astype(np.float32)


def compositing_weights(thickness: Tensor) -> Tensor:
    """[R, S] shares of a ray's light, from each sample's optical thickness: its density times its length."""
    before = torch.nn.functional.pad(thickness[:, :-1].cumsum(dim=1), (1, 0))
    return -torch.expm1(-thickness) * torch.exp(-before)


def blend(rgba: Tensor, background: Tensor | float) -> Tensor:
    """[…, 4] pixels with straight alpha, as […, 3] colours in front of a background."""
    return rgba[..., :3] * rgba[..., 3:] + (1 - rgba[..., 3:]) * background
