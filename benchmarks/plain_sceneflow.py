"""HPLFlowNet written the obvious way: the baseline of the benchmarks, and an oracle for the tests.

The lattice is a dictionary. Every convolution gathers all of its neighbours, and the correlation all 225.
"""

import functools
import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from recipes.models.flow.hplflownet import HPLFlowNet
from recipes.models.flow.lattice import ELEVATION

Key = tuple[int, ...]


@dataclass
class PlainLevel:
    vertices: dict[Key, int] = field(default_factory=dict)
    corners: list[list[int]] = field(default_factory=list)
    weights: list[list[float]] = field(default_factory=list)
    residuals: list[list[float]] = field(default_factory=list)

    def around(self, keys: np.ndarray) -> Tensor:
        """The number of each of […, 4] keys; −1 where there is no vertex."""
        found = [self.vertices.get(key, -1) for key in map(tuple, keys.reshape(-1, 4).tolist())]
        return torch.tensor(found).view(keys.shape[:-1])

    @property
    def keys(self) -> np.ndarray:
        return np.array(list(self.vertices))


def plain_levels(points: np.ndarray, scales: list[float]) -> list[PlainLevel]:
    levels = []
    elevation = np.array(ELEVATION, np.float32)
    spread = 4 * math.sqrt(2 / 3)
    for scale in scales:
        level = PlainLevel()
        scaled = points * np.float32(scale)
        sums = np.zeros((len(points), 4), np.float32)
        for axis in range(3):
            sums = (sums + np.outer(scaled[:, axis].astype(float), elevation[:, axis].astype(float))).astype(np.float32)
        for elevated in np.float32(spread) * sums:
            nearest = 4 * np.round(elevated / 4)
            rank = np.argsort(np.argsort(nearest - elevated, kind="stable")) + int(nearest.sum()) // 4
            wrap = 4 * (rank < 0).astype(int) - 4 * (rank >= 4)
            rank = rank + wrap
            nearest = (nearest + wrap).astype(np.float32)
            residual = elevated - nearest
            ranked = residual[np.argsort(rank)] / 4
            keys = [tuple((nearest.astype(int) + k - 4 * (rank + k > 3)).tolist()) for k in range(4)]
            level.corners.append([level.vertices.setdefault(key, len(level.vertices)) for key in keys])
            level.weights.append([ranked[3] + (1 - ranked[0]), *(ranked[3 - k] - ranked[4 - k] for k in (1, 2, 3))])
            level.residuals.append(residual.tolist())
        levels.append(level)
        shrunk = level.keys.astype(np.float32) / np.float32(spread * scale)
        points = functools.reduce(np.add, (shrunk[:, row, None] * elevation[row] for row in range(4)))
    return levels


def plain_offsets(radius: int) -> np.ndarray:
    return np.array([4 * np.array(n) - sum(n) for n in itertools.product(range(radius + 1), repeat=4) if 0 in n])


class PlainFlow:
    """One pair's lattices, made ahead as the original's loader does. A call uses only the layers of `model`."""

    def __init__(self, model: HPLFlowNet, source: Tensor, target: Tensor) -> None:
        self.model = model
        self.clouds = (source, target)
        device = source.device
        self.tables: list[list[dict[str, Tensor]]] = []
        lattices = (plain_levels(cloud.cpu().numpy(), model.spec.scales) for cloud in self.clouds)
        for index, ((_, radius, displacement, patch), *levels) in enumerate(
            zip(model.spec.rows, *lattices, strict=True)
        ):
            tables = [
                {name: torch.tensor(getattr(x, name)) for name in ("corners", "weights", "residuals")} for x in levels
            ]
            for table, level in zip(tables, levels, strict=True):
                table["around"] = level.around(level.keys[:, None] + plain_offsets(radius))
            if index >= 2:
                patches = levels[0].keys[:, None] + plain_offsets(patch)  # [H, J, 4]
                tables[0]["patch"] = levels[0].around(patches)
                tables[1]["patch"] = levels[1].around(patches[:, None] + plain_offsets(displacement)[:, None])
            self.tables.append([{name: x.to(device) for name, x in table.items()} for table in tables])

    def __call__(self) -> Tensor:
        model = self.model
        compared = None
        skips = []
        features = [self._layers(model.embed, cloud) for cloud in self.clouds]
        stages: list[Any] = list(model.stages)
        onward = [[tables[0]["residuals"]] for tables in self.tables[1:]] + [[]]
        for stage, tables, residuals in zip(stages, self.tables, onward, strict=True):
            features = [
                self._layers(
                    stage.down, _gather(self._splat(torch.cat([table["residuals"], x], 1), table), table["around"])
                )
                for x, table in zip(features, tables, strict=True)
            ]
            if stage.correlation:
                own = features[0] if compared is None else torch.cat([self._splat(compared, tables[0]), features[0]], 1)
                here = _gather(own, tables[0]["patch"])
                there = _gather(features[1], tables[1]["patch"])
                both = torch.cat([here[:, None].expand(-1, there.shape[1], -1, -1), there], -1)  # [H, F, J, C]
                compared = self._layers(stage.correlation.blur, self._layers(stage.correlation.match, both))
                compared = (
                    self._layers(stage.refine, torch.cat([*residuals, compared], 1)) if stage.refine else compared
                )
            skips.append([features[0]] if compared is None else [compared, features[0]])
        coarser: list[Tensor] = []
        for stage, (table, _), residuals, skip in reversed(list(zip(stages, self.tables, onward, skips, strict=True))):
            blurred = self._layers(stage.up, _gather(torch.cat([*residuals, *coarser, *skip], 1), table["around"]))
            sliced = (table["weights"][..., None] * _gather(blurred, table["corners"])).sum(1)
            coarser = [sliced if stage.bias is None else sliced + stage.bias]
        return self._layers(model.head, coarser[0])

    def _splat(self, features: Tensor, table: dict[str, Tensor]) -> Tensor:
        corners = table["corners"].flatten()
        weights = table["weights"]
        count = len(table["around"])
        shares = (weights[..., None] * features[:, None]).flatten(0, 1)
        sums = features.new_zeros(count, features.shape[1]).index_add(0, corners, shares)
        totals = weights.new_zeros(count).index_add(0, corners, weights.flatten())
        return sums / (totals[:, None] + 1e-5) if self.model.spec.normalize else sums

    def _layers(self, stack: Any, features: Tensor) -> Tensor:
        for index, layer in enumerate(stack):
            if layer.weight.ndim == 3:
                features = F.linear(features.flatten(-2), layer.weight.transpose(0, 1).flatten(1), layer.bias)
            else:
                features = F.linear(features, layer.weight, layer.bias)
            if index < len(stack) - 1 or stack.closed:
                features = F.leaky_relu(features, 0.1 if self.model.spec.leaky else 0.0, inplace=True)
        return features


def _gather(features: Tensor, rows: Tensor) -> Tensor:
    """Row −1 is zeros."""
    return F.pad(features, (0, 0, 1, 0)).index_select(0, rows.flatten() + 1).view(*rows.shape, -1)
