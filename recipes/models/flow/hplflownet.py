"""HPLFlowNet (Gu et al. 2019): an hourglass of convolutions on ever coarser lattices, which compares two clouds."""

# Axes: N points or inputs of a level, H its vertices, C channels.

import math
from typing import ClassVar, Literal, Self, cast

import torch
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor, nn

from common.spec import Settings
from recipes.models.flow.blocks import is_large
from recipes.models.flow.lattice import CLOUD, MAX_CLOUDS, Level, build_levels, link
from recipes.models.flow.layers import Correlation, Kernel, Stack, splat, with_skips
from recipes.models.flow.matching_start import start_matching
from recipes.models.flow.pillars import PillarSpec
from recipes.models.transfers import send

SCALES = {"full": (3, 2, 1, 1 / 2, 1 / 4, 1 / 8, 1 / 16), "shallow": (4, 2, 1, 1 / 2, 1 / 4)}
UP_WIDTHS = {"full": (1024, 512, 256, 256, 128, 128, 128), "shallow": (128, 64, 64, 64, 64)}
FIRST_CORRELATED = 2
MAX_RADIUS = 4


class NetworkSpec(Settings):
    architecture: ClassVar[tuple[str, ...]] = (
        "kind",
        "pillars.cell",
        "pillars.radius",
        "pillars.width",
        "size",
        "width",
        "levels",
        "leaky",
        "last_activation",
        "slice_bias",
        "normalize",
    )

    kind: Literal["hplflownet", "pillars"] = "hplflownet"
    """HPLFlowNet, which the keys after `pillars` are for; or a small network for LiDAR, which needs rigid_first."""
    pillars: PillarSpec = PillarSpec()
    """That small network."""
    size: Literal["full", "shallow"] = "full"
    """full has 7 levels and 19.3 million weights; shallow has 5 and 2.2 million."""
    width: float = Field(default=1.0, ge=1 / 32, le=8)
    """Multiplies the channels of every layer. The originals have 1."""
    levels: tuple[tuple[PositiveFloat, int, int, int], ...] = ()
    """A row for each level: its scale in cells per metre, and the radii of convolution, displacement and patch.
    The first two levels ignore the last two. By default, the published scales with radii of 1."""
    leaky: bool = True
    """Leaky ReLU with a slope of 0.1, or else plain ReLU."""
    last_activation: bool = False
    """Activate the last layer of each convolution stack too."""
    slice_bias: bool = True
    """Add a learnt bias on the way from a lattice to its inputs."""
    normalize: bool = True
    """Make a vertex the weighted mean of its inputs, not their sum."""
    init: Literal["xavier", "normal", "kaiming", "orthogonal"] = "xavier"
    """How the weights start."""
    gain: PositiveFloat = 1.0
    """Scales all of those but kaiming. For normal, it is the standard deviation."""
    start_as_difference: bool = False
    """Initialise the network to compute the difference of the clouds' occupancies. It then learns far sooner."""

    @model_validator(mode="after")
    def _a_row_for_each_level(self) -> Self:
        if self.levels and len(self.levels) != len(SCALES[self.size]):
            raise ValueError(f"the {self.size} network has {len(SCALES[self.size])} levels, not {len(self.levels)}")
        for index, (_, *radii) in enumerate(self.levels):
            if not all(0 <= radius <= MAX_RADIUS for radius in radii[: 1 if index < FIRST_CORRELATED else 3]):
                raise ValueError(f"the radii of level {index + 1} must be from 0 to {MAX_RADIUS}")
        if all(row[:2] == usual[:2] for row, usual in zip(self.levels, self._usual, strict=False)) and all(
            row[2:] == (1, 1) for row in self.levels[FIRST_CORRELATED:]
        ):
            self.levels = ()  # One spelling, so that a checkpoint fits however its spec put it.
        return self

    def channels(self, published: int) -> int:
        return round(self.width * published)

    @property
    def rows(self) -> tuple[tuple[float, int, int, int], ...]:
        return self.levels or self._usual

    @property
    def scales(self) -> list[float]:
        return [row[0] for row in self.rows]

    @property
    def _usual(self) -> tuple[tuple[float, int, int, int], ...]:
        return tuple((scale, 1, 1, 1) for scale in SCALES[self.size])


class Stage(nn.Module):
    """The layers of one level."""

    def __init__(self, spec: NetworkSpec, index: int) -> None:
        super().__init__()
        full = spec.size == "full"
        slope = 0.1 * spec.leaky
        closed = spec.last_activation
        _, self.radius, displacement, patch = spec.rows[index]
        widths = [spec.channels(x) for x in UP_WIDTHS[spec.size]]
        wide = spec.channels(64)
        narrow = spec.channels(32)
        correlated = index >= FIRST_CORRELATED
        last = index == len(widths) - 1
        depth = 1 + full
        self.down = Stack([4 + wide] + [wide] * depth, slope, closed, self.radius)
        inputs = (0 if last else 4 + widths[index + 1]) + wide * correlated + wide
        self.up = Stack([inputs] + [widths[index]] * depth, slope, closed, self.radius)
        self.bias = nn.Parameter(torch.zeros(widths[index])) if spec.slice_bias else None
        self.correlation = self.refine = None
        if correlated:
            match = Stack([wide * (2 + (index > FIRST_CORRELATED))] + [narrow] * depth, slope, True, patch)
            blur = Stack([narrow, wide, wide] if full else [narrow, narrow], slope, closed, displacement)
            self.correlation = Correlation(match, blur, displacement, patch)
            self.refine = None if full else Stack([narrow + 4 * (not last), wide, wide, wide], slope, True)

    def ascend(self, features: Tensor, level: Level) -> Tensor:
        """[H, C] features on the level's vertices to [N, C′] at its inputs."""
        features = self.up(features, link(level.keys, level.keys, self.radius), then_slice=level)
        return features if self.bias is None else features + self.bias


class HPLFlowNet(nn.Module):
    MAX_PAIRS = MAX_CLOUDS // 2
    """In one call."""

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.spec = spec
        self.embed = Stack([3, *map(spec.channels, (32, 32, 64))], 0.1 * spec.leaky, True)
        self.stages = nn.ModuleList(Stage(spec, index) for index in range(len(spec.rows)))
        self.head = Stack([*map(spec.channels, (UP_WIDTHS[spec.size][0], 1024, 512)), 3], 0.1 * spec.leaky, False)
        for layer in self.modules():
            if isinstance(layer, Kernel | nn.Linear):
                _initialize(layer, spec)
        if spec.start_as_difference:
            start_matching(self.embed, cast(list[Stage], list(self.stages)), self.head)

    def forward(self, sources: list[Tensor], targets: list[Tensor]) -> list[Tensor]:
        """The [N, 3] flow of each [N, 3] source towards its target. Clouds may have any sizes but 0."""
        spec = self.spec
        sizes = [len(cloud) for cloud in sources + targets]
        points = torch.cat(sources + targets)
        clouds = torch.repeat_interleave(send(sizes, points.device), output_size=len(points))
        both = build_levels(points, clouds, spec.scales)
        # Keys are in the order of their clouds, so at every level the sources come first.
        first_target = len(sources) * CLOUD
        counts = [sum(sizes[: len(sources)]), *torch.stack([(x.keys < first_target).sum() for x in both]).tolist()]
        levels = [level.head(*counts[index : index + 2]) for index, level in enumerate(both)]
        onward = [[level.residuals] for level in levels[1:]] + [[]]  # Of a level's vertices, in the next level.

        with torch.autocast(points.device.type, enabled=False):  # bfloat16 would round a point 30 m away by 6 cm.
            features = self.embed(points)
            compared = None
            skips = []
        stages: list[Stage] = list(self.stages)  # type: ignore[arg-type]
        for stage, level, source, residuals in zip(stages, both, levels, onward, strict=True):
            features = splat(torch.cat([level.residuals, features], dim=1), level, spec.normalize)
            features = stage.down(features, link(level.keys, level.keys, stage.radius))  # [H, C] of both clouds
            own, other = features.split([len(source.keys), len(features) - len(source.keys)])
            if stage.correlation:
                seen = own if compared is None else torch.cat([splat(compared, source, spec.normalize), own], dim=1)
                compared = stage.correlation(seen, source.keys, other, level.keys[len(own) :] - first_target)
                compared = stage.refine(torch.cat([*residuals, compared], dim=1)) if stage.refine else compared
            skips.append([own] if compared is None else [compared, own])

        features = torch.cat(skips.pop(), dim=1)
        for stage, level in zip(stages[:0:-1], levels[:0:-1], strict=True):
            features = stage.ascend(features, level)  # [N, C], on the vertices of the next finer level
            features = with_skips([level.residuals, features], skips.pop())
        return list(self._flow(features, levels[0]).float().split(sizes[: len(sources)]))

    def _flow(self, features: Tensor, level: Level) -> Tensor:
        """[N, 3] from [H, C] features on the finest level."""
        stage: Stage = self.stages[0]  # type: ignore[assignment]
        weight, bias = (stage.up[-1].get_parameter(name) for name in ("weight", "bias"))
        if not (stage.up.ends_linearly and is_large(features)):
            return self.head(stage.ascend(features, level))
        sliced = stage.up.sliced_early(features, link(level.keys, level.keys, stage.radius), level)
        return self.head.after(sliced, weight, bias if stage.bias is None else bias + stage.bias)


@torch.no_grad()
def _initialize(layer: Kernel | nn.Linear, spec: NetworkSpec) -> None:
    size, outputs, inputs = (weight := layer.weight.view(-1, *layer.weight.shape[-2:])).shape
    if spec.init == "orthogonal":
        weight.copy_(nn.init.orthogonal_(torch.empty(outputs, size, inputs), spec.gain).transpose(0, 1))
    else:
        xavier = spec.gain * math.sqrt(2 / (size * (inputs + outputs)))
        kaiming = math.sqrt(2 / (size * inputs))
        weight.normal_(std={"xavier": xavier, "kaiming": kaiming, "normal": spec.gain}[spec.init])
    layer.bias.zero_()
