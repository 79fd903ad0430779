"""The convex hull at which a scan's open sides are closed."""

import numpy as np

NUM_DIRECTIONS = 200
BACK = 0.06
"""The least thickness that closing gives to a scan of one side."""
CHUNK = 10_000


class Hull:
    def __init__(self, points: np.ndarray, front: np.ndarray | None, margin: float) -> None:
        """Around the points, with a margin. If they show only the side that faces `front`, it has a flat back."""
        from scipy.spatial import ConvexHull

        directions = np.random.default_rng(0).normal(size=(NUM_DIRECTIONS, 3))
        corners = np.vstack([part[(part @ directions.T).argmax(axis=0)] for part in _chunks(points)])
        corners = corners[(corners @ directions.T).argmax(axis=0)]
        if front is not None:
            heights = corners @ (front := front / np.linalg.norm(front))
            corners = np.vstack([corners, corners - (heights - heights.min() + BACK)[:, None] * front])
        self.sides = ConvexHull(corners, qhull_options="QJ").equations[:, :3]
        self.offsets = np.max([(x @ self.sides.T).max(axis=0) for x in (*_chunks(points), corners)], axis=0) + margin

    def __call__(self, places: np.ndarray) -> np.ndarray:
        """About the signed distance."""
        return np.concatenate([(x @ self.sides.T - self.offsets).max(axis=1) for x in _chunks(places)])

    def projected(self, places: np.ndarray) -> np.ndarray:
        nearest = np.concatenate([(x @ self.sides.T - self.offsets).argmax(axis=1) for x in _chunks(places)])
        return places - self(places)[:, None] * self.sides[nearest]


def _chunks(points: np.ndarray) -> list[np.ndarray]:
    return np.array_split(points, len(points) // CHUNK + 1)
