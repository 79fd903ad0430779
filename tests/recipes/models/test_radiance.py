import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import plain_nerf
from common import draws
from recipes.models.radiance import grid, mlp
from recipes.models.radiance.classic import ClassicField, ClassicSpec, invert_cdf, to_ndc
from recipes.models.radiance.grid import GridField, GridSpec
from recipes.models.radiance.rendering import Rays, Rendering, Scene, compositing_weights


def scene(is_object=True, half_sides=(1.0, 1.0, 1.0)):
    return Scene(2.0, 6.0, [0.0, 0.0, 0.0], list(half_sides), is_object, [40, 30], [50.0, 45.0])


def inward_rays(count):
    torch.manual_seed(0)
    origins = 4 * F.normalize(torch.randn(count, 3))
    return Rays(origins, (0.3 * torch.randn(count, 3) - origins) / 4)


def lots(count, step=0):
    return lambda number, purpose: draws.uniform(torch.arange(count), number, purpose, step)


def test_uniform_fog_follows_beer_lambert():
    weights = compositing_weights(torch.full((1, 64), 0.5 * 4 / 64))
    torch.testing.assert_close(weights.cumsum(dim=1)[0], 1 - torch.exp(-0.5 * torch.linspace(0, 4, 65)[1:]))


def test_a_wall_hides_what_is_behind_it_and_gives_the_depth():
    weights = compositing_weights(torch.tensor([[0.0, math.log(4 / 3), 1e10, 5.0], [0.1, 0.1, 0.0, 0.0]]))
    torch.testing.assert_close(weights[0], torch.tensor([0.0, 0.25, 0.75, 0.0]))
    depths = torch.tensor([[1.0, 2.0, 3.0, 0.0], [1.0, 2.0, 0.0, 0.0]])
    rendering = Rendering(torch.zeros(2, 3), weights, depths, depths)
    assert rendering.depth.tolist() == [3.0, 0.0]
    assert rendering.on(1.0)[:, 0].tolist() == pytest.approx([0, math.exp(-0.2)], abs=1e-6)


@given(st.integers(0, 99), st.integers(1, 12))
def test_distortion_is_the_sum_over_all_pairs(seed, count):
    weights, gaps = torch.rand(2, 3, count, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    spacing = gaps.cumsum(dim=1)
    pairs = weights[:, :, None] * weights[:, None] * (spacing[:, :, None] - spacing[:, None]).abs()
    torch.testing.assert_close(
        Rendering(torch.zeros(3, 3), weights, spacing, spacing).distortion(), pairs.sum(dim=(1, 2))
    )


def test_fine_samples_are_quantiles():
    edges, masses, quantiles = (
        torch.tensor([[0.0, 1, 3, 4]]),
        torch.tensor([[1.0, 0, 3]]),
        torch.tensor([[0, 0.125, 0.625]]),
    )
    torch.testing.assert_close(invert_cdf(edges, masses, quantiles, 1e-7), torch.tensor([[0, 0.5, 3.5]]))


def test_ndc_rays_are_the_projections_of_real_ones():
    torch.manual_seed(0)
    rays = Rays(0.2 * torch.randn(5, 3), 0.2 * torch.randn(5, 3) - torch.tensor([0, 0, 1.0]))
    x, y, z = rays.at(torch.tensor([[2.0, 5.0, 40.0]]).expand(5, -1)).unbind(-1)
    projected = torch.stack([-2 * 50 / 40 * x / z, -2 * 45 / 30 * y / z, 1 + 2 / z], dim=-1)
    torch.testing.assert_close(to_ndc(rays, scene()).at(1 + 1 / z), projected)


def test_samples_lie_on_their_spheres_and_a_miss_is_finite():
    rays = Rays(torch.tensor([[0.1, 0.2, -0.3], [0.0, 9.0, 0.0]]), torch.tensor([[0.3, -0.2, 1.5], [1.0, 0.0, 0.0]]))
    depths = mlp.sphere_depths(rays, torch.tensor([[1.0, 2.0, 5.0]]))
    torch.testing.assert_close(rays.at(depths)[0].norm(dim=1), torch.tensor([1.0, 2.0, 5.0]))
    assert (depths[0] > 0).all() and depths[1].tolist() == [0, 0, 0]


def test_classic_colours_and_gradients_equal_the_plain_version():
    torch.manual_seed(1)
    model = ClassicField(ClassicSpec(width=16, fine_width=16, samples=12, fine_samples=9, frequencies=3), scene())
    for network in (model.coarse, model.fine):
        network.density.bias.data.fill_(0.5)
    rays = inward_rays(7)
    truth, rendering = torch.rand(7, 3), model(rays)
    ours = F.mse_loss(rendering.on(1.0), truth) + F.mse_loss(rendering.coarse.on(1.0), truth)
    plain = plain_nerf.loss(model.coarse, model.fine, rays.origins, rays.directions, truth, jitter=False)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in (ours, plain)))


@pytest.mark.parametrize("sampling", ["xyz", "lindisp", "xyz_disp", "spherical", "spherical_radius"])
def test_every_sampling_runs_from_near_to_far_evenly_in_its_own_measure(sampling):
    spec = ClassicSpec(depth=5, width=8, fine_depth=1, fine_width=8, samples=5, fine_samples=6, sampling=sampling)
    model, rays = ClassicField(spec, scene()), Rays(torch.zeros(3, 3), torch.eye(3))
    even = torch.linspace(2, 6, 5) if sampling == "xyz" else 1 / torch.linspace(1 / 2, 1 / 6, 5)
    torch.testing.assert_close(model(rays).coarse.depths[0], even)
    jittered = model(rays, lots(3))
    assert (jittered.depths.diff(dim=1) >= 0).all() and (jittered.spacing.diff(dim=1) >= 0).all()
    assert 2 <= jittered.depths.min() < jittered.depths.max() <= 6


def lumpy(is_object, **settings):
    """A grid with empty, foggy and solid places."""
    torch.manual_seed(0)
    model = GridField(GridSpec(resolution=48, growth_steps=0, **settings), scene(is_object))
    planes = F.interpolate(torch.randn(3, 24, 5, 5), 48, mode="bicubic").movedim(1, -1)
    lines = F.interpolate(torch.randn(3, 24, 5), 48, mode="linear").movedim(1, -1)
    planes[..., 0], lines[..., 0] = -2.5, 1.0
    state = {"planes": planes, "lines": lines, "mapped_planes": planes[..., :8], "mapped_lines": lines[..., :8]}
    model.load_state_dict(model.state_dict() | state)
    return model


def products_by_grid_sample(model, points):
    products = []
    for axis in range(3):
        plane, line = model.planes[axis].movedim(-1, 0)[None], model.lines[axis].T[None, :, None]
        across, along = points[:, [(axis + 2) % 3, (axis + 1) % 3]], F.pad(points[:, [axis]], (0, 1))
        values = [
            F.grid_sample(x, at[None, None], align_corners=True)[0, :, 0].T
            for x, at in ((plane, across), (line, along))
        ]
        products.append(values[0] * values[1])
    return torch.stack(products, dim=1)


@pytest.mark.parametrize("is_object", [True, False])
def test_the_grid_renders_what_marching_through_every_point_gives(is_object):
    model, rays = lumpy(is_object, samples_per_cell=4, faint=0.004), inward_rays(60)
    edges = torch.cat([torch.linspace(1, 8, 1500), 8 / torch.linspace(1, 0.002, 200)[1:]])
    points = rays.at(((edges[1:] + edges[:-1]) / 2).expand(60, -1))
    largest = points.abs().amax(dim=-1, keepdim=True).clamp(min=1)
    squeezed = points / largest * (1 + model.shell * (1 - 1 / largest)) / (1 + model.shell)
    lengths = edges.diff() * rays.directions.norm(dim=1, keepdim=True) / largest[..., 0] ** 2
    products = products_by_grid_sample(model, squeezed.flatten(0, 1)).unflatten(0, (60, -1))
    density = grid.DENSITY_SCALE * F.softplus(products[..., :8].sum(dim=(2, 3)) + grid.DENSITY_SHIFT)
    weights = compositing_weights(density * lengths * (largest[..., 0] == 1 if is_object else 1))
    colors = model.color(model.feature(products[..., 8:].flatten(2)).relu()).sigmoid()
    expected = (weights[..., None] * colors).sum(dim=1) + 1 - weights.sum(dim=1, keepdim=True)
    assert not model.coarse_map.all() and expected.std() > 0.1
    assert (model(rays).on(1.0) - expected).abs().mean() < 0.01


def test_thinning_faint_samples_keeps_the_opacity_of_fog():
    model = GridField(GridSpec(resolution=64, growth_steps=0, faint=0.2), scene())
    model.load_state_dict(
        model.state_dict() | {name: 0 * x for name, x in model.state_dict().items() if "lines" in name}
    )
    rays = Rays(torch.tensor([[0.1, 0.2, 4.0]]).expand(2000, -1), torch.tensor([[0.0, 0.0, -1.0]]).expand(2000, -1))
    rendering, thickness = model(rays, lots(2000)), 2 * grid.DENSITY_SCALE * math.log1p(math.exp(grid.DENSITY_SHIFT))
    assert rendering.weights.shape[1] <= thickness / 0.2 + 2
    assert -torch.log1p(-rendering.opacity).mean().item() == pytest.approx(thickness, rel=0.01)


def test_growing_keeps_the_picture_and_rays_that_miss_are_empty():
    model, rays = lumpy(True, faint=0.004, samples_per_cell=3), inward_rays(60)
    before, model.spec = model(rays).on(1.0), model.spec.model_copy(update={"resolution": 95, "samples_per_cell": 1.5})
    model.upsample(1, torch.optim.Adam(model.parameters()))
    assert model.side == 95
    assert (model(rays).on(1.0) - before).abs().mean() < 0.005
    away = model(Rays(rays.origins, -rays.directions), lots(60))
    away.on(1.0).sum().backward()
    assert not away.opacity.any() and not away.depth.any() and not model.planes.grad.any()


def test_samples_stay_where_they_are_under_bf16():
    rays, classic = inward_rays(20), ClassicField(ClassicSpec(width=8, fine_samples=0, ndc=True), scene())
    for model in (classic, lumpy(is_object=False)):
        exact = model(rays, lots(20))
        with torch.autocast("cpu"):
            mixed = model(rays, lots(20))
        assert torch.equal(mixed.depths, exact.depths) and mixed.color.dtype == torch.float32


def test_a_loss_on_a_rays_depth_moves_its_density_there():
    logits, depths = torch.zeros(1, 16, requires_grad=True), torch.linspace(2, 6, 16)[None]
    optimizer = torch.optim.Adam([logits], 0.05)
    for _ in range(200):
        optimizer.zero_grad()
        depth = Rendering(torch.zeros(1, 3), compositing_weights(logits.exp()), depths, depths).depth
        (depth - 4).square().sum().backward()
        optimizer.step()
    assert depth.item() == pytest.approx(4, abs=0.3)
