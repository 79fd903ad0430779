"""IF-Net's encoder (Chibane et al. 2020): a cloud becomes voxels, and those a pyramid of features to read anywhere.

Axes: B shapes, P input points, N query points, S side of a volume, C its channels, F features of a query,
H width of the layer that takes them.
Points lie in [-0.5, 0.5]³, whose corners are the corner nodes of every volume.
"""

from typing import ClassVar, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor, nn

from common.spec import Settings
from recipes.models.lookup import WeightedRows

CHANNELS = {
    "five_level": ((16,), (32, 32), (64, 64), (128, 128), (128, 128)),
    "three_level": ((32, 64), (128, 128), (128, 128)),
    "none": (),
}
"""Output channels of each level's convolutions."""
STEP = {"five_level": 0.0722 / 2, "three_level": 0.035 / 2}
NEIGHBOURS = ((0, 0, 0), (0, 0, -1), (0, 0, 1), (0, -1, 0), (0, 1, 0), (-1, 0, 0), (1, 0, 0))
"""Each volume is read at a query and at these multiples of `STEP` from it."""


class EncoderSpec(Settings):
    architecture: ClassVar[tuple[str, ...]] = ("kind", "width")
    """The keys that give trained weights their meaning."""

    kind: Literal["five_level", "three_level", "none"] = "five_level"
    """five_level: FS-SDF's. three_level: IF-Net's for 32³ voxels. none: plain MetaSDF, which reads coordinates."""
    voxels: int = Field(default=32, ge=4, le=512)
    """Side of the voxel grid."""
    width: PositiveFloat = 1.0
    """Multiplies every number of channels."""
    norm: Literal["fixed", "batch"] = "fixed"
    """fixed: normalise by statistics measured once, before training. batch: as the originals train."""

    @model_validator(mode="after")
    def _enough_voxels(self) -> Self:
        least = 32 if self.norm == "batch" else 16  # Batch statistics of one shape need more than one node.
        if self.kind == "five_level" and self.voxels < least:
            raise ValueError(f"five levels with a {self.norm} norm need voxels of {least} or more")
        return self

    @property
    def channels(self) -> list[list[int]]:
        return [[max(1, round(self.width * count)) for count in level] for level in CHANNELS[self.kind]]

    @property
    def volume_channels(self) -> list[int]:
        return [1] + [level[-1] for level in self.channels]


class Level(nn.Module):
    """Convolutions, each followed by ReLU, and then a norm."""

    def __init__(self, inputs: int, channels: list[int]) -> None:
        super().__init__()
        sizes = zip([inputs, *channels], channels, strict=False)
        self.convs = nn.ModuleList(nn.Conv3d(before, after, 3, padding=1) for before, after in sizes)
        self.norm = nn.BatchNorm3d(channels[-1])

    def forward(self, volume: Tensor, calibrate: bool) -> Tensor:
        for conv in self.convs:
            if volume.is_cpu and volume.shape[-1] == 2:  # There, PyTorch 2.13's bfloat16 weight gradient is garbage.
                with torch.autocast("cpu", enabled=False):
                    volume = F.relu(conv(volume.to(torch.promote_types(volume.dtype, torch.float32))), inplace=True)
            else:
                volume = F.relu(conv(volume), inplace=True)
        if calibrate:
            variance, mean = torch.var_mean(volume.detach(), dim=(0, 2, 3, 4), correction=0)
            # A channel that is silent now must not be amplified without bound once it speaks.
            self.norm.running_mean = mean
            self.norm.running_var = variance.clamp(min=variance.mean() / 10)
        return self.norm(volume)


class Encoder(nn.Module):
    shifts: Tensor

    def __init__(self, spec: EncoderSpec) -> None:
        super().__init__()
        self.spec = spec
        self.num_features = len(NEIGHBOURS) * sum(spec.volume_channels)
        self.levels = nn.ModuleList(map(Level, spec.volume_channels, spec.channels))
        self.register_buffer("shifts", torch.tensor(NEIGHBOURS, dtype=torch.int8), persistent=False)
        self.train()

    def train(self, mode: bool = True) -> Self:
        """Only batch normalisation has a training mode, and not when it is frozen."""
        return super().train(mode and self.spec.norm == "batch" and next(self.parameters()).requires_grad)

    def forward(self, clouds: Tensor, calibrate: bool = False) -> list[Tensor]:
        """Volumes [B, S, S, S, C] for [B, P, 3] clouds. `calibrate` first sets each norm's statistics from them."""
        volumes = [voxelize(clouds, self.spec.voxels)[..., None].permute(0, 4, 1, 2, 3)]  # Channels last in memory.
        for index, level in enumerate(self.levels):
            volumes.append(level(F.max_pool3d(volumes[-1], 2) if index else volumes[-1], calibrate))
        return [volume.permute(0, 2, 3, 4, 1).to(clouds.dtype).contiguous() for volume in volumes]

    def features(self, volumes: list[Tensor], points: Tensor) -> Tensor:
        """[B, N, F] for [B, N, 3] points, ordered by volume, then neighbour, then channel."""
        stencils = {}
        features = []
        for volume in volumes:
            side = volume.shape[1]
            if side not in stencils:
                stencils[side] = self._stencil(points, side)
            features.append(WeightedRows.apply(volume.flatten(0, 3), *stencils[side]).view(*points.shape[:2], -1))
        return torch.cat(features, dim=-1)

    def project(self, volumes: list[Tensor], weight: Tensor) -> list[Tensor]:
        """Each volume's nodes times their part of a [H, F] or [B, H, F] matrix, as [B, S, S, S, 7, H]."""
        parts = weight.split([len(NEIGHBOURS) * volume.shape[-1] for volume in volumes], dim=-1)
        tables = []
        for volume, part in zip(volumes, parts, strict=True):
            columns = part.unflatten(-1, (len(NEIGHBOURS), -1)).transpose(-3, -1).flatten(-2)  # […, C, 7·H]
            table = (volume.flatten(1, 3) @ columns).to(volume.dtype)
            tables.append(table.view(*volume.shape[:4], len(NEIGHBOURS), -1))
        return tables

    def projected_features(self, table: Tensor, points: Tensor) -> Tensor:
        """[B, N, H] a volume's features times the matrix, from `project`. Both are linear, so either may come first."""
        nodes, weights = self._stencil(points, table.shape[1])
        neighbour = torch.arange(len(NEIGHBOURS), dtype=nodes.dtype, device=nodes.device)[:, None]
        rows = (nodes.view(-1, len(NEIGHBOURS), 8) * len(NEIGHBOURS) + neighbour).flatten(1)  # [B·N, 7·8]
        return WeightedRows.apply(table.flatten(0, 4), rows, weights.view_as(rows)).view(*points.shape[:2], -1)

    def _stencil(self, points: Tensor, side: int) -> tuple[Tensor, Tensor]:
        positions = points[:, :, None] + STEP[self.spec.kind] * self.shifts.to(points)  # [B, N, 7, 3]
        return trilinear_stencil(positions, side, zero_outside=self.spec.kind == "three_level")


def voxelize(clouds: Tensor, side: int) -> Tensor:
    """[B, S, S, S], indexed by x, y, z: 1 at the node nearest to each point of [B, P, 3] clouds."""
    x, y, z = ((clouds + 0.5) * (side - 1)).round().clamp(0, side - 1).long().unbind(-1)
    return clouds.new_zeros(len(clouds), side**3).scatter_(1, (x * side + y) * side + z, 1.0).view(-1, side, side, side)


def trilinear_stencil(positions: Tensor, side: int, zero_outside: bool) -> tuple[Tensor, Tensor]:
    """[M, 8] indices into a batch's flattened volumes, and their weights, for the M positions of [B, …, 3].

    Outside the cube a volume is zero, or else has the value of its nearest border.
    """
    grid = ((positions + 0.5) * (side - 1)).flatten(0, -2)
    grid = _transposed(grid)  # [3, M]: long rows keep this vectorised.
    grid = grid if zero_outside else grid.clamp(0, side - 1)
    nodes = torch.stack([grid.floor(), grid.floor() + 1], dim=1)  # [3, 2, M]
    clamped = nodes.clamp(0, side - 1)
    wx, wy, wz = (1 - (nodes - grid[:, None]).abs()) * (nodes == clamped)
    kind = torch.int32 if len(positions) * side**3 < 2**31 else torch.int64  # The shorter sorts faster.
    x, y, z = clamped.to(kind)
    shape = torch.arange(len(positions), dtype=kind, device=grid.device).repeat_interleave(
        grid.shape[1] // len(positions)
    )
    indices = (((shape * side + x) * side)[:, None] + y)[:, :, None] * side + z  # [2, 2, 2, M]
    weights = (wx[:, None] * wy)[:, :, None] * wz
    return _transposed(indices.view(8, -1)), _transposed(weights.view(8, -1))


def _transposed(matrix: Tensor) -> Tensor:
    return matrix[None].mT.contiguous()[0]  # For two axes PyTorch has a special copy, which is slow on narrow matrices.
