"""What a cloud encloses, from the cloud alone.

Each point is a dipole, and their sum is a winding number: 1 inside, 0 outside and ½ on the surface (Barill et al.
2018). Without normals, the dipoles are found by turns from that ½ and from the field's own gradient (Lin et al. 2024).
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from recipes.models.scans.patches import Patches
from recipes.models.scans.splines import SplineField
from recipes.models.scans.thinning import cell_means, cells_of

WIDTHS = (0.2, 0.14, 0.1, 0.07, 0.05, 0.035, 0.02)
"""Points nearer than this do not act on each other. Wide ones settle the whole shape, narrow ones its thin parts."""
STEPS_PER_WIDTH = 6
SOFTENING = 0.02
HEAVY_NOISE = 0.036
PATCH_SIZES = (12, 32, 80, 200)
FLAT, SHAPELESS = 0.35, 0.6
"""A patch's thickness over its width."""


@dataclass
class Dipoles:
    points: Tensor  # [N, 3]
    moments: Tensor
    """[N, 3] outward normals, times the area that each point stands for."""

    @classmethod
    def of_cloud(cls, places: np.ndarray, normals: np.ndarray | None, noise: float = 0.0) -> "Dipoles":
        """Time and memory grow with the square of the number of places: see `representatives`."""
        points = torch.from_numpy(places).float()
        moments = torch.zeros_like(points)
        homogeneous = F.pad(points, (0, 1), value=1)
        cubes, fifths = torch.empty(2, len(points), len(points))  # Powers of the inverse distances.
        for width in (width for width in WIDTHS if width >= min(2 * noise, WIDTHS[0])):
            for part, cube, fifth in zip(points.split(64), cubes.split(64), fifths.split(64), strict=True):
                inverse = torch.threshold_(_inverse_distances(part, points, 2e-3).neg_(), -1 / width, 0).neg_()
                torch.mul(torch.pow(inverse, 3, out=cube), inverse.square_(), out=fifth)
            for _ in range(STEPS_PER_WIDTH):
                # A step of steepest descent towards ½ at every point, of the best length.
                sums = cubes @ (homogeneous * (0.5 - _winding(cubes, points, points, moments))[:, None])
                descent = (points * sums[:, 3:] - sums[:, :3]) / (4 * math.pi)
                effect = _winding(cubes, points, points, descent).square().sum().clamp(min=1e-20)
                moments = moments + descent * descent.square().sum() / effect
                if normals is not None:
                    outward = torch.from_numpy(normals).float()
                    moments = outward * (moments * outward).sum(dim=1, keepdim=True).relu()
                    continue
                # Each dipole then turns to where the winding number falls fastest.
                products = homogeneous[:, :, None] * _with_offsets(points, moments)[:, None]
                sums = (fifths @ products.flatten(1)).view(-1, 4, 4)
                along = sums[..., 3] - (sums[..., :3] * points[:, None]).sum(dim=-1)
                outward = F.normalize(cubes @ moments - 3 * (along[:, :3] - points * along[:, 3:]), dim=1)
                moments = outward * moments.norm(dim=1, keepdim=True)
        return cls(points, moments)

    def winding(self, places: np.ndarray) -> np.ndarray:
        numbers = [
            _winding(_inverse_distances(part, self.points, SOFTENING).pow_(3), part, self.points, self.moments)
            for part in torch.from_numpy(places).float().split(64)
        ]
        return torch.cat(numbers).numpy()

    def normals_at(self, places: np.ndarray) -> np.ndarray:
        from scipy.spatial import cKDTree

        return F.normalize(self.moments, dim=1).numpy()[cKDTree(self.points.numpy()).query(places)[1]]

    def enclosed(self, bound: float) -> SplineField:
        """A smooth signed distance from the level ½."""
        from scipy.ndimage import distance_transform_edt, gaussian_filter
        from scipy.spatial import cKDTree

        tree = cKDTree(self.points.numpy())
        winding = SplineField.through(self.winding, 32, bound).finer(
            self.winding, lambda places, _: tree.query(places, distance_upper_bound=0.08)[0] < 1
        )
        inside = winding.halved().coefficients > 0.5
        cells = distance_transform_edt(~inside) - distance_transform_edt(inside) + inside - 0.5
        return SplineField(gaussian_filter(cells * (2 * bound / (len(cells) - 2)), 2.5, output=np.float32), bound)


def representatives(points: np.ndarray, count: int, noise: float) -> np.ndarray:
    """At most `count` places, evenly spread, in the middle of the band that noise makes of a surface."""
    from scipy.spatial import cKDTree

    if noise > HEAVY_NOISE:  # An even spread would count the band's thin outskirts as much as its middle.
        places = Patches.of_cloud(points).places
        cell_of = cells_of(places, 2 * noise)[1]
        crowds = np.bincount(cell_of)[cell_of]
        return _spread(places[crowds >= 0.3 * np.median(crowds)], count, 1.5 * noise)
    tree = cKDTree(points)
    places = _spread(points, 3 * count, noise)
    for _ in range(2):
        # Each moves onto the plane of its smallest patch that is flat, or else of its flattest.
        waiting = np.arange(len(places))
        flattest = np.full(len(places), SHAPELESS)
        moved = places.copy()
        for size in (size for size in PATCH_SIZES if size <= len(points) / 200):
            patches = points[tree.query(places[waiting], size)[1]]
            centres = patches.mean(axis=1)
            patches -= centres[:, None]
            variances, axes = np.linalg.eigh(patches.mT @ patches)
            thickness = np.sqrt(variances[:, 0].clip(min=0) / variances[:, 1].clip(min=1e-20)) + 1 / size
            heights = ((places[waiting] - centres) * axes[..., 0]).sum(axis=1, keepdims=True)
            better = thickness < flattest[waiting]
            moved[waiting[better]] = (places[waiting] - heights * axes[..., 0])[better]
            flattest[waiting[better]] = thickness[better]
            waiting = waiting[thickness > FLAT]
        places = moved
    return _spread(places, count, 2 * noise)


def _spread(points: np.ndarray, count: int, width: float) -> np.ndarray:
    width = max(width, 0.01)
    while (excess := len((cells := cells_of(points, width))[0]) / count) > 1:
        width *= max(1.03, excess**0.5)
    return cell_means(points, cells[1])


def _inverse_distances(places: Tensor, points: Tensor, softening: float) -> Tensor:
    squares = torch.addmm(points.square().sum(dim=1) + softening**2, places, points.T, alpha=-2)
    return squares.add_(places.square().sum(dim=1, keepdim=True)).rsqrt_()


def _with_offsets(points: Tensor, moments: Tensor) -> Tensor:
    return torch.cat([moments, (points * moments).sum(dim=1, keepdim=True)], dim=1)


def _winding(cubes: Tensor, places: Tensor, points: Tensor, moments: Tensor) -> Tensor:
    """Σ (point − place) · moment / 4π r³, multiplied out so that it takes one matrix product."""
    sums = cubes @ _with_offsets(points, moments)
    return (sums[:, 3] - (places * sums[:, :3]).sum(dim=1)) / (4 * math.pi)
