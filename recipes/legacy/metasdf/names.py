"""What the originals call each tensor, and in which order they keep them."""

import torch
from torch import Tensor

from recipes.models.ifnet import NEIGHBOURS
from recipes.models.metasdf import RateKind, rate_name

LEVELS = {
    "five_level": [(["conv_in"], "conv_in_bn"), *(([f"conv_{n}", f"conv_{n}_1"], f"conv{n}_1_bn") for n in range(4))],
    "three_level": [([f"conv_{n}", f"conv_{n}_1"], f"conv{n}_1_bn") for n in (1, 2, 3)],
    "none": [],
}
"""Each level's convolutions and norm."""
STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def encoder_names(kind: str) -> dict[str, str]:
    """Their names by ours: all convolutions, then all norms."""
    convs: dict[str, str] = {}
    norms: dict[str, str] = {}
    for index, (their_convs, their_norm) in enumerate(LEVELS[kind]):
        ours = f"encoder.levels.{index}"
        for number, conv in enumerate(their_convs):
            convs |= {f"{ours}.convs.{number}.{key}": f"{conv}.{key}" for key in ("weight", "bias")}
        norms |= {f"{ours}.norm.{key}": f"{their_norm}.{key}" for key in ("weight", "bias", *STATISTICS)}
    return convs | norms


def layer_names(num_layers: int) -> list[str]:
    """Our names of the decoder's tensors."""
    return [f"decoder.layers.{index}.{key}" for index in range(num_layers) for key in ("weight", "bias")]


def meta_names(num_layers: int, encoded: bool, rates: RateKind, num_steps: int) -> dict[str, str]:
    """Their names by ours for a meta-learnt decoder. Sines and cosines, if `encoded`, take their first layer number."""
    names = {"rates.all": "lr"} if rates in ("static", "global") else {}
    names |= {"inner_sigma": "sigma", "outer_sigma": "sigma_outer"}
    for index, ours in enumerate(layer_names(num_layers)):
        names[ours] = f"hypo_module.net.{index // 2 * 2 + encoded}.{ours.rpartition('.')[2]}"
    for tensor in range(2 * num_layers):
        for step in range(num_steps):
            number = {"per_step": step, "simple_per_parameter": tensor, "per_parameter": f"{tensor}.{step}"}
            if rates in number:
                names[f"rates.{rate_name(rates, tensor, step)}"] = f"lr.{number[rates]}"
    return names


def feature_order(volume_channels: list[int]) -> Tensor:
    """For each of our features, its number in the originals, who count by channel and then by neighbour."""
    numbers = torch.arange(sum(volume_channels) * len(NEIGHBOURS)).view(-1, len(NEIGHBOURS))
    return torch.cat([volume.T.flatten() for volume in numbers.split(volume_channels)])


def reorder_features(tensors: dict[str, Tensor], order: Tensor) -> dict[str, Tensor]:
    """Reorder the columns of the first layer's weight, its rates and the moments of both. Names are ours."""
    first = ("decoder.layers.0.weight", "rates.tensor0_")
    return {
        name: x[:, order].contiguous() if name.startswith(first) and x.shape[1:] == order.shape else x
        for name, x in tensors.items()
    }
