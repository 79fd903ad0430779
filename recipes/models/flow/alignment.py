"""A pair with the sensor's motion taken out, and its ground found: what a network is given."""

# Axes: N source points, M target points.

from dataclasses import dataclass, replace

import numpy as np

from recipes.models.flow.ground import GROUND_THICKNESS, feet_of, heights_above_ground
from recipes.models.flow.motions import flow_of
from recipes.models.flow.odometry import sensor_motion
from recipes.models.flow.rigid import icp_flow


@dataclass
class Aligned:
    """By the plain ICP that scores are set beside, and that HPLFlowNet learns after."""

    rigid: np.ndarray
    """[N, 3] flow of the sensor's motion."""
    source_heights: np.ndarray
    """[N] above the ground."""
    target_heights: np.ndarray

    @staticmethod
    def of(source: np.ndarray, target: np.ndarray, has_ground: bool) -> "Aligned":
        rigid = icp_flow(source, target)
        return Aligned(rigid, *_heights(source + rigid, target, has_ground))

    @property
    def non_ground(self) -> tuple[np.ndarray, np.ndarray]:
        """[N] and [M] flags of the points that are not ground."""
        return self.source_heights > GROUND_THICKNESS, self.target_heights > GROUND_THICKNESS


@dataclass
class Registration(Aligned):
    """By the solver's ICP, which is quicker and closer, and starts from the poses if there are any.

    Poses that are a few centimetres off would make everything seem to move. So objects are compared after the `fitted`
    motion, and what is then found to stand still is given that of the poses.
    """

    source: np.ndarray
    fitted: np.ndarray
    """[4, 4] the motion that `rigid` is the flow of."""
    ego_motion: np.ndarray
    """[4, 4] that of the poses; without any, the fitted one."""

    @classmethod
    def between(
        cls, source: np.ndarray, target: np.ndarray, has_ground: bool, known: np.ndarray | None, refine: bool = True
    ) -> "Registration":
        fitted = sensor_motion(source, target, known) if known is None or refine else known
        rigid = flow_of(source, fitted)
        heights = _heights(source + rigid, target, has_ground)
        return cls(rigid, heights[0], heights[1], source, fitted, fitted if known is None else known)

    def as_fitted(self) -> "Registration":
        """With the `fitted` motion for what stands still, whatever the poses say."""
        return replace(self, ego_motion=self.fitted)

    def whole_flow(self, residual: np.ndarray) -> np.ndarray:
        """[N, 3] from the flow on top of `rigid`, which is zero on the ground and on all that stands still."""
        residual = residual.astype(np.float32)
        feet, legs = feet_of(self.source, self.source_heights, np.abs(residual).max(axis=1) > 0)
        residual[feet] = residual[legs]
        return np.where(
            residual.any(axis=1, keepdims=True), self.rigid + residual, flow_of(self.source, self.ego_motion)
        )


def _heights(source: np.ndarray, target: np.ndarray, has_ground: bool) -> list[np.ndarray]:
    both = np.vstack([source, target])
    heights = heights_above_ground(both) if has_ground else np.full(len(both), 2 * GROUND_THICKNESS)
    return np.split(heights, [len(source)])
