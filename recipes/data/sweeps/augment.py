"""HPLFlowNet's two augmentations: one that moves both clouds, and one that adds a motion of the sensor."""

import math
from dataclasses import replace

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat

from common.spec import Settings
from recipes.models.flow.motions import homogeneous
from recipes.models.flow.pair import Pair


class Shake(Settings):
    angle: NonNegativeFloat = 0.0
    """Turn about the up axis by at most this many radians."""
    shift: NonNegativeFloat = 0.0
    """Move by at most this many metres along each axis."""
    jitter: NonNegativeFloat = 0.0
    """Standard deviation of the noise on each point."""
    jitter_clip: NonNegativeFloat = 0.05
    """The most noise."""

    def motion(self, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A matrix that multiplies rows from the right, and a shift."""
        angle = random.uniform(-self.angle, self.angle)
        shift = random.uniform(-self.shift, self.shift, 3)
        return np.array(
            [[math.cos(angle), 0, -math.sin(angle)], [0, 1, 0], [math.sin(angle), 0, math.cos(angle)]]
        ), shift

    def noise(self, count: int, random: np.random.Generator) -> np.ndarray | float:
        if not (self.jitter and self.jitter_clip):
            return 0.0
        return random.normal(0, self.jitter, (count, 3)).clip(-self.jitter_clip, self.jitter_clip)


class Together(Shake):
    scale: tuple[PositiveFloat, PositiveFloat] = (1.0, 1.0)
    """Stretch each axis by a factor between these."""


class AugmentSpec(Settings):
    together: Together = Together()
    """For both clouds alike."""
    target: Shake = Shake()
    """For the second cloud, which changes the flow. Its jitter does not, and acts only with same_rows."""

    def apply(self, pair: Pair, random: np.random.Generator, jitter_target: bool) -> Pair:
        stretch = random.uniform(min(self.together.scale), max(self.together.scale), 3)
        turn, shift = self.together.motion(random)
        matrix = stretch[:, None] * turn
        noise = self.together.noise(len(pair.source), random)
        later_turn, later_shift = self.target.motion(random)

        def later(points: np.ndarray, noise: np.ndarray | float) -> np.ndarray:
            return (points @ matrix + shift + noise) @ later_turn + later_shift

        source = pair.source @ matrix + shift + noise
        target = later(pair.target, noise if pair.aligned else self.together.noise(len(pair.target), random))
        target = target + (self.target.noise(len(target), random) if jitter_target else 0.0)
        flow = None if pair.flow is None else (later(pair.source + pair.flow, noise) - source).astype(np.float32)
        if pair.ego_motion is not None:
            first = homogeneous(matrix.T, shift)
            second = homogeneous(later_turn.T, later_shift)
            pair = replace(pair, ego_motion=second @ first @ pair.ego_motion @ np.linalg.inv(first))
        return replace(pair, source=source.astype(np.float32), target=target.astype(np.float32), flow=flow)
