"""The network of MetaSDF and FS-SDF: a decoder whose weights are adapted to each shape, and its learnt rates.

Axes: B shapes, N points, F inputs of the decoder, O its outputs.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from common.spec import Settings
from recipes.models.ifnet import NEIGHBOURS, Encoder, EncoderSpec
from recipes.models.linear import linear

NUM_OCTAVES = 5
PROJECTED_CHANNELS = 64
"""With fewer channels, a volume's features are cheaper to read than their product with the first layer."""

RateKind = Literal["static", "global", "per_step", "simple_per_parameter", "per_parameter"]
Weights = list[Tensor]
"""Weight and bias of each layer in turn. Adapted ones have a leading axis B."""


class DecoderSpec(Settings):
    architecture: ClassVar[tuple[str, ...]] = ("dims", "kind", "loss")
    """The keys that give trained weights their meaning."""

    dims: tuple[PositiveInt, ...] = Field(default=(256, 256, 256), min_length=1)
    """Widths of the hidden layers."""
    kind: Literal["relu", "pe"] = "relu"
    """Without an encoder: read coordinates as they are (relu), or with their sines and cosines (pe)."""
    loss: Literal["l1", "composite"] = "l1"
    """l1: one output, the distance. composite, without an encoder: a sign and a distance, with learnt weights."""


class InnerSpec(Settings):
    steps: int = Field(default=5, ge=1, le=1000)
    """Gradient steps on each shape."""
    rates: RateKind = "per_parameter"
    """One fixed rate (static), or learnt ones: one in all (global), one for each step (per_step), for each tensor
    (simple_per_parameter), or for each weight and step (per_parameter)."""
    lr: NonNegativeFloat = 1e-4
    """What every rate starts at."""
    first_order: bool = False
    """Treat the gradients of all steps but the last as constants: less memory, a rougher meta-gradient."""
    divisor: PositiveFloat = 8.0
    """With an encoder, the inner loss is a sum over `points` points divided by this. FS-SDF uses its batch size."""
    points: PositiveInt | None = None
    """In training, the inner steps see only this many points of the context, which is quicker."""
    huber: PositiveFloat | None = None
    """The inner loss is instead the mean Huber loss of the errors in units of this distance, and `divisor` plays no
    part. Steps then shrink with the error, where those on the originals' absolute error overshoot."""


def rate_name(kind: RateKind, tensor: int, step: int) -> str:
    """Which rate moves a tensor at an inner step."""
    names = {"per_step": f"step{step}", "simple_per_parameter": f"tensor{tensor}"}
    return f"tensor{tensor}_step{step}" if kind == "per_parameter" else names.get(kind, "all")


def first_rates(inner: InnerSpec, weights: Weights) -> dict[str, Tensor]:
    shapes = [tensor.shape if inner.rates == "per_parameter" else (1,) for tensor in weights]
    return {
        rate_name(inner.rates, index, step): torch.full(shape, inner.lr)
        for index, shape in enumerate(shapes)
        for step in range(inner.steps)
    }


class Decoder(nn.Module):
    """Linear layers with ReLU between them, applied with any weights."""

    def __init__(self, spec: DecoderSpec, num_inputs: int, geometric_start: bool) -> None:
        super().__init__()
        sizes = [num_inputs, *spec.dims, 2 if spec.loss == "composite" else 1]
        layers = [nn.Linear(before, after) for before, after in pairwise(sizes)]
        self.layers = nn.ModuleList(layers)
        self.on_points = geometric_start
        if geometric_start:  # Roughly the distance from the origin (Atzmon and Lipman 2020).
            for layer in layers:
                nn.init.normal_(layer.weight, std=math.sqrt(2 / layer.out_features))
                nn.init.zeros_(layer.bias)
            nn.init.constant_(layers[-1].weight, math.sqrt(math.pi / sizes[-2]))

    def forward(self, inputs: Tensor, weights: Weights | None = None, added: Sequence[Tensor] = ()) -> Tensor:
        """[B, N, O] from [B, N, F], by default with the weights that all shapes start from.

        `added` are further terms of the first layer.
        """
        x = inputs
        weights = weights or list(self.parameters())
        for index, (weight, bias) in enumerate(zip(weights[::2], weights[1::2], strict=True)):
            x = F.relu(x) if index else x
            # Half precision would blur the coordinates that a decoder without an encoder is given.
            with torch.autocast(x.device.type, enabled=False) if self.on_points and not index else nullcontext():
                x = linear(x, weight, bias) if weight.ndim == 2 else torch.baddbmm(bias[:, None], x, weight.mT)
            x = x if index else sum(added, x)
        return x.to(inputs.dtype)


class MetaSDF(nn.Module):
    meta_trained: Tensor
    """False until meta-training begins. Until then the rates mean nothing, and nothing is adapted."""
    alignment: Any = None
    """For a model that learnt from aligned shapes: what turns an input as they were."""

    def __init__(self, encoder: EncoderSpec, decoder: DecoderSpec, inner: InnerSpec) -> None:
        super().__init__()
        self.encoder = None if encoder.kind == "none" else Encoder(encoder)
        self.inner = inner
        self.octaves = NUM_OCTAVES * (decoder.kind == "pe")
        num_inputs = self.encoder.num_features if self.encoder else 3 + 6 * self.octaves
        self.decoder = Decoder(decoder, num_inputs, geometric_start=self.encoder is None)
        rates = first_rates(inner, list(self.decoder.parameters())).items()
        self.rates = nn.ParameterDict([(name, nn.Parameter(rate, inner.rates != "static")) for name, rate in rates])
        composite = decoder.loss == "composite"
        self.inner_sigma = nn.Parameter(torch.ones(2)) if composite else None
        self.outer_sigma = nn.Parameter(torch.ones(2)) if composite else None
        self.register_buffer("meta_trained", torch.tensor(False))

    def rate(self, tensor: int, step: int) -> Tensor:
        """Steps beyond those trained repeat the last rates."""
        return self.rates[rate_name(self.inner.rates, tensor, min(step, self.inner.steps - 1))]

    def encode(self, clouds: Tensor) -> list[Tensor]:
        """What `inputs` needs to know of [B, P, 3] clouds: their feature volumes, if there is an encoder."""
        return self.encoder(clouds) if self.encoder else []

    def inputs(self, volumes: list[Tensor], points: Tensor) -> Tensor:
        """[B, N, F] for the decoder at [B, N, 3] points."""
        if self.encoder:
            return self.encoder.features(volumes, points)
        waves = [wave(points * 2**octave) for octave in range(self.octaves) for wave in (torch.sin, torch.cos)]
        return torch.cat([points, *waves], dim=-1)

    def field(self, volumes: list[Tensor], weights: Weights | None, num_points: int) -> Callable[[Tensor], Tensor]:
        """`decoder(inputs(volumes, points), weights)` as a function, for about `num_points` points in all.

        Most of the decoder's work is its first layer on the coarse volumes. If those have far fewer nodes than there
        are points, the layer is applied to the nodes, once.
        """
        first, *others = weights or self.decoder.parameters()
        fine = [x for x in volumes if x.shape[-1] < PROJECTED_CHANNELS or 4 * x.shape[1] ** 3 > num_points]
        if (encoder := self.encoder) is None or len(fine) == len(volumes):
            return lambda points: self.decoder(self.inputs(volumes, points), weights)
        num_fine = len(NEIGHBOURS) * sum(volume.shape[-1] for volume in fine)
        tables = encoder.project(volumes[len(fine) :], first[..., num_fine:])
        rest = [first[..., :num_fine].contiguous(), *others]
        return lambda points: self.decoder(
            self.inputs(fine, points), rest, [encoder.projected_features(table, points) for table in tables]
        )

    def sdf(self, outputs: Tensor) -> Tensor:
        """[B, N] signed distances, negative inside, from the decoder's [B, N, O] outputs."""
        if outputs.shape[-1] == 2:
            return outputs[..., 1].abs().copysign(outputs[..., 0])
        return outputs[..., 0].tanh() if self.encoder else outputs[..., 0]
