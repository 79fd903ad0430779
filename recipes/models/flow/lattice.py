"""The permutohedral lattice (Adams et al. 2010) of a batch of clouds, by sorting and searching.

A vertex has four integer coordinates that sum to 0. The first three and the number of its cloud are packed into one
int64 key, so that a step on the lattice is an addition, and a sorted tensor of keys serves as a hash table.
"""

# Axes: N inputs of a level, H its vertices, F offsets in a kernel.

import itertools
import math
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from recipes.models.lookup import count
from recipes.models.transfers import send

BITS = 17
CLOUD = 1 << 3 * BITS
"""Added to a key, it gives the same vertex of the next cloud."""
MAX_CLOUDS = 1 << (63 - 3 * BITS)
MAX_KEY = (1 << BITS - 1) - 1024
"""The rest of the range is room for neighbours."""

SPREAD = 4 * math.sqrt(2 / 3)
_A = 0.7071067690849304
_B = 0.40824827551841736
_C = 0.28867512941360474
ELEVATION = ((_A, _B, _C), (-_A, _B, _C), (0, -2 * _B, _C), (0, 0, -0.8660253882408142))
"""Lays space into the lattice's plane. These are HPLFlowNet's float32 values, to the last bit."""

Links = list[tuple[Tensor, Tensor]]
"""For each offset of a kernel: the places that have a vertex there, and those vertices."""
MANY_LINKS = 500_000
"""More links than this are int32. A step keeps them all, and they are a good part of its memory."""


@dataclass
class Level:
    keys: Tensor
    """[H] in rising order, so cloud after cloud."""
    corners: Tensor
    """[N, 4] vertices of the cell that each input is in."""
    weights: Tensor
    """[N, 4] its barycentric weights."""
    residuals: Tensor
    """[N, 4] from the cell's first corner to the input, in the lattice's coordinates."""

    def head(self, num_inputs: int, num_vertices: int) -> "Level":
        """The level of the first clouds alone."""
        return Level(self.keys[:num_vertices], *(x[:num_inputs] for x in (self.corners, self.weights, self.residuals)))

    def by_vertex(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """All corners in the order of their vertices: [4·N] inputs, vertices and weights, and [H] first places."""
        vertices, order = self.corners.flatten().sort(stable=True)
        counts = count(vertices, len(self.keys))
        return order // 4, vertices, self.weights.flatten().index_select(0, order), counts.cumsum(0) - counts


def farthest(scales: list[float]) -> float:
    """How far from the origin a point may be. Each level's vertices lie up to a cell farther out than its inputs."""
    return MAX_KEY / (SPREAD * max(scales)) - sum(2 / scale for scale in scales)


@torch.no_grad()
def build_levels(points: Tensor, clouds: Tensor, scales: list[float]) -> list[Level]:
    """A level for each scale, from [N, 3] points and the [N] numbers of their clouds.

    A level's inputs are the vertices of the one before, and so lie on the faces of its cells, where the last bit
    decides. The arithmetic is therefore spelt out term by term, and is the same on every device.
    """
    if points.is_mps:  # It has no float64.
        levels = build_levels(points.cpu(), clouds.cpu(), scales)
        return [Level(*(x.to(points.device) for x in vars(level).values())) for level in levels]
    levels = []
    positions = points.float()
    elevation = send(ELEVATION, positions)
    for scale in scales:
        scaled = (positions * scale).double()
        elevated = positions.new_zeros(len(positions), 4)
        for axis in range(3):  # A fused multiply-add.
            elevated = (elevated.double() + elevation[:, axis].double() * scaled[:, axis, None]).float()
        levels.append(_level(elevated * SPREAD, clouds))
        keys = levels[-1].keys
        coordinates = [(keys >> shift * BITS) % (1 << BITS) - (1 << BITS - 1) for shift in (2, 1, 0)]
        divisor = send([SPREAD * scale], elevation)  # Dividing by a Python number may multiply by its inverse.
        positions = elevation.new_zeros(len(keys), 3)
        clouds = keys // CLOUD
        for row, coordinate in zip(elevation, [*coordinates, -sum(coordinates)], strict=True):
            positions = positions + (coordinate / divisor)[:, None] * row
    return levels


def _level(elevated: Tensor, clouds: Tensor) -> Level:
    nearest = 4 * (elevated / 4).round()
    rank = (elevated - nearest).argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    rank += (nearest.sum(dim=1, keepdim=True) / 4).long()
    wrap = 4 * rank.div(4, rounding_mode="floor")
    rank = rank - wrap
    nearest = nearest - wrap
    residuals = elevated - nearest
    ranked = torch.empty_like(residuals).scatter_(1, rank, residuals) / 4
    weights = torch.cat([ranked[:, 3:] + (1 - ranked[:, :1]), ranked.flip(1).diff(dim=1)], dim=1)
    corner = torch.arange(4, device=rank.device)[:, None]
    coordinates = nearest.long()[:, None] + corner - 4 * (rank[:, None] + corner > 3)  # [N, 4 corners, 4]
    keys, corners = (clouds[:, None] * CLOUD + _pack(coordinates + (1 << BITS - 1))).unique(return_inverse=True)
    return Level(keys, corners, weights, residuals)


def _pack(coordinates: Tensor) -> Tensor:
    return (coordinates[..., 0] * (1 << BITS) + coordinates[..., 1]) * (1 << BITS) + coordinates[..., 2]


def kernel_size(radius: int) -> int:
    return (radius + 1) ** 4 - radius**4


@cache
def offsets(radius: int, device: torch.device) -> Tensor:
    """[F] steps from a key to its neighbours, in the order of a kernel's weights. The first is no step."""
    return _pack(_steps(radius)).to(device)


def displacements(radius: int) -> Tensor:
    """[F, 3] the same steps in space, at a scale of 1."""
    return _steps(radius).float() @ torch.tensor(ELEVATION) / SPREAD


def _steps(radius: int) -> Tensor:
    counts = torch.tensor([n for n in itertools.product(range(radius + 1), repeat=4) if 0 in n])
    return 4 * counts - counts.sum(dim=1, keepdim=True)


def link(places: Tensor, keys: Tensor, radius: int) -> Links:
    """Which of the vertices `keys` are around each of `places`, which need not be vertices themselves."""
    device = keys.device
    places = _searchable(places)
    keys = _searchable(keys)
    wanted = offsets(radius, keys.device)[:, None] + places  # [F, places]
    found = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
    exists = keys[found] == wanted
    counts = exists.sum(dim=1).tolist()
    offset, place = exists.nonzero_static(size=sum(counts)).T.contiguous()
    kind = torch.int32 if len(place) > MANY_LINKS else torch.int64
    place, vertex = place.to(device, kind), found[offset, place].to(device, kind)
    return list(zip(place.split(counts), vertex.split(counts), strict=True))


def displaced(keys: Tensor, radius: int) -> tuple[Tensor, Tensor]:
    """The keys of all places that are an offset away from one of [H] `keys`, and [H, F] which of them each is."""
    own = _searchable(keys)
    places, which = (own[:, None] + offsets(radius, own.device)).unique(return_inverse=True)
    return places.to(keys.device), which.to(keys.device)


def _searchable(keys: Tensor) -> Tensor:
    """MPS cannot be relied on to sort and search integers of more than 32 bits."""
    return keys.cpu() if keys.is_mps else keys
