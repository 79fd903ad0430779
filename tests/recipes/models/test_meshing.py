import math

import numpy as np
import pytest
import torch
import trimesh
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.plain_deepsdf import dense_grid
from recipes.models.meshing import extract_mesh, marching_cubes


def ball(centre, radius):
    return lambda points: (points - torch.tensor(centre)).norm(dim=1) - radius


def box(centre, half_sizes):
    def field(points):
        beyond = (points - torch.tensor(centre)).abs() - torch.tensor(half_sizes)
        return beyond.relu().norm(dim=1) + beyond.amax(dim=1).clamp(max=0)

    return field


def union(*fields):
    return lambda points: torch.stack([field(points) for field in fields]).amin(dim=0)


def assert_same_as_dense(field, resolution, **options):
    mesh, dense = extract_mesh(field, resolution, **options), marching_cubes(dense_grid(field, resolution), 1.0)
    np.testing.assert_array_equal(mesh.faces, dense.faces)
    np.testing.assert_allclose(mesh.vertices, dense.vertices, atol=1e-4)
    return mesh


def test_a_ball_is_closed_faces_outward_and_lies_where_it_should():
    mesh = extract_mesh(ball([0.3, -0.1, 0.2], 0.5), 96)
    assert mesh.is_watertight
    assert mesh.volume == pytest.approx(4 / 3 * math.pi * 0.5**3, rel=2e-3)
    np.testing.assert_allclose(np.linalg.norm(mesh.vertices - [0.3, -0.1, 0.2], axis=1), 0.5, atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("trusted", [math.inf, 0.1, 0.02])
def test_no_thin_part_is_lost(trusted):
    """A plate, a wire and a speck, each about one cell of 256³ thick and far from each other."""
    parts = union(
        box([0.0, 0.0, 0.52], [0.4, 0.4, 0.005]),
        box([0.343, -0.47, -0.2], [0.005, 0.005, 0.5]),
        ball([-0.6, 0.61, -0.53], 0.008),
    )
    mesh = assert_same_as_dense(lambda points: parts(points).clamp(-trusted, trusted), 256, trusted=trusted)
    assert mesh.body_count == 3


def test_a_field_far_steeper_than_a_distance_leaves_no_holes():
    shape = union(ball([0.0, 0.0, 0.0], 0.3), box([0.4, 0.03, 0.03], [0.45, 0.012, 0.012]))
    assert assert_same_as_dense(lambda points: 50 * shape(points), 128).bounds[1, 0] > 0.8


@given(st.integers(0, 10**6), st.integers(8, 70))
def test_random_shapes_match_the_dense_grid(seed, resolution):
    random = np.random.default_rng(seed)
    parts = [box(random.uniform(-1, 1, 3).tolist(), (random.random(3) ** 3).tolist()) for _ in range(4)]
    mesh = assert_same_as_dense(union(*parts), resolution)
    assert mesh.is_watertight or mesh.is_empty


def test_few_nodes_are_asked_for():
    asked = []
    extract_mesh(lambda points: asked.append(len(points)) or ball([0.0, 0.0, 0.0], 0.5)(points), 256)
    assert sum(asked) < 256**3 / 30


def test_a_surface_through_grid_nodes_stays_closed_when_vertices_are_merged():
    mesh = extract_mesh(box([0.0, 0.0, 0.0], [0.5, 0.5, 0.5]), 9)
    assert trimesh.Trimesh(mesh.vertices, mesh.faces, process=True).is_watertight


def test_a_field_without_an_inside_gives_an_empty_mesh():
    assert extract_mesh(ball([0.0, 0.0, 0.0], -0.1), 32).is_empty
