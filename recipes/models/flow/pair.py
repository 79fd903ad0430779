"""Two clouds of one scene, a moment apart."""

# Axes: N source points, M target points.

from dataclasses import dataclass, replace

import numpy as np

from recipes.models.flow.motions import homogeneous, in_other_axes, transform


@dataclass(frozen=True)
class Pair:
    source: np.ndarray
    """[N, 3] metres."""
    target: np.ndarray
    """[M, 3] a moment later, in the sensor's frame of that moment."""
    flow: np.ndarray | None = None
    """[N, 3] what takes each source point to its later place."""
    moving: np.ndarray | None = None
    """[N] flags of the points that move in the world, if the data has them."""
    aligned: bool = False
    """Whether the target is the source plus the flow, row by row."""
    camera: tuple[float, ...] | None = None
    """f, cx, cy, tx, ty and tz, if the points come from a camera."""
    has_ground: bool = False
    ego_motion: np.ndarray | None = None
    """[4, 4] from the source's frame to the target's, if poses give it. It takes a still point to its later place."""
    classes: np.ndarray | None = None
    """[N] labels as Argoverse 2 numbers them: 0 is the background. Only scores read them."""
    ground: np.ndarray | None = None
    """[N] flags of the points that the labels call ground. Only scores read them."""

    valid: np.ndarray | None = None
    """[N] flags of the points that have labels, if not all do."""

    @property
    def labelled(self) -> "Pair":
        """With only the source points that have labels."""
        return self if self.valid is None else self.rows(self.valid, np.ones(len(self.target), bool))

    def rows(self, of_source: np.ndarray, of_target: np.ndarray) -> "Pair":
        """Some of the points, by flags or indices."""
        names = "source", "flow", "moving", "classes", "ground", "valid"
        chosen = {name: x[of_source] for name in names if (x := getattr(self, name)) is not None}
        return replace(self, target=self.target[of_target], aligned=self.aligned and of_source is of_target, **chosen)

    def turned(self, matrix: np.ndarray) -> "Pair":
        source, target, flow = (None if x is None else turn(x, matrix) for x in (self.source, self.target, self.flow))
        ego_motion = None if self.ego_motion is None else in_other_axes(self.ego_motion, matrix)
        return replace(self, source=source, target=target, flow=flow, ego_motion=ego_motion)  # type: ignore[arg-type]

    @property
    def finite(self) -> tuple[np.ndarray, np.ndarray]:
        """Flags of the source's and the target's rows that are numbers. Sensors write NaN for a beam with no return."""
        of_source, of_target = (np.isfinite(x).all(axis=1) for x in (self.source, self.target))
        of_source = of_source if self.flow is None else of_source & np.isfinite(self.flow).all(axis=1)
        return of_source, of_source if self.aligned else of_target

    @property
    def is_empty(self) -> bool:
        return not (len(self.source) and len(self.target))


def turn(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """[N, 3] float32 rows in other axes and units."""
    with np.errstate(over="ignore"):
        return transform(rows, homogeneous(matrix)).astype(np.float32)
