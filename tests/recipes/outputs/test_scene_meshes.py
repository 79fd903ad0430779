"""A scene's mesh as a GLB file."""

from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from scipy.spatial.transform import Rotation

from recipes.data.photos.placement import up_direction
from recipes.models.cameras import Camera
from recipes.models.radiance.rendering import Scene
from recipes.outputs.fusion import fuse
from recipes.outputs.images import Render
from recipes.outputs.meshes import write_mesh
from recipes.outputs.sky import without_sky
from recipes.synthetic import toy_scene

TURN = Rotation.from_rotvec([0.9, -2.0, 0.4]).as_matrix()


def cameras_of(longitudes, latitude):
    return [Camera(TURN @ toy_scene._pose(x, latitude)[:3], 8, 8, 8, 8, 4, 4) for x in longitudes]


@pytest.mark.parametrize(("arc", "latitude"), [(3, 0.3), (0.7, 0.6), (0.7, -0.4), (0, 0)])
def test_up_is_found_from_cameras_that_look_down_or_up_and_one_that_lies_on_its_side(arc, latitude):
    cameras = cameras_of(np.linspace(-arc, arc, 20), latitude)
    assert np.degrees(np.arccos(up_direction([*cameras, cameras[3].turned()]) @ TURN[:, 2])) < 3


@pytest.mark.parametrize("offset", [0, 5e6])
def test_a_glb_stands_upright_at_its_size_and_has_linear_colours(offset):
    cone = trimesh.creation.cone(0.5, 2)
    colors = np.tile(np.array([255, 188, 0], np.uint8), (len(cone.vertices), 1))  # 188 is half of the light.
    write_mesh(Path("scene.glb"), cone.vertices @ TURN.T + offset, cone.faces, colors, TURN[:, 2])
    mesh = trimesh.load_scene("scene.glb", process=False).to_mesh()
    np.testing.assert_allclose(mesh.vertices[:, 1] - mesh.vertices[:, 1].min(), cone.vertices[:, 2], atol=1e-5)
    assert mesh.apply_translation(-mesh.vertices[0]).volume == pytest.approx(cone.volume)
    assert np.abs(mesh.visual.vertex_colors - np.array([255, 128, 0, 255])).max() <= 1


def test_a_glb_faces_the_side_that_it_was_seen_from():
    corners = np.array([[0, 0, 0], [1, 0, 0], [0, 0, 2.0]])  # One is to the front, and one is up.
    write_mesh(Path("scene.glb"), corners @ TURN.T, np.array([[0, 1, 2]]), None, TURN[:, 2], TURN @ [0.6, 0, 0.5])
    mesh = trimesh.load_scene("scene.glb", process=False).to_mesh()
    np.testing.assert_allclose(mesh.vertices, [[0, 0, 0], [0, 0, 1], [0, 2, 0]], atol=1e-6)


def test_a_crumb_in_front_of_a_wall_is_dropped_and_a_large_board_stays():
    depth = torch.full((96, 96), 5.0)
    depth[20:60, 10:45], depth[40:54, 64:78] = 4.4, 3.6
    rendered = Render(Camera(np.eye(3, 4), 96, 96, 240, 240, 48, 48), torch.zeros(96, 96, 3), depth)
    vertices, _, _ = fuse([rendered], Scene(1, 9, [0, 0, -4.3], [1, 1, 1], False, [96, 96], [1, 1]), 64)
    assert (vertices[:, 2].min(), vertices[:, 2].max()) == pytest.approx((-5.0, -4.4), abs=0.02)


def test_only_the_sky_loses_its_depths():
    color = torch.rand(40, 40, 3, generator=torch.Generator().manual_seed(0)) / 2
    color[:10] = color[30:] = color[14:19, 5:35] = torch.tensor([0.5, 0.7, 0.95])  # The sky, a lake and a window.
    rendered = Render(Camera(np.eye(3, 4), 40, 40, 40, 40, 20, 20), color, torch.ones(40, 40))
    depths = without_sky(rendered, np.array([0, 1, 0])).depth
    assert not depths[:10].any() and depths[10:].all()
