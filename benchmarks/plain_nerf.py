"""Classic NeRF written the obvious way: the baseline of the benchmarks, and an oracle for the tests."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipes.models.radiance.classic import Network


def encode(values: Tensor, frequencies: int) -> Tensor:
    return torch.cat(
        [values] + [wave(values * 2**k) for k in range(frequencies) for wave in (torch.sin, torch.cos)], -1
    )


def query(network: Network, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """Uses no more of `network` than its weights."""
    spec = network.spec
    directions = directions[:, None].expand_as(points)
    inputs = hidden = encode(points.flatten(0, 1), spec.frequencies)
    for index, layer in enumerate(network.trunk):
        assert isinstance(layer, nn.Linear)
        hidden = F.linear(hidden, layer.weight, layer.bias).relu_()
        hidden = torch.cat([inputs, hidden], -1) if index == 4 else hidden
    seen = torch.cat([network.feature(hidden), encode(directions.flatten(0, 1), spec.direction_frequencies)], -1)
    colors = torch.sigmoid(network.color(torch.relu(network.view(seen))))
    return network.density(hidden).view(points.shape[:2]), colors.view(points.shape)


def march(network: Network, origins: Tensor, directions: Tensor, depths: Tensor) -> tuple[Tensor, Tensor]:
    """Colours on white, and the samples' weights."""
    speed = directions.norm(dim=-1, keepdim=True)
    density, colors = query(network, origins[:, None] + depths[..., None] * directions[:, None], directions / speed)
    lengths = torch.cat([depths.diff(), torch.full_like(depths[:, :1], 1e10)], -1) * speed
    alpha = 1 - torch.exp(-torch.relu(density) * lengths)
    weights = alpha * torch.cumprod(torch.cat([torch.ones_like(alpha[:, :1]), 1 - alpha + 1e-10], -1), -1)[:, :-1]
    return (weights[..., None] * colors).sum(1) + 1 - weights.sum(1, keepdim=True), weights


def render(coarse: Network, fine: Network, origins: Tensor, directions: Tensor, jitter: bool) -> tuple[Tensor, Tensor]:
    """Coarse and fine colours, between depths 2 and 6."""
    spec = coarse.spec
    device = origins.device
    depths = torch.linspace(2, 6, spec.samples, device=device).expand(len(origins), -1)
    quantiles = torch.linspace(0, 1, spec.fine_samples, device=device).repeat(len(origins), 1)
    if jitter:
        middles = (depths[:, 1:] + depths[:, :-1]) / 2
        low = torch.cat([depths[:, :1], middles], -1)
        high = torch.cat([middles, depths[:, -1:]], -1)
        depths = low + (high - low) * torch.rand_like(low)
        quantiles = torch.rand_like(quantiles)
    coarse_color, weights = march(coarse, origins, directions, depths)

    edges = (depths[:, 1:] + depths[:, :-1]) / 2
    masses = weights[:, 1:-1].detach() + 1e-5
    cdf = torch.cat([torch.zeros_like(masses[:, :1]), (masses / masses.sum(-1, keepdim=True)).cumsum(-1)], -1)
    count = torch.searchsorted(cdf, quantiles, right=True)
    below = (count - 1).clamp(min=0)
    above = count.clamp(max=spec.samples - 2)
    mass = cdf.gather(1, above) - cdf.gather(1, below)
    share = (quantiles - cdf.gather(1, below)) / torch.where(mass < 1e-5, 1, mass)
    more = edges.gather(1, below) + share * (edges.gather(1, above) - edges.gather(1, below))
    return coarse_color, march(fine, origins, directions, torch.cat([depths, more], -1).sort().values)[0]


def loss(coarse: Network, fine: Network, origins: Tensor, directions: Tensor, truth: Tensor, jitter: bool) -> Tensor:
    colors = render(coarse, fine, origins, directions, jitter)
    return F.mse_loss(colors[0], truth) + F.mse_loss(colors[1], truth)
