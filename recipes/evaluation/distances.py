"""Scores of one surface against another."""

from dataclasses import dataclass

import numpy as np

from recipes.io.records import Surface


@dataclass
class Gaps:
    """Distances from each sample of one surface to the nearest of the other. So even the truth scores above 0."""

    accuracy: np.ndarray
    """From the predicted points."""
    completeness: np.ndarray
    """From the true points."""
    normal_consistency: float | None
    """Mean |cosine| between the normals of nearest points, over both directions."""

    @classmethod
    def between(cls, predicted: Surface, truth: Surface) -> "Gaps":
        accuracy, nearest_true = _nearest(predicted.points, truth.points)
        completeness, nearest_predicted = _nearest(truth.points, predicted.points)
        if predicted.normals is None or truth.normals is None:
            return cls(accuracy, completeness, None)
        forward = np.abs((predicted.normals * truth.normals[nearest_true]).sum(axis=1)).mean()
        backward = np.abs((truth.normals * predicted.normals[nearest_predicted]).sum(axis=1)).mean()
        return cls(accuracy, completeness, float(forward + backward) / 2)

    def chamfer(self, power: int = 2) -> float:
        """The sum, not the mean, of the two directions' mean distances raised to `power`."""
        return float(np.mean(self.accuracy**power) + np.mean(self.completeness**power))

    def f_score(self, threshold: float) -> float:
        precision = np.mean(self.accuracy <= threshold)
        recall = np.mean(self.completeness <= threshold)
        return float(2 * precision * recall / (precision + recall)) if precision + recall else 0.0


def _nearest(queries: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Distances and indices. A k-d tree is slow far from a surface, where a poor model's points are; boxes are not."""
    import igl
    from scipy.spatial import cKDTree

    reach = 0.03 * np.ptp(points, axis=0).max()
    distances, indices = cKDTree(points, compact_nodes=False).query(queries, distance_upper_bound=reach)
    if len(far := np.flatnonzero(np.isinf(distances))):
        far = far[cKDTree(queries[far]).indices]  # Neighbours in turn take the same way through the boxes.
        as_mesh = np.asarray(points, float), np.arange(len(points))[:, None]
        squares, indices[far], _ = igl.point_mesh_squared_distance(np.asarray(queries[far], float), *as_mesh)
        distances[far] = np.sqrt(squares)
    return distances, indices


def iou(first: np.ndarray, second: np.ndarray) -> float:
    """Intersection over union of two boolean arrays; 0 if both are empty."""
    return float((first & second).sum() / max(1, (first | second).sum()))
