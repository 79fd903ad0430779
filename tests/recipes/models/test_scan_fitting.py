"""Poses, codes, normals and detail, on shapes whose distances are known in closed form."""

import numpy as np
import pytest
import torch
import trimesh
from scipy.spatial.transform import Rotation

from recipes.data.shapes.scanned import Scan
from recipes.io.records import Surface
from recipes.models.geometry import Frame
from recipes.models.meshing import extract_mesh
from recipes.models.scans.cells import coordinates_of
from recipes.models.scans.contour import contour
from recipes.models.scans.fitting import follow
from recipes.models.scans.multilevel import Equations, Grids
from recipes.models.scans.octree import Octree
from recipes.models.scans.outline import Dipoles
from recipes.models.scans.registration import free_axes
from recipes.models.scans.shape_prior import ShapePrior
from recipes.models.scans.splines import SplineField
from recipes.models.scans.surface import field_of_mesh, surface_of

CENTRES = torch.tensor([[-0.35, -0.2, 0], [0.15, -0.25, 0], [0.2, 0.2, -0.1], [0.25, 0.3, 0.35]])
RADII = torch.tensor([0.45, 0.3, 0.36, 0.24])
TURN = Rotation.from_rotvec([2.0, -1.0, 0.7]).as_matrix()


class Balls(torch.nn.Module):
    """Four balls in a lopsided chain. The code changes their radii."""

    def forward(self, codes, points):
        return ((points[:, :, None] - CENTRES).norm(dim=-1) - RADII - codes[:, None]).amin(dim=-1)


@pytest.fixture(scope="module")
def prior():
    return ShapePrior(Balls(), 0.03 * torch.randn(12, 4, generator=torch.Generator().manual_seed(0)), 0, 0.1)


def on_ball(count, radius=0.7, seed=0):
    directions = np.random.default_rng(seed).normal(size=(count, 3))
    return radius * directions / np.linalg.norm(directions, axis=1, keepdims=True)


def ball(radius, centre=0.0):
    return lambda points: np.linalg.norm(points - centre, axis=1) - radius


def test_a_spline_field_has_the_values_and_gradients_of_a_smooth_function_and_halves_exactly():
    field, points = SplineField.through(ball(0.5, 2.0), 16, 1.0), np.random.default_rng(0).uniform(-0.6, 0.6, (99, 3))
    values, gradients = field.with_gradients(points)
    np.testing.assert_allclose(values, ball(0.5, 2.0)(points), atol=2e-4)
    np.testing.assert_allclose(gradients, (points - 2) / np.linalg.norm(points - 2, axis=1, keepdims=True), atol=3e-3)
    np.testing.assert_allclose([field(points), field.halved()(points)], [values] * 2, atol=1e-5)


def test_the_likeliest_field_is_the_posterior_mean_of_its_gaussian_process():
    random = np.random.default_rng(0)
    points, asked = random.uniform(-1, 1, (2, 30, 3))
    grids = Grids(octree := Octree(points, np.where(points[:, 0] > 0, 0.3, 0.6)))

    def features(places):
        """Each free spline of each grid, from its formula."""
        levels = []
        for level in octree.levels:
            t = np.abs(places[:, None] / level.width - coordinates_of(level.free) - 0.5)
            levels.append(level.width * np.where(t < 0.5, 0.75 - t**2, (1.5 - t).clip(min=0) ** 2 / 2).prod(axis=2))
        return np.hstack(levels)

    known = np.vstack([features(points), (features(points + np.array([1e-6, 0, 0])) - features(points)) / 1e-6])
    targets = random.normal(size=60)
    expected = features(asked) @ known.T @ np.linalg.solve(known @ known.T + np.eye(60), targets)
    parts = zip(octree.matrices(points)[:2], np.split(targets, 2), strict=True)
    details = grids.likeliest([Equations(*x, np.ones(30)) for x in parts], grids.widths, 0 * grids.widths, 200)
    np.testing.assert_allclose(octree.values(grids.summed(details), asked), expected, atol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_cells_of_any_mix_of_sizes_give_a_closed_surface(seed):
    points, widths = on_ball(60, seed=seed), 2 ** np.random.default_rng(seed).uniform(-8, -3, 60)
    mesh = contour(ball(0.7), np.array([[-1, -1, -1], [1, 1, 1]]), points, widths, 8, 0.15)
    assert mesh.is_watertight and mesh.euler_number == 2
    assert mesh.volume == pytest.approx(4 / 3 * np.pi * 0.7**3, rel=0.03)


def test_the_field_of_a_mesh_is_its_signed_distance():
    field, points = (
        field_of_mesh(trimesh.creation.icosphere(3, 0.7), 1.05),
        on_ball(50) * np.linspace(0.7, 1.3, 50)[:, None],
    )
    np.testing.assert_allclose(field(points), ball(0.7)(points), atol=5e-3)


def test_dipoles_face_out_of_a_ring_and_wind_once_round_its_inside():
    ring = trimesh.creation.torus(0.6, 0.25)
    points, faces = trimesh.sample.sample_surface(ring, 1200, seed=0)
    dipoles = Dipoles.of_cloud(np.array(points), None)
    assert (dipoles.normals_at(points) * ring.face_normals[faces]).sum(axis=1).min() > 0
    np.testing.assert_allclose(dipoles.winding(np.array([[0.6, 0, 0], [0, 0, 0], [1, 1, 1]])), [1, 0, 0], atol=0.15)


def test_detail_averages_noise_away_where_there_are_points_and_leaves_the_rest():
    points = on_ball(4000)
    points = np.random.default_rng(1).normal(points[points[:, 0] > 0], 0.01)
    widths, noise = np.full((2, len(points)), [[0.03], [0.01]])
    field, probes = follow(points, None, widths, noise, SplineField.through(ball(0.66), 16, 1.05)), on_ball(500, seed=2)
    assert np.abs(field(probes[probes[:, 0] > 0.1])).mean() < 0.003
    np.testing.assert_allclose(field(probes[probes[:, 0] < -0.6]), 0.04, atol=2e-3)
    assert field.noise == pytest.approx(0.007, rel=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("hole", [False, True])
def test_a_prior_fills_a_hole_and_is_overruled_where_the_scan_is_closed(hole):
    bump, horn = np.array([0, 0, 0.62]), np.array([0.7, 0, 0])
    wrong = SplineField.through(lambda x: np.min([ball(0.6)(x), ball(0.25, bump)(x), ball(0.25, horn)(x)], 0), 64, 1.05)
    points = on_ball(4000, 0.6)
    mesh, _ = surface_of(Surface(points[points[:, 2] < (0.5 if hole else 1)]), wrong, 64)
    assert mesh.is_watertight
    np.testing.assert_allclose(mesh.bounds, [[-0.6] * 3, [0.6, 0.6, 0.87 if hole else 0.6]], atol=0.02)


def scan_of_balls(code, kept):
    mesh = extract_mesh(lambda points: Balls()(code[None], points[None])[0], 64)
    points = np.array(trimesh.sample.sample_surface(mesh, 400, seed=0)[0])
    points = points[points @ [0.2, -1, 0.5] < kept]
    frame = Frame.around(own := 30 * points @ TURN + 1000)
    return points, Scan(frame.normalize(own), frame=frame)


@pytest.mark.parametrize("kept", [pytest.param(9, id="whole", marks=pytest.mark.slow), pytest.param(0.3, id="partial")])
def test_pose_and_code_are_found_from_any_turn(prior, kept):
    code = torch.tensor([0.03, -0.03, 0.02, -0.02])
    points, scan = scan_of_balls(code, kept)
    found = prior.fit(scan.rows(), free_axes(True, True, True), 1500, False, np.random.default_rng(0))
    placed = scan.placed(found.poses)
    np.testing.assert_allclose(placed.points, points, atol=0.02)
    np.testing.assert_allclose(placed.frame.restore(placed.points), 30 * points @ TURN + 1000, atol=1e-9)
    torch.testing.assert_close(prior.code_alone(found, scan.rows()), code, rtol=0, atol=0.01)


@pytest.mark.parametrize("free", [(False, True, True), (True, False, False)])
def test_a_search_that_is_off_leaves_its_part_of_the_pose(prior, free):
    rows = scan_of_balls(torch.zeros(4), 9)[1].rows()[:60]
    poses = prior.fit(rows, free_axes(*free), 20, True, np.random.default_rng(0)).poses
    changed = not poses.rotation[0].equal(torch.eye(3)), bool(poses.shift.any()), poses.scale.item() != 1
    assert changed == free


def test_points_that_all_but_coincide_can_be_fitted(prior):
    rows = scan_of_balls(torch.zeros(4), 9)[1].rows()[:200] * 1e-3 + torch.tensor([0.9, 0, 0, 0, 0])
    found = prior.fit(rows, free_axes(True, True, True), 10, True, np.random.default_rng(0))
    assert prior.distances(prior.code_of(found)[0], found.poses.place(rows[:, :3])[0]).abs().max() < 0.02


def test_modes_and_samples_have_the_spread_of_the_training_codes(prior):
    _, values, directions = np.linalg.svd((prior.codes - prior.codes.mean(dim=0)).numpy())
    step = (prior.along_mode(0, 2) - prior.along_mode(0, -2)).numpy()
    assert abs(step @ directions[0]) == pytest.approx(4 * values[0] / 12**0.5, rel=1e-4)
    random = np.random.default_rng(0)
    samples = np.stack([prior.sample(random) for _ in range(4000)])
    np.testing.assert_allclose(np.cov(samples.T), np.cov(prior.codes.numpy().T, ddof=0), atol=1e-4)
    assert (
        prior.unusualness(prior.mean) == 0 < prior.unusualness(prior.codes[0]) < 2 < prior.unusualness(prior.mean + 0.2)
    )
