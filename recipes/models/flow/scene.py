"""What a flow says about its scene: which points move, and which of those are one object."""

# Axes: N source points.

from dataclasses import dataclass

import numpy as np

from recipes.models.flow.alignment import Registration
from recipes.models.flow.clusters import connected
from recipes.models.flow.motions import MOVING, flow_of
from recipes.models.flow.rigid import thin
from recipes.models.flow.surfaces import tree_of

OBJECT_GAP = 1.5
"""Moving points nearer than this, seen from above, are of one object,"""
OBJECT_STRAIN = 0.25
"""unless their motions differ by this much."""


@dataclass
class Scene:
    ego_motion: np.ndarray
    """[4, 4] takes a still point to where it is in the next sweep's frame."""
    residual_flow: np.ndarray
    """[N, 3] the flow less that of `ego_motion`."""
    moving: np.ndarray
    ground: np.ndarray
    object_id: np.ndarray
    """[N] from 0 for the objects that move, the largest first; -1 for all else."""

    @classmethod
    def of(cls, registration: Registration, flow: np.ndarray) -> "Scene":
        residual = flow - flow_of(registration.source, registration.ego_motion)
        moving, ids = np.linalg.norm(residual, axis=1) >= MOVING, np.full(len(flow), -1, np.int32)
        if moving.any():
            ids[moving] = _objects(registration.source[moving], residual[moving])
        return cls(registration.ego_motion, residual, moving, ~registration.standing[0] & ~moving, ids)


def _objects(points: np.ndarray, motions: np.ndarray) -> np.ndarray:
    places, at = thin(points * [1, 0, 1], OBJECT_GAP / 4)
    alike = thin(motions, OBJECT_STRAIN / 2)[1]
    _, first, rows = np.unique(at * (alike.max() + 1) + alike, return_index=True, return_inverse=True)
    features = np.hstack([places[at[first]] / OBJECT_GAP, motions[first] / OBJECT_STRAIN])
    pieces = connected(len(first), *tree_of(features).query_pairs(1, output_type="ndarray").T)[rows]
    return np.argsort(np.argsort(-np.bincount(pieces), kind="stable"))[pieces]
