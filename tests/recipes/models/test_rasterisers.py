"""The plain rasteriser against closed forms, and the kernels against the plain one."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from scipy.special import sph_harm_y

from benchmarks.gsplat_reference import gsplat_on_the_cpu
from recipes.evaluation.images import image_scores
from recipes.models.cameras import Camera, Cameras
from recipes.models.lenses import Lens
from recipes.models.radiance.rendering import Scene
from recipes.models.refinement import CameraProbe, corrected
from recipes.models.splats import cuda, plain, similarity
from recipes.models.splats.cpu import rasteriser as cpu
from recipes.models.splats.cpu import threads as cpu_threads
from recipes.models.splats.formulas import FLAT, Gaussians, spherical_harmonics
from recipes.models.splats.model import Splats
from recipes.models.splats.surfaces import Surface, surface_depth

POSE = np.column_stack([Rotation.from_rotvec([0.3, -0.5, 0.2]).as_matrix(), [0.2, -0.1, 0.4]])
PINHOLE = Camera(POSE, 53, 70, 50.0, 56.0, 25.0, 37.0)
LENSES = {
    "pinhole": PINHOLE,
    "distorted": replace(PINHOLE, lens=Lens(radial=(-0.15, 0.03), tangential=(0.01, -0.02))),
    "rational": replace(PINHOLE, lens=Lens(radial=(0.5, 0.1), denominator=(0.7, 0.1), prism=(0.01, 0, -0.02, 0))),
    "fisheye": replace(PINHOLE, lens=Lens("fisheye", radial=(0.05, -0.01))),
    "wide_fisheye": replace(PINHOLE, fx=20.0, fy=22.0, lens=Lens("fisheye")),
    "panorama": Camera.all_around(POSE, 53, 70),
    "mirrored": PINHOLE.mirrored(),
}
BOTH = pytest.mark.parametrize("rasterise", [plain.rasterise, cpu.rasterise], ids=["plain", "cpu"])


def draw(rasterise, splats, camera, fade=None, probe=None, **options):
    count = splats.positions.shape[1]
    fade, probe = torch.ones(count) if fade is None else fade, torch.zeros(3, count) if probe is None else probe
    image = rasterise(splats, replace(camera.viewpoint([0, 0, 0], 0.2), **options), fade, probe)
    return torch.cat([image[:5], image[6:]]), image[5].detach()


def balls(positions, size, opacities, colors):
    positions, opacities, colors = (
        torch.tensor(np.array([np.asarray(row) for row in x]), dtype=torch.float32)
        for x in (positions, opacities, colors)
    )
    count = len(positions)
    scales, rotations = torch.full((3, count), size).log(), torch.ones(4, count)
    return Gaussians(
        positions.T, scales, rotations, opacities.logit()[None], (colors.T - 0.5) / FLAT, torch.zeros(0, count)
    )


def scattered(count, degree, seed):
    """Of all sizes and shapes; some behind the camera, beside the view, opaque, or of negative colour."""
    random = torch.Generator().manual_seed(seed)
    rows = [torch.randn(k, count, generator=random) for k in (3, 3, 4, 1, 3, 3 * (degree + 1) ** 2 - 3)]
    center = torch.tensor(PINHOLE.position + 2.5 * PINHOLE.forward).float()[:, None]
    return Gaussians(1.2 * rows[0] + center, rows[1] - 2.7, rows[2], 3 * rows[3], 1.5 * rows[4], 0.3 * rows[5])


def with_gradients(rasterise, splats, camera, **options):
    count, random = splats.positions.shape[1], torch.Generator().manual_seed(0)
    leaves = [x.clone().requires_grad_() for x in (*splats, torch.zeros(3, count))]
    fade = 1.2 * (torch.rand(count, generator=random) > 0.1)
    image, depth = draw(rasterise, Gaussians(*leaves[:-1]), camera, fade, leaves[-1], **options)
    loss = (image * torch.randn(image.shape, generator=random)).sum()
    return image, depth, *torch.autograd.grad(loss, leaves, materialize_grads=True)


@BOTH
def test_two_balls_on_the_axis_give_the_closed_form(rasterise):
    places = [PINHOLE.position + depth * PINHOLE.forward for depth in (4, 2)]
    image, depth = draw(rasterise, balls(places, 0.3, [0.9, 0.4], [[1, 0, 0.5], [0, 1, 0.5]]), PINHOLE)
    y, x = np.mgrid[:70, :53] + 0.5
    far, near = (
        peak * np.exp(-0.5 * ((x - 25) ** 2 / ((15 / z) ** 2 + 0.3) + (y - 37) ** 2 / ((16.8 / z) ** 2 + 0.3)))
        for z, peak in ((4, 0.9), (2, 0.4))
    )
    far, near = far * (far > 1 / 255), near * (near > 1 / 255)
    light = (1 - near) * (1 - far)
    np.testing.assert_allclose(
        image, [far * (1 - near), near, (1 - light) / 2, light, near / 2 + far * (1 - near) / 4], atol=1e-5
    )
    np.testing.assert_allclose(depth, 4 * (light <= 0.5), atol=1e-5)


@BOTH
@pytest.mark.parametrize("lens", LENSES)
@pytest.mark.parametrize(("row", "column"), [(3, 4), (35, 26), (66, 45)])
def test_a_splat_on_a_pixels_ray_is_centred_on_that_pixel(rasterise, lens, row, column):
    rays = Cameras([LENSES[lens]], 0.5).rays(torch.tensor([0]), torch.tensor([row * 53 + column]))
    image, depth = draw(rasterise, balls(rays.origins + 3 * rays.directions, 0.02, [0.9], [[1, 1, 1]]), LENSES[lens])
    center = (np.mgrid[:70, :53] * image[0].numpy()).sum(axis=(1, 2)) / image[0].sum().item()
    np.testing.assert_allclose(center, [row, column], atol=2e-3)
    assert depth[row, column] == pytest.approx(3, rel=1e-5)


@pytest.mark.parametrize("lens", LENSES)
def test_the_shape_on_the_screen_is_that_of_projected_samples(lens):
    camera, turn = LENSES[lens].resized(5300, 7000), Rotation.from_rotvec([1.0, 0.4, -0.7])
    place, deviations = POSE @ [0.9, -1.3, -3, 1], np.array([0.03, 0.01, 0.004])
    splats = balls([place], 1.0, [0.9], [[1, 1, 1]])._replace(
        scales=torch.tensor(deviations).float().log()[:, None],
        rotations=3 * torch.tensor(np.roll(turn.as_quat(), 1)).float()[:, None],
    )
    xx, xy, yy = plain.project(splats, camera.viewpoint([0, 0, 0], 0.2), torch.ones(1), torch.zeros(3, 1)).conics[0]
    samples = place + turn.apply(np.random.default_rng(0).normal(size=(50_000, 3)) * deviations)
    rows, columns = np.divmod(camera.project(torch.tensor(samples))[0].numpy(), 5300)
    np.testing.assert_allclose(np.array([[xx, xy], [xy, yy]]) @ np.cov(columns, rows), np.eye(2), atol=0.04)


def test_the_harmonics_are_the_real_ones_with_the_condon_shortley_phase():
    polar, azimuth = np.random.default_rng(0).uniform(0, 3, (2, 20))
    ours = spherical_harmonics(np.sin(polar) * np.cos(azimuth), np.sin(polar) * np.sin(azimuth), np.cos(polar))
    complex_ones = [(m, sph_harm_y(n, abs(m), polar, azimuth)) for n in (1, 2, 3) for m in range(-n, n + 1)]
    real = [(x.imag if m < 0 else x.real) * (2**0.5 if m else 1) for m, x in complex_ones]
    np.testing.assert_allclose(ours, real, atol=1e-8)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sampled_from(list(LENSES)), st.integers(0, 300), st.integers(0, 3), st.integers(1, 75), st.integers(1, 75))
def test_the_kernels_give_the_plain_image_and_gradients(lens, count, degree, width, height):
    splats, camera = scattered(count, degree, seed=count), LENSES[lens].resized(width, height)
    options = {"has_planes": width % 2 == 0} | ({"blur": 1.1, "faintest": 0.02, "hidden": 0.01} if height % 2 else {})
    results = (with_gradients(x.rasterise, splats, camera, **options) for x in (cpu, plain))
    for ours, theirs in zip(*results, strict=True):
        # Rounding may put a splat on the other side of a threshold in a pixel or two.
        assert (ours - theirs).abs().sum() <= 1e-3 * theirs.abs().sum() + 1e-6


@pytest.mark.parametrize(("lens", "degree"), [(lens, k % 4) for k, lens in enumerate(LENSES, 3)])
def test_gsplats_own_reference_gives_the_plain_image_and_gradients(lens, degree):
    splats = scattered(60, degree, seed=0)
    splats = splats._replace(opacities=splats.opacities.clamp(max=1))  # It clamps an alpha elsewhere.
    camera, options = LENSES[lens], {"has_planes": degree > 0}
    if lens in ("pinhole", "mirrored"):  # Its field of view ends at the image's edges, and ours half a pixel inside.
        x, y = (np.array([0, 53]) - camera.cx) / 50, (np.array([0, 70]) - camera.cy) / 56
        options["field"] = *x, *y, 9.0
    with gsplat_on_the_cpu():
        ours, theirs = (with_gradients(x.rasterise, splats, camera, **options) for x in (cuda, plain))
    for k in (0, *range(2, len(ours))):  # Its depth is a mean, and the plain one a median.
        assert (ours[k] - theirs[k]).abs().sum() <= 1e-3 * theirs[k].abs().sum()


@pytest.mark.parametrize("in_a_pool", [False, True])
def test_threads_change_no_bit_and_pass_errors_on(monkeypatch, in_a_pool):
    if in_a_pool:
        monkeypatch.setattr(cpu_threads, "_openmp", lambda: None)
    splats, before, results = scattered(40_000, 1, seed=0), torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(with_gradients(cpu.rasterise, splats, PINHOLE.resized(90, 130)))
    with pytest.raises(ZeroDivisionError):
        cpu_threads.in_parallel(lambda x: 1 / x, [1, 2, 0, 3])
    torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e30, -1e30])
def test_wild_numbers_never_make_a_kernel_leave_its_arrays(value):
    splats = scattered(64, 1, seed=1)
    for k, tensor in enumerate(splats):
        tensor[:, 5 * k : 5 * k + 5] = value
    assert with_gradients(cpu.rasterise, splats, PINHOLE)[0].shape == (5, 70, 53)


@pytest.mark.parametrize("size", [(11, 11), (27, 16), (110, 45)])
def test_the_ssim_loss_is_the_score_and_has_its_gradient(size):
    image = torch.rand(3, *size, generator=torch.Generator().manual_seed(0))
    truth, leaf = (image + 0.5 * image.roll(1, 2)) / 1.7, image.clone().requires_grad_()
    score = image_scores(image.permute(1, 2, 0).numpy(), truth.permute(1, 2, 0).numpy(), np.ones(size, bool))["ssim"]
    values = [ssim(leaf, truth) for ssim in (similarity.ssim, similarity.plain_ssim)]
    assert [x.item() for x in values] == pytest.approx([score] * 2, abs=1e-5)
    ours, theirs = (torch.autograd.grad(3 * x, leaf)[0] for x in values)
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5 * theirs.abs().max())


def test_a_loss_on_the_depth_moves_the_splats_there():
    splats = balls([PINHOLE.position + 3 * PINHOLE.forward], 2.0, [0.95], [[1, 1, 1]])
    model = Splats(Scene(0.4, 9, [0, 0, 0], [1, 1, 1], True, [53, 70], []), splats)
    optimizer = torch.optim.SGD([model.positions], 0.2)
    for _ in range(20):
        optimizer.zero_grad()
        ((depth := model(PINHOLE).depth[37, 25]) - 2).square().backward()
        optimizer.step()
    assert depth.item() == pytest.approx(2, abs=0.01)


def model_of(splats, **scene):
    return Splats(Scene(0.4, 9, [0, 0, 0], [1, 1, 1], True, [53, 70], [], **scene), splats)


def test_a_slanted_disc_has_its_planes_depths_and_normal_and_costs_nothing():
    center, turn = PINHOLE.position + 3 * PINHOLE.forward, Rotation.from_rotvec([0.6, -0.1, 0])
    disc = balls([center], 1.0, [0.98], [[1, 1, 1]])._replace(
        scales=torch.tensor([[1.0], [1.0], [-8.0]]), rotations=torch.tensor(np.roll(turn.as_quat(), 1)).float()[:, None]
    )
    normal, model = turn.apply([0, 0, 1]), model_of(disc)
    raster = model(PINHOLE, planes=True)
    np.testing.assert_allclose(raster.normals[:, 30, 20].detach(), normal, atol=1e-3)
    depths = (center - PINHOLE.position) @ normal / (PINHOLE.rays().directions.numpy() @ normal).reshape(70, 53)
    np.testing.assert_allclose(surface_depth(model, PINHOLE)[27:47, 15:35], depths[27:47, 15:35], rtol=1e-3)
    assert np.ptp(depths[27:47, 15:35]) > 0.4


def test_a_wall_of_balls_costs_more_than_one_of_discs_and_fog_more_than_a_wall():
    def losses(thickness, flatness, opacity=0.7):
        random = np.random.default_rng(0)
        x, y = random.uniform(-4, 4, (2, 4000))
        places = np.column_stack([x, y, 0.5 * x - 3 + random.normal(0, thickness, 4000), 0 * x + 1]) @ POSE.T
        turn = Rotation.from_matrix(POSE[:, :3]) * Rotation.from_rotvec([0, -np.arctan(0.5), 0])
        wall = balls(places, 0.15, [opacity] * 4000, np.ones((4000, 3)))
        wall.scales[2] -= flatness
        wall.rotations[:] = torch.tensor(np.roll(turn.as_quat(), 1))[:, None]
        surface = Surface.of(model_of(wall)(PINHOLE, planes=True), PINHOLE, PINHOLE)
        return surface.normal_loss(torch.zeros(3, 70, 53)).item(), surface.distortion_loss().item()

    discs, round_ones, fog = losses(0, 5), losses(0, 0), losses(0.7, 5, opacity=0.2)
    assert discs[0] < 0.5 * round_ones[0] and discs[1] < 0.5 * fog[1]


def test_a_larger_image_shows_thin_splats_as_wide_as_they_were_learnt():
    specks = scattered(300, 0, seed=0)._replace(scales=torch.full((3, 300), -5.0))
    large = PINHOLE.resized(159, 210)
    learnt = model_of(specks)(PINHOLE).color
    kept, thinned = (model_of(specks, longest_focal=x)(large).color[:, 1::3, 1::3] for x in (PINHOLE.fx, None))
    torch.testing.assert_close(kept, learnt, atol=1e-3, rtol=0)
    assert thinned.sum() < 0.3 * learnt.sum()


@pytest.mark.parametrize("lens", ["pinhole", "mirrored"])
def test_the_cameras_probe_has_the_slope_of_each_correction(lens):
    camera, random = LENSES[lens], torch.Generator().manual_seed(0)
    points = camera.rays()[::97].at(torch.linspace(1, 5, 39)[:, None])[:, 0].T.double()
    weights = torch.randn(2, 39, generator=random)

    def loss(correction, points):
        return (torch.stack(corrected(camera, correction).locate(points.T)[:2]) * weights).sum()

    probe = torch.zeros(10, dtype=torch.float64, requires_grad=True)
    loss(np.zeros(10), CameraProbe.apply(points, probe, camera.viewpoint([0, 0, 0], 0.2))).backward()
    slopes = [(loss(step, points) - loss(-step, points)) / 2e-5 for step in 1e-5 * np.eye(10)]
    np.testing.assert_allclose(probe.grad, slopes, rtol=1e-5)
