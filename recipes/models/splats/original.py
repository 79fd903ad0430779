"""The first splats and the adaptive density control of Kerbl et al. 2023, for results that compare with papers'."""

# Axes: N splats, M of them that are split, P points.

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from common import draws
from common.spec import Settings
from recipes.models.cameras import Camera
from recipes.models.radiance.rendering import Scene
from recipes.models.splats.formulas import Gaussians
from recipes.models.splats.model import Splats, balls

RANDOM_POINTS = 100_000
FIRST_OPACITY, RESET_OPACITY, MIN_OPACITY = 0.1, 0.01, 0.005
SPLIT_SIZE, MAX_SIZE = 0.01, 0.1
"""As shares of the extent: a larger splat is split rather than cloned, and is pruned after the first reset."""
SPLIT_SHRINK = 1.6


class OriginalSpec(Settings):
    enabled: bool = False
    """Use the paper's initialisation, densification and Adam, in place of ours."""
    threshold: PositiveFloat = 2e-4
    """A splat is cloned or split if its mean screen-space gradient, counted in half images, is this large."""
    grow_from: NonNegativeInt = 500
    """The step after which densification begins."""
    reset_every: PositiveInt = 3000
    """Steps between resets of the opacities."""
    position_decay: PositiveFloat = 0.01
    """The positions' rate falls exponentially, to this share at the end."""


class Original:
    """Register it for checkpointing."""

    def __init__(self, spec: OriginalSpec, cameras: Sequence[Camera], budget: int, seed: int, is_white: bool) -> None:
        """`is_white` is whether the background is. The opacities are then also reset as densification begins."""
        self.spec = spec
        positions = np.stack([camera.position for camera in cameras])
        self.extent = 1.1 * float(np.linalg.norm(positions - positions.mean(axis=0), axis=1).max()) or 1.0
        """The size by which the positions' rate and the splats' sizes are measured."""
        self._budget = budget
        self._seed = seed
        self._is_white = is_white
        self._sums = torch.zeros(2, 0)
        """[2, N] of the screen-space gradients since the last round, and of the views that had the splat in sight."""

    def first_splats(self, points: Any, scene: Scene, degree: int) -> Gaussians:
        """A ball for each of COLMAP's `points`, as large as the gaps to three neighbours; or random grey ones."""
        from scipy.spatial import KDTree

        random = draws.generator(self._seed, "seeds")
        if points and len(points.positions) > 3:
            kept = np.sort(random.permutation(len(points.positions))[: self._budget])
            positions = points.positions[kept] - scene.origin
            colors = points.colors[kept] / 255
        else:
            count = min(RANDOM_POINTS, self._budget)
            positions = scene.local_center + max(scene.half_sides) * random.uniform(-1, 1, (count, 3))
            colors = np.full((count, 3), 0.5)
        gaps = np.square(KDTree(positions).query(positions, 4)[0][:, 1:]).mean(axis=1).clip(min=1e-7) ** 0.5
        centers, sizes, shades = (torch.from_numpy(x).float() for x in (positions, gaps, colors))
        splats = balls(centers, sizes, shades, torch.full_like(sizes, FIRST_OPACITY), degree)
        return splats._replace(scales=sizes.log().expand(3, -1))

    @torch.no_grad()
    def record(self, splats: Splats, camera: Camera, gradients: Tensor) -> None:
        """With one view's [2, N] gradients of the splats' places on the screen, per pixel."""
        sizes = torch.hypot(gradients[0] * camera.width / 2, gradients[1] * camera.height / 2)
        is_in_sight = camera.relative_to(splats.scene.origin).locate(splats.positions.T)[3] | (sizes > 0)
        self._sums = self._sums_for(splats) + torch.stack([sizes, is_in_sight])

    @torch.no_grad()
    def control(self, splats: Splats, optimizer: torch.optim.Optimizer, step: int, grow_every: int) -> None:
        """After each step, for as long as densification lasts."""
        if step > self.spec.grow_from and step % grow_every == 0:
            self._densify(splats, optimizer, step)
        if step % self.spec.reset_every == 0 or (self._is_white and step == self.spec.grow_from):
            splats.opacities.clamp_(max=np.log(RESET_OPACITY / (1 - RESET_OPACITY)))
            _forget(optimizer, splats.opacities, 0)

    def _densify(self, splats: Splats, optimizer: torch.optim.Optimizer, step: int) -> None:
        sums, counts = self._sums_for(splats)
        chosen = (sums / counts >= self.spec.threshold).nonzero()[: max(0, self._budget - len(splats)), 0]
        is_large = splats.scales[:, chosen].amax(dim=0).exp() > SPLIT_SIZE * self.extent
        cloned, halves = chosen[~is_large], chosen[is_large].repeat(2)  # [2·M]
        kept = torch.ones_like(sums).index_fill(0, halves, 0).nonzero()[:, 0]
        samples = draws.generator(self._seed, "split", step).standard_normal((len(halves), 3, 1))
        shifts = (splats.axes(halves) @ sums.new_tensor(samples))[..., 0].T

        splats.select(torch.cat([kept, cloned, halves]), optimizer)
        splats.positions[:, len(splats) - len(halves) :] += shifts
        splats.scales[:, len(splats) - len(halves) :] -= np.log(SPLIT_SHRINK)
        for parameter in splats.parameters():
            _forget(optimizer, parameter, len(kept))
        is_sound = splats.opacities[0].sigmoid() >= MIN_OPACITY
        if step > self.spec.reset_every:
            is_sound &= splats.scales.amax(dim=0).exp() <= MAX_SIZE * self.extent
        if is_sound.any():
            splats.select(is_sound.nonzero()[:, 0], optimizer)
        self._sums = torch.zeros(2, 0)

    def _sums_for(self, splats: Splats) -> Tensor:
        is_theirs = self._sums.shape[1] == len(splats)
        return (self._sums if is_theirs else torch.zeros(2, len(splats))).to(splats.positions.device)

    def state_dict(self) -> dict[str, Tensor]:
        return {"sums": self._sums}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._sums = state["sums"]


def _forget(optimizer: torch.optim.Optimizer, parameter: Tensor, first: int) -> None:
    """Zero Adam's moments of the splats from the `first` on."""
    for moment in optimizer.state.get(parameter, {}).values():
        if moment.ndim:
            moment[:, first:] = 0
