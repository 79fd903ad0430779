"""The planes that a cloud follows locally, each as small as its density and noise allow."""

from dataclasses import dataclass

import numpy as np

from recipes.models.scans.cells import side_by_side
from recipes.models.scans.thinning import nearest

SIZE = 20
"""Points in a patch. A larger patch has as many, of a cloud that is thinned at random."""
THINNING = 3
MIN_THINNED = 150
MIN_PATCHES = 20_000
"""Beyond this many, a third of the points get a patch, and the others share them."""
FLAT = 0.3
"""A patch's thickness over its width, at which it need not grow."""
NARROW = 0.45
"""A patch whose width over its length is less lies along a line, such as a LiDAR's ring, and must grow."""
SHAPELESS = 0.6
"""While most patches are as thick as this, they lie within the noise, and all grow."""
GROWTH_COST = 0.08
"""By so much must a patch be flatter than the smaller one that it replaces."""
CELL, NOISY_CELL = 0.3, 1.5
"""A cell is this share of a patch's radius in a scan of 10,000 points, and at least so many times its thickness."""
NUM_LINKS = 8
CHUNK = 1 << 15


@dataclass
class Patches:
    places: np.ndarray  # [P, 3]
    normals: np.ndarray
    """[P, 3], of either sign."""
    radii: np.ndarray  # [P]
    least_radii: np.ndarray
    """[P] those that the density alone would allow."""
    thickness: np.ndarray
    """[P] the root mean square of its points' heights, from noise and from curvature."""
    doubt: np.ndarray
    """[P] from 0 for a plane to about 1 for a blob or a line."""
    patch_of: np.ndarray
    """[N] the nearest patch of each point."""

    @classmethod
    def of_cloud(cls, points: np.ndarray) -> "Patches":
        """The points are in random order. The patches lie at the first ones."""
        anchors = points[: max(MIN_PATCHES, len(points) // THINNING)]
        links = nearest(anchors, anchors, range(1, NUM_LINKS + 1))[1]
        patch_of = np.append(np.arange(len(anchors)), nearest(anchors, points[len(anchors) :], range(1, 2))[1])
        places, normals = np.zeros((2, *anchors.shape))
        radii, thickness, doubt, latest = np.zeros((4, len(anchors)))
        lowest = np.full(len(anchors), np.inf)
        waiting = side_by_side(anchors)
        count = len(points)
        cost = 0.0
        least = np.full(len(anchors), np.inf)
        while len(waiting) and count >= min(MIN_THINNED, len(points)):
            centres, axes, spreads, reach = _planes(points[:count], anchors[waiting])
            flatness, narrowness = (spreads[:, :2] / spreads[:, 1:]).T
            least[waiting] = np.minimum(least[waiting], np.where(narrowness > NARROW, reach, np.inf))
            count //= THINNING
            if not cost and np.median(flatness) > SHAPELESS and count >= MIN_THINNED:
                continue
            latest[waiting] = np.maximum(flatness, 1 - narrowness * (1 - FLAT) / NARROW)
            around = latest[links[waiting]].mean(axis=1)
            better = around + cost < lowest[waiting]
            rows = waiting[better]
            heights = ((anchors[waiting] - centres) * axes).sum(axis=1, keepdims=True)
            lowest[rows] = around[better] + cost
            doubt[rows] = latest[rows]
            radii[rows] = reach[better]
            places[rows] = anchors[rows] - (heights * axes)[better]
            normals[rows] = axes[better]
            thickness[rows] = spreads[better, 0]
            cost += GROWTH_COST
            # Noise flattens out as a patch grows. An edge looks the same at every size.
            is_hopeful = better | (narrowness < NARROW) | (around > SHAPELESS - GROWTH_COST)
            waiting = waiting[is_hopeful & (lowest[waiting] > FLAT + cost - GROWTH_COST)]
        radii, least, thickness = (np.median(x[links], axis=1) for x in (radii, np.minimum(least, radii), thickness))
        return cls(places, normals, radii, least, thickness, doubt, patch_of)

    def cell_widths(self) -> np.ndarray:
        """[N] how fine a field can follow each point. A small scan can afford cells of less than its spacing."""
        share = np.clip(CELL * (len(self.patch_of) / 10_000) ** (1 / 6), 0.2, 0.55)
        return np.maximum(share * self.least_radii, NOISY_CELL * self.thickness)[self.patch_of]


def _planes(points: np.ndarray, places: np.ndarray) -> list[np.ndarray]:
    """Of the points around each place: the centre, the normal, the three spreads from the least up, and the radius."""
    from scipy.spatial import cKDTree

    points = points[side_by_side(points)]
    tree = cKDTree(points, balanced_tree=False)
    parts = []
    for begin in range(0, len(places), CHUNK):
        gaps, rows = tree.query(places[begin : begin + CHUNK], size := min(SIZE, len(points)))
        centres = np.ones(size) / size @ (patches := points[rows])
        patches -= centres[:, None]
        variances, axes = np.linalg.eigh(patches.mT @ patches / size)
        parts.append((centres, axes[..., 0], np.sqrt(variances.clip(min=1e-20)), gaps[:, -1]))
    return [np.concatenate(column) for column in zip(*parts, strict=True)]
