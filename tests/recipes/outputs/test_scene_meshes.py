"""A scene's mesh and its texture."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from scipy.spatial.transform import Rotation

from recipes.data.photos.placement import up_direction
from recipes.models.cameras import Camera
from recipes.models.radiance.rendering import Scene
from recipes.outputs import textures
from recipes.outputs.fusion import confirmed, fuse
from recipes.outputs.images import Render
from recipes.outputs.meshes import write_mesh
from recipes.outputs.sky import without_sky
from recipes.outputs.textured_meshes import write_textured
from recipes.outputs.textures import cut_texture, relit
from recipes.outputs.upright import Upright
from recipes.synthetic import toy_scene
from tests import wall

TURN = Rotation.from_rotvec([0.9, -2.0, 0.4]).as_matrix()


def cameras_of(longitudes, latitude):
    return [Camera(TURN @ toy_scene._pose(x, latitude)[:3], 8, 8, 8, 8, 4, 4) for x in longitudes]


@pytest.mark.parametrize(("arc", "latitude"), [(3, 0.3), (0.7, 0.6), (0.7, -0.4), (0, 0)])
def test_up_is_found_from_cameras_that_look_down_or_up_and_one_that_lies_on_its_side(arc, latitude):
    cameras = cameras_of(np.linspace(-arc, arc, 20), latitude)
    assert np.degrees(np.arccos(up_direction([*cameras, cameras[3].turned()]) @ TURN[:, 2])) < 3


@pytest.mark.parametrize("offset", [0, 5e6])
def test_a_glb_is_at_its_place_and_size_and_has_linear_colours(offset):
    cone = trimesh.creation.cone(0.5, 2)
    colors = np.tile(np.array([255, 188, 0], np.uint8), (len(cone.vertices), 1))  # 188 is half of the light.
    write_mesh(Path("scene.glb"), cone.vertices + offset, cone.faces, colors)
    mesh = trimesh.load_scene("scene.glb", process=False).to_mesh()
    np.testing.assert_allclose(mesh.vertices - offset, cone.vertices, atol=1e-5)
    assert np.abs(mesh.visual.vertex_colors - np.array([255, 128, 0, 255])).max() <= 1


def test_a_scene_is_centred_stands_upright_and_faces_the_side_that_it_was_seen_from():
    cameras = cameras_of([-0.4, 0, 0.4], 0.3)
    front = cameras[1].position - (cameras[1].position @ TURN[:, 2]) * TURN[:, 2]
    scene = Scene(1, 9, [5e6] * 3, [1] * 3, False, [8, 8], [8, 8])
    points = 5e6 + np.array([[0, 0, 0], front / np.linalg.norm(front), 2 * TURN[:, 2]])
    upright = Upright.of(scene, cameras, points, (0, 0, 0)).points(points)
    np.testing.assert_allclose(upright, [[0, 0, 0], [0, 0, 1], [0, 2, 0]], atol=0.06)


def wall_renders(count=5):
    renders = []
    for pose in map(wall.pose, range(count)):
        depths, colors = (torch.from_numpy(x).float() for x in wall.seen(pose))
        renders.append(Render(Camera(pose[:3], 64, 48, wall.FOCAL, wall.FOCAL, 32, 24), colors, depths))
    return renders


WALL = Scene(1, 9, [0, 0, 0], [1, 0.8, 0.6], False, [64, 48], [1, 1])


@pytest.mark.parametrize(("name", "side"), [("my wall.obj", 4096), ("wall.glb", 4096), ("wall.glb", 256)])
def test_the_texture_shows_the_photos_where_they_are_whatever_their_exposure(name, side, monkeypatch):
    monkeypatch.setattr(textures, "MOST_SIDE", side)
    renders = wall_renders()
    vertices, faces, colors = fuse(renders, WALL, 24)

    def photo_of(index):
        photo = renders[index].color.numpy() * np.float32(0.7 + 0.15 * index)
        return renders[index].camera, relit(photo, np.ones((48, 64), bool), renders[index])

    texture = cut_texture(trimesh.Trimesh(vertices, faces, process=False), 0 * colors, renders, photo_of)
    write_textured(Path(name), vertices, faces, texture)
    (mesh,) = trimesh.load_scene(name, process=False).geometry.values()
    errors = np.abs(mesh.visual.to_color().vertex_colors[:, :3] / 255 - wall.color_at(mesh.vertices))
    assert errors.mean() < 0.3 * wall.PATTERN.std() and max(texture.image.size) <= side
    assert np.median(mesh.vertex_normals @ wall.NORMAL) > 0.99 * np.linalg.norm(wall.NORMAL)


def test_what_only_one_view_has_is_left_out_and_a_small_hole_is_closed():
    renders = []
    for rendered in wall_renders():
        points = rendered.camera.rays().at(rendered.depth.view(-1, 1))[:, 0]
        renders.append(replace(rendered, depth=rendered.depth * (points.norm(dim=1) > 0.12).view(48, 64)))
    renders[0].depth[:, :20] *= 0.9
    vertices, faces, _ = fuse(confirmed(renders, [0, 0, 0]), replace(WALL, half_sides=[5, 0.8, 0.6]), 200)
    assert np.abs(vertices @ wall.NORMAL).max() < 0.06
    edges, uses = np.unique(trimesh.Trimesh(vertices, faces, process=False).edges_sorted, axis=0, return_counts=True)
    assert np.linalg.norm(vertices[edges[uses == 1]], axis=2).min() > 0.5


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
