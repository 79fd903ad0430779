import igl
import numpy as np
import pytest
import trimesh
from hypothesis import given
from hypothesis import strategies as st

from recipes.evaluation.distances import iou
from recipes.io.meshes import MESH_SUFFIXES, read_mesh
from recipes.models.geometry import Frame
from recipes.models.solids import SHEET_RADIUS, Solid

POINTS = np.random.default_rng(0).uniform(-0.9, 0.9, (4000, 3))


def box(half_sizes, centre=(0, 0, 0)):
    return trimesh.creation.box(2 * np.array(half_sizes)).apply_translation(centre)


def box_sdf(points, half_sizes, centre=(0, 0, 0)):
    beyond = np.abs(points - centre) - half_sizes
    return np.linalg.norm(beyond.clip(min=0), axis=1) + beyond.max(axis=1).clip(max=0)


def solid_of(*meshes):
    mesh = trimesh.util.concatenate(meshes)
    return Solid.of_any_mesh(mesh.vertices, mesh.faces)


@given(st.lists(st.booleans(), min_size=12, max_size=12), st.booleans(), st.booleans())
def test_a_box_has_its_closed_form_however_its_faces_are_turned_doubled_or_split(flipped, doubled, split):
    mesh = box([0.5, 0.3, 0.2])
    vertices, faces = mesh.vertices, np.where(np.array(flipped)[:, None], mesh.faces[:, ::-1], mesh.faces)
    faces = np.vstack([faces, faces[:, ::-1]]) if doubled else faces
    if split:  # Cracks too wide to be welded make each triangle a patch of its own.
        corners = vertices[faces[:12]]
        vertices, faces = (
            (corners + 1e-5 * (corners.mean(1, keepdims=True) - corners)).reshape(-1, 3),
            np.arange(36).reshape(-1, 3),
        )
    sdf = Solid.of_any_mesh(vertices, faces).signed_distance(POINTS)
    np.testing.assert_allclose(sdf, box_sdf(POINTS, [0.5, 0.3, 0.2]), atol=1e-5)


def test_a_hole_does_not_let_the_outside_in():
    ball = trimesh.creation.icosphere(3, 0.7)
    holed = Solid.of_any_mesh(ball.vertices, ball.faces[ball.triangles_center[:, 2] < 0.62][:, ::-1])
    radii = np.linalg.norm(POINTS, axis=1)
    clear = (np.abs(radii - 0.7) > 0.01) & (POINTS[:, 2] < 0.55)
    np.testing.assert_array_equal(holed.contains(POINTS)[clear], radii[clear] < 0.7)


def test_inner_walls_and_cavities_do_not_count():
    cavity = box([0.2, 0.2, 0.2])
    cavity.invert()
    sdf = solid_of(box([0.6, 0.6, 0.6]), cavity, box([0.1, 0.1, 0.1], [0.4, 0, 0])).signed_distance(POINTS)
    np.testing.assert_allclose(sdf, box_sdf(POINTS, [0.6, 0.6, 0.6]), atol=1e-6)


def test_boxes_that_share_a_wall_are_one_solid():
    sdf = solid_of(box([0.3] * 3, [-0.3, 0, 0]), box([0.3] * 3, [0.3, 0, 0])).signed_distance(POINTS)
    np.testing.assert_allclose(sdf, box_sdf(POINTS, [0.6, 0.3, 0.3]), atol=1e-6)


def test_overlapping_parts_are_united_and_only_their_outside_is_surface():
    parts = ([0.7, 0.2, 0.2], (0, 0, 0)), ([0.3, 0.6, 0.3], (0.1, 0, 0))
    solid = solid_of(*(box(*part) for part in parts))
    np.testing.assert_array_equal(solid.contains(POINTS), np.minimum(*(box_sdf(POINTS, *p) for p in parts)) < 0)
    surface = solid.surface(3000, np.random.default_rng(0))
    assert np.abs(np.minimum(*(box_sdf(surface.points, *part) for part in parts))).max() < 2e-4
    assert not solid.contains(surface.points + 1e-4 * surface.normals).any()


def test_a_sheet_gets_a_thickness():
    square = np.array([[-0.5, -0.5, 0], [0.5, -0.5, 0], [0.5, 0.5, 0], [-0.5, 0.5, 0]])
    sdf = Solid.of_any_mesh(square, np.array([[0, 1, 2], [0, 2, 3]])).signed_distance(POINTS)
    np.testing.assert_allclose(sdf, box_sdf(POINTS, [0.5, 0.5, 0]) - SHEET_RADIUS, atol=1e-9)


@pytest.mark.slow
def test_real_meshes_have_the_inside_of_their_repaired_exact_winding_number(real_data):
    paths = [path for path in (real_data / "meshes").iterdir() if path.suffix.lower() in MESH_SUFFIXES]
    assert len(paths) == 13
    for path in paths:
        mesh = read_mesh(path)
        mesh.vertices = Frame.around(mesh.vertices).normalize(mesh.vertices)
        solid = Solid.of_any_mesh(mesh.vertices, mesh.faces)
        if path.name == "multibody.stl":
            mesh.process().fix_normals(multibody=True)
        points = np.random.default_rng(0).uniform(*(1.1 * mesh.bounds), (3000, 3))
        expected = igl.winding_number(np.array(mesh.vertices), np.array(mesh.faces), points) > 0.5
        assert iou(solid.signed_distance(points) < 0, expected) > 0.98, path
