"""Generated photos with enough texture for COLMAP."""

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation


def photograph_a_corner(places: np.ndarray, shake: float = 0.0) -> tuple[list[np.ndarray], np.ndarray]:
    """Grey photos of three blotched walls that meet at (0, 0, 5), and the cameras' axes as OpenCV has them."""
    random = np.random.default_rng(0)
    blotches = Image.fromarray(random.integers(0, 256, (96, 96), np.uint8))
    texture = np.asarray(blotches.resize((768, 768), Image.Resampling.BICUBIC))
    axes = Rotation.from_rotvec(np.cross(places, [0, 0, 0.25]) + random.normal(0, shake, places.shape)).as_matrix()
    y, x = (np.mgrid[:240, :320] + 0.5 - np.array([120, 160])[:, None, None]) / 384
    normals = np.array([[0.7, 0.3, 1], [-0.7, 0.3, 1], [0, -0.8, 1]])
    photos = []
    for place, rotation in zip(places, axes, strict=True):
        directions = np.dstack([x, y, np.ones_like(x)]) @ rotation.T
        points = place + ((5 - normals @ place) / (directions @ normals.T)).min(axis=2, keepdims=True) * directions
        rows, columns = (384 + 110 * points[..., :2]).astype(int).transpose(2, 0, 1)
        photos.append(texture[rows, columns])
    return photos, axes
