"""Which way the normals of a scan of one object face."""

import numpy as np

from recipes.io.records import Surface


def outward_normals(cloud: Surface, eye: np.ndarray | None) -> np.ndarray | None:
    """As far as the cloud's own normals, or the place of its sensor, tell."""
    if eye is None:
        return None if cloud.normals is None else _outward(cloud.points, cloud.normals)
    normals = _fitted_normals(cloud.points) if cloud.normals is None else cloud.normals
    return normals * np.where((normals * (eye - cloud.points)).sum(axis=1, keepdims=True) < 0, -1, 1)


def agree_with_neighbours(points: np.ndarray, normals: np.ndarray) -> bool:
    from scipy.spatial import cKDTree

    probes = slice(None, None, -(-len(points) // 10_000))
    neighbours = cKDTree(points, balanced_tree=False).query(points[probes], k=2)[1][:, 1]
    return bool(np.mean((normals[probes] * normals[neighbours]).sum(axis=1) > 0) >= 0.8)


def _fitted_normals(points: np.ndarray) -> np.ndarray:
    """Normals of planes through each point's neighbours, of either sign."""
    from scipy.spatial import cKDTree

    patches = points[cKDTree(points).query(points, k=min(12, len(points)))[1]]
    patches -= patches.mean(axis=1, keepdims=True)
    return np.linalg.eigh(patches.transpose(0, 2, 1) @ patches)[1][:, :, 0]


def _outward(points: np.ndarray, normals: np.ndarray) -> np.ndarray | None:
    """The normals, all turned round if they face inward; None if they do not agree with their neighbours."""
    if not agree_with_neighbours(points, normals):
        return None
    return normals if ((points - points.mean(axis=0)) * normals).sum() >= 0 else -normals
