"""DeepSDF's decoders and table of shape codes.

Axes: B shapes, N points per shape, L code length, W width of a layer.
"""

import math
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from common.spec import Settings
from recipes.models.linear import linear
from recipes.models.meshing import SignedDistance, extract_mesh
from recipes.models.transfers import send

if TYPE_CHECKING:
    from trimesh import Trimesh

SINE_FREQUENCY = 30
LATENT_DROPOUT_PROB = 0.2
NUM_DROPOUT_MASKS = 1 << 16
MONOMIALS = (
    *("1", "x", "y", "z", "xx", "yy", "zz", "xxx", "yyy", "zzz"),
    *("xy", "xz", "yz", "xxy", "xxz", "xyy", "yyz", "xzz", "yzz", "xyz"),
)
NUM_BENDS = 3 * len(MONOMIALS)
_FACTORS = torch.tensor(["1xyz".index(term.rjust(3, "1")[k]) for k in range(3) for term in MONOMIALS])
_SIZES = torch.tensor([[0.3 if term == "1" else 1 if len(set(term)) == 1 else 2] for term in MONOMIALS])
"""They bring all terms to a like effect on a shape in the unit sphere."""

Nonlinearity = Literal["relu", "sine", "sine_relu_line", "sine_relu_plane"]
Layers = tuple[NonNegativeInt, ...]


class DecoderSpec(Settings):
    """The network. Layers count from 0, and the one that gives the distance follows those of `dims`."""

    architecture: ClassVar[tuple[str, ...]] = (
        *("family", "dims", "latent_in", "xyz_in", "xyz_in_all", "norm_layers", "weight_norm"),
        *("use_tanh", "nonlinearity", "encoding_features"),
    )
    """The keys that give trained weights their meaning."""

    family: Literal["deepsdf", "siren"] = "deepsdf"
    """deepsdf: the paper's network, which ends in tanh. siren: Deep3DComp's, with the keys marked so."""
    dims: tuple[PositiveInt, ...] = Field(default=(512,) * 8, min_length=1)
    """Widths of the hidden layers, counting whatever is fed in again after each."""
    latent_in: Layers = (4,)
    """Layers that receive the code again, and in the deepsdf family the position with it."""
    xyz_in_all: bool = False
    """Every layer receives the position."""
    norm_layers: Layers = tuple(range(8))
    """Layers that are normalised."""
    weight_norm: bool = True
    """Normalise weights; if false, activations: by LayerNorm (deepsdf) or BatchNorm (siren)."""
    dropout: Layers = tuple(range(8))
    """Layers that are followed by dropout."""
    dropout_prob: float = Field(default=0.2, ge=0, lt=1)
    """Share of units dropped."""
    latent_dropout: bool = False
    """Drop a fifth of the code: at layer 0 (deepsdf) or wherever it is used (siren)."""
    use_tanh: bool = False
    """Add a tanh at the end."""
    xyz_in: Layers = ()
    """siren: layers that receive the position again."""
    nonlinearity: Nonlinearity = "relu"
    """siren: relu, sine, or a learnt mixture of the two: sine_relu_line, sine_relu_plane."""
    encoding_features: PositiveInt = 1
    """siren: if above 1, the position is given as this many trained Fourier features."""
    encoding_sigma: NonNegativeFloat = 0.0
    """siren: its square is the standard deviation of the features' first frequencies."""

    @model_validator(mode="after")
    def _siren_keys(self) -> Self:
        if self.family == "deepsdf" and (self.xyz_in or self.nonlinearity != "relu" or self.encoding_features > 1):
            raise ValueError("xyz_in, nonlinearity and encoding_features need family: siren")
        return self

    @property
    def has_batch_norm(self) -> bool:
        return self.family == "siren" and not self.weight_norm and any(i < len(self.dims) for i in self.norm_layers)

    def input_widths(self, code_length: int) -> list[tuple[int, int, int]]:
        """How much of the previous output, the code and the position each layer receives, in that order."""
        position_width = 2 * self.encoding_features if self.encoding_features > 1 else 3
        position_in = self.xyz_in if self.family == "siren" else self.latent_in
        widths = [(0, code_length, position_width)]
        for layer, width in enumerate(self.dims, start=1):
            code = code_length * (layer in self.latent_in)
            position = position_width * (self.xyz_in_all or layer in position_in)
            if width <= code + position:
                raise ValueError(
                    f"decoder.dims has {width} before layer {layer}, where code and position alone take "
                    f"{code + position}; widen it or lower code_length"
                )
            widths.append((width - code - position, code, position))
        return widths


class Layer(nn.Module):
    """A linear map of [previous output, code, position], and the parameters of what follows it."""

    def __init__(self, spec: DecoderSpec, index: int, input_widths: tuple[int, int, int], width: int) -> None:
        super().__init__()
        self.input_widths = input_widths
        self.nonlinearity = spec.nonlinearity
        fan_in = sum(input_widths)
        hidden = index < len(spec.dims)
        normed = index in spec.norm_layers
        default = nn.Linear(fan_in, width)
        self.weight = default.weight
        self.bias = default.bias
        self.gain = (
            nn.Parameter(self.weight.detach().norm(dim=1, keepdim=True)) if normed and spec.weight_norm else None
        )
        if spec.family == "siren" and self.gain is None:  # As in Deep3DComp, weight norm keeps PyTorch's start.
            if spec.nonlinearity == "relu":
                nn.init.kaiming_normal_(self.weight, nonlinearity="relu")
            else:
                limit = math.sqrt(6 / fan_in) / SINE_FREQUENCY if index else 1 / fan_in
                nn.init.uniform_(self.weight, -limit, limit)
        norm = nn.BatchNorm1d if spec.family == "siren" else nn.LayerNorm
        self.norm = norm(width) if hidden and normed and not spec.weight_norm else None
        mix = first_mix(spec.nonlinearity, width)
        self.mix = nn.Parameter(mix) if hidden and mix is not None else None

    def forward(self, previous: Tensor | None, codes: Tensor, position: Tensor) -> Tensor:
        """[B, N, W] from `previous` and `position` of [B, N, ·] and `codes` of [B, 1, L] or [B, N, L]."""
        weight = self.weight if self.gain is None else torch._weight_norm(self.weight, self.gain, 0)
        _, code_width, position_width = self.input_widths
        if not (code_width or position_width):
            assert previous is not None
            return linear(previous, weight, self.bias)
        on_previous, on_code, on_position = weight.split(list(self.input_widths), dim=1)
        # A shape's code is the same at all its points, so it is multiplied once and acts as that shape's bias.
        total = F.linear(codes, on_code, self.bias) if code_width else self.bias
        if position_width:
            with torch.autocast(position.device.type, enabled=False):  # Half precision would blur positions.
                total = F.linear(position, on_position).add_(total)
        return total if previous is None else linear(previous, on_previous) + total

    def activate(self, x: Tensor) -> Tensor:
        if self.norm is not None:
            x = self.norm(x.flatten(0, 1)).view_as(x)
        if self.nonlinearity == "relu":
            return F.relu(x)
        sine = torch.sin(SINE_FREQUENCY * x)
        if self.mix is None:
            return sine
        if self.nonlinearity == "sine_relu_line":
            return self.mix * sine + (1 - self.mix) * F.relu(x)
        return self.mix[:, 0] * F.relu(x) + self.mix[:, 1] * sine


def first_mix(nonlinearity: Nonlinearity, width: int) -> Tensor | None:
    """The starting shares of sine and ReLU, for the nonlinearities that learn them."""
    if nonlinearity == "sine_relu_line":
        return torch.full((width,), 0.5)
    return torch.tensor([0.0, 1.0]).repeat(width, 1) if nonlinearity == "sine_relu_plane" else None


class KeyedDropout(nn.Module):
    """Dropout whose mask is a function of each point's key, so that it does not depend on how a batch is cut.

    A mask is a window into one fixed strip of coin flips. Copying that is many times cheaper than drawing it.
    """

    strip: Tensor

    def __init__(self, prob: float, max_width: int) -> None:
        super().__init__()
        kept = torch.rand(NUM_DROPOUT_MASKS + max_width, generator=torch.Generator().manual_seed(0)) >= prob
        self.register_buffer("strip", kept / kept.float().mean(), persistent=False)
        self.scale = self.strip.max().item()

    def forward(self, x: Tensor, keys: Tensor, layer: int) -> Tensor:
        """`x` is [B, N, W] or [B, 1, W], and `keys` are [B, N] large random integers."""
        return x * self.masks(x, keys, layer)

    def after_relu(self, x: Tensor, keys: Tensor, layer: int) -> Tensor:
        """The same for the ReLU of an [B, N, W] `x`, in a third of the memory."""
        return _MaskedRelu.apply(x, keys, layer, self)

    def masks(self, x: Tensor, keys: Tensor, layer: int) -> Tensor:
        starts = keys % (NUM_DROPOUT_MASKS - layer)  # Another modulus gives each layer another window.
        windows = self.strip.to(x.dtype).unfold(0, x.shape[-1], 1)
        return windows.index_select(0, starts.flatten()).unflatten(0, keys.shape)


class _MaskedRelu(torch.autograd.Function):
    """A unit has a gradient just where the result is positive, so only that is kept, which the next layer does too."""

    @staticmethod
    def forward(context: Any, x: Tensor, keys: Tensor, layer: int, dropout: KeyedDropout) -> Tensor:
        result = dropout.masks(x, keys, layer).mul_(x).relu_()
        context.scale = dropout.scale
        context.save_for_backward(result)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        passed = torch.ops.aten.threshold_backward(gradient, *context.saved_tensors, 0)
        return passed.mul_(context.scale), None, None, None


class Decoder(nn.Module):
    """Maps a shape's code and a point to the signed distance from that shape, negative inside."""

    def __init__(self, spec: DecoderSpec, code_length: int) -> None:
        super().__init__()
        self.spec = spec
        self.code_length = code_length
        self.frequencies = None
        if spec.encoding_features > 1:
            self.frequencies = nn.Parameter(torch.randn(spec.encoding_features, 3) * spec.encoding_sigma**2)
        inputs = spec.input_widths(code_length)
        widths = [previous for previous, _, _ in inputs[1:]] + [1]
        self.layers = nn.ModuleList(Layer(spec, i, inputs[i], widths[i]) for i in range(len(widths)))
        self.dropout = KeyedDropout(spec.dropout_prob, max(spec.dims))
        self.latent_dropout = KeyedDropout(LATENT_DROPOUT_PROB, code_length)

    def forward(self, codes: Tensor, points: Tensor, dropout_keys: Tensor | None = None) -> Tensor:
        """[B, N] distances for [B, L] codes and [B, N, 3] points in the unit sphere.

        There is dropout only if `dropout_keys`, [B, N] large random integers, are given.
        """
        spec = self.spec
        position = points
        if self.frequencies is not None:
            with torch.autocast(points.device.type, enabled=False):
                phases = 2 * math.pi * points @ self.frequencies.T
            position = torch.cat([phases.sin(), phases.cos()], dim=-1)
        codes = first_codes = codes[:, None]  # [B, 1, L]
        if spec.latent_dropout and dropout_keys is not None:
            first_codes = self.latent_dropout(codes, dropout_keys, len(self.layers))  # [B, N, L]
            codes = first_codes if spec.family == "siren" else codes

        x = None
        *hidden_layers, last_layer = self.layers
        for index, layer in enumerate(hidden_layers):
            assert isinstance(layer, Layer)
            x = layer(x, codes if index else first_codes, position)  # [B, N, W]
            if dropout_keys is None or not spec.dropout_prob or index not in spec.dropout:
                x = layer.activate(x)
            elif layer.norm is None and spec.nonlinearity == "relu":
                x = self.dropout.after_relu(x, dropout_keys, index)
            else:
                x = self.dropout(layer.activate(x), dropout_keys, index)
        sdf = last_layer(x, codes, position).squeeze(-1).float()
        sdf = sdf.tanh() if spec.use_tanh else sdf
        return sdf.tanh() if spec.family == "deepsdf" else sdf


class ShapeSpace(nn.Module):
    """A decoder, which is any module that is called as `Decoder` is, and the code of each training shape."""

    def __init__(self, decoder: nn.Module, latents: Tensor, code_bound: float | None, band: float, warp: float) -> None:
        """The last three are as in training: the longest norm of a code, where distances are clamped, and `warp`."""
        super().__init__()
        self.decoder = decoder
        self.latents = nn.Parameter(latents)
        self.code_bound = code_bound
        self.band = band
        self.warp = warp

    def codes(self, shape_ids: Tensor | int | slice = slice(None)) -> Tensor:
        """[..., L] copies of `latents`, scaled back to `code_bound` where they are longer."""
        codes = self.latents.detach()[shape_ids]
        if self.code_bound is None:
            return codes.clone()
        return codes.reshape(-1, codes.shape[-1]).renorm(2, 0, self.code_bound).view(codes.shape)

    def field(self, code: Tensor) -> SignedDistance:
        return lambda points: self.decoder(code.to(points)[None], points[None])[0]

    def mesh(self, code: Tensor, resolution: int) -> "Trimesh":
        """The surface of an [L] code, in the unit sphere."""
        return extract_mesh(self.field(code), resolution, trusted=self.band, device=self.latents.device)


def bent(points: Tensor, bends: Tensor) -> Tensor:
    """[B, N, 3] points, each moved by a cubic polynomial of its position with [B, NUM_BENDS] coefficients."""
    factors = F.pad(points.mT, (0, 0, 1, 0), value=1).index_select(1, send(_FACTORS, points.device))
    first, second, third = factors.chunk(3, dim=1)
    monomials = (first * second).mul_(third)  # [B, 20, N]
    return points + ((bends.view(len(bends), -1, 3) * send(_SIZES, bends)).mT @ monomials).mT
