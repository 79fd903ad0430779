"""FS-SDF written the obvious way: the baseline of the benchmarks and an oracle of the tests.

As in the original, features come from `grid_sample`, and the encoder runs each time that they are asked for.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipes.legacy.metasdf.names import feature_order, reorder_features
from recipes.models.ifnet import voxelize
from recipes.models.metasdf import MetaSDF

CHANNELS = ((1, 16), (16, 32, 32), (32, 64, 64), (64, 128, 128), (128, 128, 128))
STEP = 0.0722


class PlainFsSdf(nn.Module):
    """The five-level network with a rate for each weight and step, holding copies of one of our models' tensors."""

    def __init__(self, model: MetaSDF) -> None:
        super().__init__()
        assert model.encoder
        self.voxels = model.encoder.spec.voxels
        self.num_steps = model.inner.steps
        self.convs = nn.ModuleList(nn.Conv3d(a, b, 3, padding=1) for level in CHANNELS for a, b in pairwise(level))
        self.norms = nn.ModuleList(nn.BatchNorm3d(level[-1]) for level in CHANNELS)
        for kind, copies in ((nn.Conv3d, self.convs), (nn.BatchNorm3d, self.norms)):
            for copy, ours in zip(copies, (m for m in model.modules() if isinstance(m, kind)), strict=True):
                copy.load_state_dict(ours.state_dict())
        tensors = reorder_features(model.state_dict(), feature_order(model.encoder.spec.volume_channels).argsort())
        self.weights = nn.ParameterList(x.clone() for name, x in tensors.items() if name.startswith("decoder."))
        self.rates = nn.ParameterList(x.clone() for name, x in tensors.items() if name.startswith("rates."))

    def features(self, clouds: Tensor, points: Tensor) -> Tensor:
        """[B, N, F] at [B, N, 3] points."""
        shifts = [[0.0] * 3] + [[sign * STEP * (k == axis) for k in range(3)] for axis in range(3) for sign in (-1, 1)]
        grid = (2 * points.flip(-1))[:, None, None] + points.new_tensor(shifts)[:, None]  # [B, 1, 7, N, 3]
        volumes = [voxelize(clouds, self.voxels)[:, None]]
        convs = iter(self.convs)
        for index, (level, norm) in enumerate(zip(CHANNELS, self.norms, strict=True)):
            x = F.max_pool3d(volumes[-1], 2) if index else volumes[-1]
            for _ in level[1:]:
                x = next(convs)(x).relu_()
            volumes.append(norm(x))
        read = [F.grid_sample(volume, grid, padding_mode="border", align_corners=True) for volume in volumes]
        return torch.cat(read, dim=1).flatten(1, 3).transpose(1, 2)

    def decode(self, x: Tensor, weights: list[Tensor]) -> Tensor:
        for index in range(0, len(weights), 2):
            x = torch.baddbmm(weights[index + 1][:, None], x.relu_() if index else x, weights[index].mT)
        return x[..., 0].tanh()

    def adapt(self, clouds: Tensor, divisor: float) -> list[Tensor]:
        features = self.features(clouds, clouds)
        weights = [tensor.expand(len(clouds), *tensor.shape) for tensor in self.weights]
        for step in range(self.num_steps):
            gradients = torch.autograd.grad(
                self.decode(features, weights).abs().sum() / divisor, weights, create_graph=True
            )
            rates = list(self.rates)[step :: self.num_steps]
            weights = [
                tensor - rate * gradient for tensor, rate, gradient in zip(weights, rates, gradients, strict=True)
            ]
        return weights

    def loss(self, clouds: Tensor, queries: Tensor, divisor: float) -> Tensor:
        sdf = self.decode(self.features(clouds, queries[..., :3]), self.adapt(clouds, divisor))
        return (sdf - queries[..., 3]).abs().sum() / len(clouds)
