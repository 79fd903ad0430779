"""A pair with the sensor's motion taken out, and its ground found."""

# Axes: N source points, M target points.

from dataclasses import dataclass, replace

import numpy as np

from recipes.models.flow.motions import flow_of, transform
from recipes.models.flow.odometry import refitted, sensor_motion
from recipes.models.flow.rigid import CELL, GROUND_THICKNESS, heights_above_ground, icp_flow, thin
from recipes.models.flow.surfaces import Surface, nearest, tree_of

ROOF = 1.9
"""The usual height of a LiDAR on a car."""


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
    def standing(self) -> tuple[np.ndarray, np.ndarray]:
        """[N] and [M] flags of the points that are not ground."""
        return self.source_heights > GROUND_THICKNESS, self.target_heights > GROUND_THICKNESS


@dataclass
class Registration(Aligned):
    """By a quicker and closer ICP, which starts from the poses if there are any.

    Poses that are a few centimetres off would make everything seem to move. So things are compared after the `fitted`
    motion, and what is then found to stand still is given that of the poses.
    """

    source: np.ndarray
    fitted: np.ndarray
    """[4, 4] the motion that `rigid` is the flow of."""
    ego_motion: np.ndarray
    """[4, 4] that of the poses; without any, the best estimate."""
    surfaces: tuple[Surface, Surface] | None = None
    """The clouds as ICP saw them, if there are no poses."""
    overlap: float = 1.0
    """The share of what stands in the source that ICP has put near the target."""

    @classmethod
    def between(
        cls, source: np.ndarray, target: np.ndarray, has_ground: bool, known: np.ndarray | None, refine: bool = True
    ) -> "Registration":
        if known is not None and not refine:
            rigid = flow_of(source, known)
            heights = _heights(source + rigid, target, has_ground)
            return cls(rigid, heights[0], heights[1], source, known, known)
        first, second = (Surface(thin(cloud.astype(float), CELL)[0]) for cloud in (source, target))
        found = cls.between(source, target, has_ground, sensor_motion(first, second, known), refine=False)
        if len(rows := np.flatnonzero(found.standing[0])):
            sample = transform(source[rows[:: -(-len(rows) // 1000)]], found.fitted)
            found.overlap = float(np.mean(nearest(second.tree, sample, 2 * CELL)[0] < np.inf))
        return replace(found, surfaces=(first, second)) if known is None else replace(found, ego_motion=known)

    def as_fitted(self) -> "Registration":
        """With the `fitted` motion for what stands still, whatever is known or found later."""
        return replace(self, ego_motion=self.fitted, surfaces=None)

    def leave_out(self, residual: np.ndarray) -> None:
        """Estimate `ego_motion` again, without the points that have an [N, 3] flow of their own."""
        if self.surfaces and len(movers := self.source[np.abs(residual).max(axis=1) > 0]):
            self.ego_motion = refitted(*self.surfaces, self.fitted, movers)

    @property
    def disagreement(self) -> float:
        """The median distance between where the poses and the clouds put a still point."""
        sample = self.source[:: -(-len(self.source) // 1000)]
        gaps = transform(sample, self.fitted) - transform(sample, self.ego_motion)
        return float(np.median(np.linalg.norm(gaps, axis=1)))

    @property
    def viewpoints(self) -> np.ndarray:
        """[2, 3] about where the sensor was for each sweep, in the target's frame.

        That is the origin, unless it lies near the ground, as that of a vehicle's frame does.
        """
        low = np.flatnonzero(~self.standing[0])[::16]
        low = low[np.argsort(np.hypot(*self.source[low, ::2].T))[:100]]
        ground = np.median(self.source[low, 1]) if len(low) else -np.inf
        sensor = np.array([0, ground + ROOF if abs(ground) < ROOF / 2 else 0, 0])
        return np.stack([transform(sensor, self.fitted), sensor])

    def residual_of(self, flow: np.ndarray) -> np.ndarray:
        """[N, 3] the reverse of `whole_flow`."""
        moving = (flow != flow_of(self.source, self.ego_motion)).any(axis=1)
        return (flow - self.rigid) * moving[:, None]

    def whole_flow(self, residual: np.ndarray) -> np.ndarray:
        """[N, 3] from the flow on top of `rigid`, which is zero on the ground and on all that stands still."""
        residual = residual.astype(np.float32)
        low, above = self._under(np.abs(residual).max(axis=1) > 0)
        residual[low] = residual[above]
        return np.where(
            residual.any(axis=1, keepdims=True), self.rigid + residual, flow_of(self.source, self.ego_motion)
        )

    def _under(self, moving: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows of the wheels and feet that were taken for ground, and of the `moving` points right above them."""
        plan, heights, low = self.source[:, ::2], self.source_heights, np.flatnonzero(~self.standing[0])
        if not (len(feet := np.flatnonzero(moving & (heights < 3 * GROUND_THICKNESS))) and len(low)):
            return low[:0], low[:0]
        distances, above = nearest(tree_of(plan[feet]), plan[low], 6 * GROUND_THICKNESS)
        # Heights are over the lowest point nearby, so a rough or sloping road has some too.
        near, road = distances < 2 * GROUND_THICKNESS, low[(distances > GROUND_THICKNESS) & (distances < np.inf)]
        low, above, distances = low[near], feet[above[near]], distances[near]
        raised = heights[low].copy()
        if len(road):
            around = nearest(tree_of(plan[road]), plan[low], k=np.arange(1, 1 + min(16, len(road))))[1]
            raised -= np.median(heights[road][around], axis=1).clip(0, GROUND_THICKNESS / 2)
        under = (raised > GROUND_THICKNESS / 8) & (distances < 2 * raised)
        return low[under], above[under]


def _heights(source: np.ndarray, target: np.ndarray, has_ground: bool) -> list[np.ndarray]:
    both = np.vstack([source, target])
    heights = heights_above_ground(both) if has_ground else np.full(len(both), 2 * GROUND_THICKNESS)
    return np.split(heights, [len(source)])
