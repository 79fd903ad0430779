"""The fast field: a grid factorised into planes and lines (Chen et al. 2022), grown from coarse to fine.

A ray is pruned three times, so that gradients and colours are worked out for few of its samples:

1. A coarse map of where there is any density picks stretches of `STRETCH` samples.
2. A fine map, the density of a few steps ago multiplied out, drops the samples that are hidden.
3. Faint samples are thinned at random, and those that stay are made denser to stand for the rest.

The grid's box is [-1, 1]³. Unless the scene is a lone object, all of space beyond it is contracted into a shell.
"""

# Axes: R rays, K stretches along a ray, M stretches picked, P points, S samples kept on a ray, N nodes, C channels.

import math
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from common.spec import Settings
from recipes.models.lookup import WeightedRows, count
from recipes.models.radiance.rendering import Draw, Rays, Rendering, Scene, compositing_weights
from recipes.models.transfers import send

SHELL = 0.35
"""Thickness of the shell, where the box's half side is 1."""
STRETCH = 4
FIRST_SIDE = 32
GROWTHS = 5
EMPTY = 1.0
"""Space is empty where a half side of the box at its density has less than this optical thickness."""
HIDDEN = 7.0
"""A sample is hidden behind this optical thickness."""
DENSITY_SCALE, DENSITY_SHIFT = 60.0, -3.8
"""A new grid is a fog that is just too thick to be empty."""


class GridSpec(Settings):
    architecture: ClassVar[tuple[str, ...]] = ("density_channels", "color_channels", "width")

    resolution: int = Field(default=192, ge=8, le=512)
    """Nodes along each axis when the grid is fully grown."""
    growth_steps: NonNegativeInt = 1000
    """Steps in which it grows to that."""
    density_channels: PositiveInt = 8
    """Pairs of a plane and a line, for each axis, whose products add up to the density."""
    color_channels: PositiveInt = 16
    """The same for the features from which a small network makes colours."""
    width: PositiveInt = 64
    """That network's hidden layer."""
    samples_per_cell: float = Field(default=1.0, ge=0.25, le=8)
    """How closely a ray is sampled."""
    faint: PositiveFloat = 0.04
    """In training, a sample of less optical thickness than this is kept only by chance. Rendering uses a quarter."""
    lr_scale: PositiveFloat = 4.0
    """The planes and lines learn at this many times `lr`."""


class GridField(nn.Module):
    rays_on_a_cpu = 4096
    mapped_planes: Tensor
    mapped_lines: Tensor
    fine_map: Tensor
    coarse_map: Tensor

    def __init__(self, spec: GridSpec, scene: Scene, side: int | None = None) -> None:
        """`side` is the number of nodes along an axis, if the grid has grown already."""
        super().__init__()
        self.spec = spec
        self.scene = scene
        self.shell = 0.0 if scene.is_object else SHELL
        side = side or self.side_at(0)
        channels = spec.density_channels + spec.color_channels
        # Plane a lies across axis a, and is indexed by axes a + 1 and a + 2. Line a runs along it.
        self.planes = nn.Parameter(0.1 * torch.randn(3, side, side, channels))
        self.lines = nn.Parameter(0.1 * torch.randn(3, side, channels))
        self.feature = nn.Linear(3 * spec.color_channels, spec.width)
        self.view = nn.Linear(3, spec.width, bias=False)
        self.color = nn.Linear(spec.width, 3)
        nn.init.zeros_(self.view.weight)
        # A checkpoint has the small factors that the maps were drawn from, and not the maps.
        for name in ("mapped_planes", "mapped_lines", "fine_map", "coarse_map"):
            self.register_buffer(name, None, persistent=name.startswith("mapped"))
        self.register_load_state_dict_post_hook(lambda field, _: field._draw_maps())
        self._update_maps()

    @property
    def side(self) -> int:
        return self.lines.shape[1]

    def side_at(self, step: int) -> int:
        spec = self.spec
        growths = min(GROWTHS, GROWTHS * step // spec.growth_steps) if spec.growth_steps else GROWTHS
        first = min(FIRST_SIDE, spec.resolution)
        return round(first + (spec.resolution - first) * growths / GROWTHS)

    @torch.no_grad()
    def upsample(self, step: int, optimizer: torch.optim.Optimizer) -> None:
        """Grow the grid and update the maps, if either is due after `step` steps."""
        side = self.side_at(step)
        grows = side > self.side
        if grows:
            self.planes, self.lines = (_grown(table, side, optimizer) for table in (self.planes, self.lines))
        if grows or step % min(32, 2 + self.side**3 // 300_000) == 0:  # The larger, the more an update costs.
            self._update_maps()

    def forward(self, rays: Rays, draw: Draw | None = None) -> Rendering:
        spec = self.spec
        num_rays = len(rays)
        jitter, lot = (draw(2, "march") if draw else rays.origins.new_full((num_rays, 2), 0.5)).unbind(1)
        path = _Paths(rays.relative_to(self.scene.origin), self.scene, self.shell)
        step = 2 * (1 + self.shell) / (self.side - 1) / spec.samples_per_cell

        with torch.no_grad():
            picked = self._pick_stretches(path, step)  # [R, K]
            ray, stretch = picked.nonzero().T  # [M]
            sums_before = partial(_sums_before, places=ray * picked.shape[1] + stretch, shape=picked.shape)
            within = torch.arange(STRETCH, device=ray.device)
            marks = ((stretch * STRETCH + jitter[ray])[:, None] + within) * step  # [M, STRETCH]
            points, depths, lengths = path.at(marks, ray)
            points = points.flatten(1)
            lengths = lengths * step
            thickness = _density(self._look_up(points)).view_as(marks) * lengths
            visible = sums_before(thickness) < HIDDEN
            chance = (thickness / (spec.faint if draw else spec.faint / 4)).clamp(max=1) * visible
            # One lot per ray, so that the kept samples are evenly spread over its optical thickness.
            kept = ((sums_before(chance) + lot[ray, None]).frac() + chance >= 1).flatten().nonzero()[:, 0]
            ray = ray[kept // STRETCH]  # [P]
            counts = count(ray, num_rays)
            slot = torch.arange(len(ray), device=ray.device) - (counts.cumsum(0) - counts)[ray]
            shape = (num_rays, max(1, int(counts.max())))
            places = ray * shape[1] + slot

        def by_ray(values: Tensor) -> Tensor:
            return values.new_zeros(math.prod(shape)).index_copy(0, places, values).view(shape)  # [P] to [R, S]

        features = _products(self.planes, self.lines, points[:, kept])  # [P, 3, C]
        depths = depths.flatten()[kept]
        if features.requires_grad:
            # Space near a camera is sampled most, and would learn to paint its photo (Philip and Deschaintre 2023).
            damping = (depths / max(self.scene.half_sides)).square().clamp(max=1)[:, None, None]
            features.register_hook(lambda gradient: gradient * damping)
        of_density, of_color = features.split([spec.density_channels, spec.color_channels], dim=-1)
        weights = compositing_weights(
            by_ray(_density(of_density.sum(dim=(1, 2))) * (lengths.flatten()[kept] / chance.flatten()[kept]))
        )
        hidden = self.feature(of_color.flatten(1)) + self.view(F.normalize(rays.directions, dim=1)[ray])
        colors = self.color(hidden.relu_()).float().sigmoid() * weights.flatten().index_select(0, places)[:, None]
        color = colors.new_zeros(num_rays, 3).index_add(0, ray, colors)
        spacing = by_ray(marks.flatten()[kept] / (2 * (1 + self.shell)))
        return Rendering(color, weights, by_ray(depths), spacing)

    def roughness(self, draw: Draw) -> Tensor:
        """[R] mean squared differences between neighbouring nodes, at a few random places of each plane."""
        side = self.side
        places = draw(6, "roughness").unflatten(1, (-1, 3))
        nodes = (places * (side * (side - 1) - 1)).int() + side**2 * torch.arange(
            3, dtype=torch.int32, device=places.device
        )
        pairs = torch.stack([nodes, nodes + 1, nodes, nodes + side], dim=-1).view(-1, 2)
        signs = send([1.0, -1.0], places).expand(len(pairs), 2)
        return WeightedRows.apply(self.planes.flatten(0, 2), pairs, signs).view(len(places), -1).square().mean(dim=1)

    def _pick_stretches(self, path: "_Paths", step: float) -> Tensor:
        """[R, K] whether there may be density on each stretch of each ray."""
        most = math.ceil(2 * (math.sqrt(3) + self.shell) / (STRETCH * step))
        starts = torch.arange(most, device=path.length.device) * (STRETCH * step)
        points, _, _ = path.at(starts + STRETCH * step / 2)
        x, y, z = ((points + 1) * ((self.side - 1) / 2 / STRETCH)).int().clamp(0, len(self.coarse_map) - 1)
        cells = (z * len(self.coarse_map) + y) * len(self.coarse_map) + x
        return self.coarse_map.flatten().index_select(0, cells.flatten()).view_as(cells) & (
            starts < path.length[:, None]
        )

    def _look_up(self, points: Tensor) -> Tensor:
        """[P] raw densities of the fine map at [3, P] points."""
        shares = torch.get_num_threads() if points.is_cpu else 1  # Each thread takes one member of a batch.
        places = F.pad(points, (0, shares - points.shape[1] % shares)).T.view(shares, 1, 1, -1, 3)
        volumes = self.fine_map.expand(shares, 1, -1, -1, -1)
        return F.grid_sample(volumes, places, padding_mode="border", align_corners=True).flatten()[: points.shape[1]]

    def _update_maps(self) -> None:
        channels = self.spec.density_channels
        self.mapped_planes, self.mapped_lines = (x.detach()[..., :channels].clone() for x in (self.planes, self.lines))
        self._draw_maps()

    def _draw_maps(self) -> None:
        """The raw density at every node, and which blocks of STRETCH³ cells have some within half a stretch."""
        yz, zx, xy = self.mapped_planes
        x, y, z = self.mapped_lines
        raw = z @ xy.permute(2, 1, 0).flatten(1)  # Indexed by z, y, x, as `grid_sample` wants it.
        raw.view(-1, self.side).addmm_(yz.transpose(0, 1).flatten(0, 1), x.T)
        self.fine_map = raw.view(self.side, self.side, -1).baddbmm_(y.expand(self.side, -1, -1), zx.mT)
        # Empty space gets no gradient, so none is given up until the first grid has found the scene.
        least = math.log(math.expm1(EMPTY / DENSITY_SCALE)) - DENSITY_SHIFT if self.side > FIRST_SIDE else -math.inf
        dense = (self.fine_map > least).view(torch.uint8)
        reach = math.ceil(STRETCH / 2 / self.spec.samples_per_cell)
        for _ in range(3):
            dense = F.pad(dense, (0, 0, 0, 0, reach, reach + 1 + -self.side % STRETCH))
            dense = dense.unfold(0, STRETCH + 2 * reach + 1, STRETCH).amax(dim=-1).permute(1, 2, 0)
        self.coarse_map = dense.bool().contiguous()


class _Paths:
    """Rays through the grid. A mark says how far a point is along one, in about even steps of the grid."""

    def __init__(self, rays: Rays, scene: Scene, shell: float) -> None:
        center, half_sides = send([scene.local_center, scene.half_sides], rays.origins)
        origins = (rays.origins - center) / half_sides
        directions = rays.directions / half_sides
        speed = directions.norm(dim=1)
        directions = directions / speed[:, None]
        middle = -(origins * directions).sum(dim=1)  # Distances count from where a ray is nearest to the centre.
        nearest = origins + middle[:, None] * directions
        first = scene.near / 2 * speed - middle
        reach = directions.abs().sum(dim=1)  # All of the box lies within this distance along the ray.
        if shell:
            beyond = (first.abs() - reach).clamp(min=0)
            first = first.sign() * (first.abs() - beyond + shell * beyond / (1 + beyond))
            last = reach + shell
        else:
            walls = (torch.stack([-1 - nearest, 1 - nearest]) / directions).nan_to_num(0, 1e9, -1e9)
            first = walls.amin(dim=0).amax(dim=1).maximum(first)
            last = walls.amax(dim=0).amin(dim=1)
        self.shell = shell
        self.length = last - first
        self._rows = torch.stack([*nearest.T, *directions.T, first, reach, middle, speed, self.length])

    def at(self, marks: Tensor, ray: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """For [M, K] marks on rays [M], or [K] on all: [3, M, K] points in [-1, 1], depths, and lengths per mark."""
        rows = (self._rows if ray is None else self._rows.index_select(1, ray))[..., None]
        first, reach, middle, speed, length = rows[6:]
        along = first + marks
        lengths = (marks < length).float()
        if self.shell:
            into_shell = (along.abs() - reach).clamp(min=0)
            stretch = 1 / (1 - into_shell / self.shell).clamp(min=1e-3)
            along = along + along.sign() * (stretch - 1 - into_shell)
            lengths = lengths * torch.where(into_shell > 0, stretch**2 / self.shell, 1.0)
        points = torch.addcmul(rows[:3], along, rows[3:6])
        if self.shell:
            inverse = 1 / points.abs().amax(dim=0).clamp(min=1)
            points = points * (inverse * (1 + self.shell - self.shell * inverse) / (1 + self.shell))
            lengths = lengths * inverse**2  # Density counts per length of the grid, not of the world.
        return points, (along + middle) / speed, lengths


def _grown(table: nn.Parameter, side: int, optimizer: torch.optim.Optimizer) -> nn.Parameter:
    """The planes or lines on more nodes. They take the old ones' place in the optimiser, without its moments."""
    finer = F.interpolate(
        table.movedim(-1, 1), side, mode="linear" if table.ndim == 3 else "bilinear", align_corners=True
    )
    grown = nn.Parameter(finer.movedim(1, -1).contiguous())
    optimizer.state.pop(table, None)
    for group in optimizer.param_groups:
        group["params"] = [grown if x is table else x for x in group["params"]]
    return grown


def _products(planes: Tensor, lines: Tensor, points: Tensor) -> Tensor:
    """[P, 3, C] products of plane and line for each axis, at [3, P] points in [-1, 1]."""
    side = lines.shape[1]
    position = ((points + 1) * ((side - 1) / 2)).clamp(0, side - 1.001)
    node = position.int()
    after = position.frac()
    before = 1 - after
    axis = torch.arange(3, dtype=torch.int32, device=points.device)[:, None]
    on_line = axis * side + node
    on_plane = (axis * side + node.roll(-1, 0)) * side + node.roll(-2, 0)
    rows = (before.roll(-1, 0), after.roll(-1, 0))
    columns = (before.roll(-2, 0), after.roll(-2, 0))

    def bags(*corners: Tensor) -> Tensor:
        return torch.stack(corners, dim=-1).transpose(0, 1).reshape(-1, len(corners))  # [3·P, corners]

    corners = bags(on_plane, on_plane + 1, on_plane + side, on_plane + (side + 1))
    of_planes = WeightedRows.apply(planes.flatten(0, 2), corners, bags(*(a * b for a in rows for b in columns)))
    of_lines = WeightedRows.apply(lines.flatten(0, 1), bags(on_line, on_line + 1), bags(before, after))
    return (of_planes * of_lines).view(-1, 3, lines.shape[-1])


def _density(raw: Tensor) -> Tensor:
    return DENSITY_SCALE * F.softplus(raw + DENSITY_SHIFT)


def _sums_before(values: Tensor, places: Tensor, shape: torch.Size) -> Tensor:
    """For [M, STRETCH] values on the stretches at [M] flat places of [R, K], the sum of the ray's earlier ones."""
    totals = values.new_zeros(shape.numel()).index_copy_(0, places, values.sum(dim=1)).view(shape)
    return (totals.cumsum(dim=1) - totals).flatten().index_select(0, places)[:, None] + values.cumsum(dim=1) - values
