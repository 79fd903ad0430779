import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from common.errors import UserError
from recipes.data.photos.bounds import find_scene
from recipes.data.photos.captures import PhotoSpec, read_capture
from recipes.data.photos.pixels import Pixels
from recipes.data.photos.transforms import write_transforms
from recipes.models.lenses import Lens
from recipes.synthetic import toy_scene
from tests.colmap import require_colmap, with_pycolmap
from tests.helpers import REFERENCE

POSE = [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 4], [0, 0, 0, 1]]
RGB = np.random.default_rng(0).integers(0, 256, (8, 12, 3), dtype=np.uint8)


def capture_of(data, **settings):
    return read_capture(PhotoSpec(data=data, **settings), Path("run"))


def pixels_of(data, **settings):
    return Pixels(capture_of(data, holdout_every=None, **settings).train, PhotoSpec(**settings), "cpu")


def everything(pixels):
    rays, rgba, mask = pixels[torch.arange(len(pixels))]
    return rays.origins, rays.directions, rgba, mask


def write_capture(frames=({},), top=None, folder="data", image=None):
    """A transforms.json whose frames differ from a plain one as given."""
    Path(folder, "images").mkdir(parents=True, exist_ok=True)
    listed = []
    for index, frame in enumerate(frames):
        (image or Image.fromarray(RGB)).save(f"{folder}/images/{index:02}.png")
        listed.append({"file_path": f"images/{index:02}.png", "transform_matrix": POSE} | frame)
    top = {"fl_x": 10, "w": 12.0, "h": 8.0} if top is None else top
    Path(folder, "transforms.json").write_text(json.dumps(top | {"frames": listed}))
    return folder


def write_colmap(camera="PINHOLE 12 8 10 11 6 4"):
    """One camera at (1, 2, 3) that looks along +x with +z up, and three points before it."""
    require_colmap()
    write_capture()
    Path("data/transforms.json").unlink()
    (model := Path("data/sparse/0")).mkdir(parents=True)
    (model / "cameras.txt").write_text(f"# comment\n7 {camera}\n")
    (model / "images.txt").write_text("5 0.5 0.5 -0.5 0.5 2 3 -1 7 00.png\n1 1 1 2 2 2 3 3 3\n")
    (model / "points3D.txt").write_text("".join(f"{k + 1} {3 + k} 2 3 0 0 0 0.1 5 {k}\n" for k in range(3)))
    return "data"


@pytest.mark.parametrize(
    ("top", "frame", "lens"),
    [
        ({"camera_angle_x": 2 * np.arctan(0.6)}, {}, [10, 10, 6, 4]),
        ({"y_fov": 90, "w": 12, "h": 8}, {}, [4, 4, 6, 4]),
        ({"fl_x": 10, "fl_y": 11, "cx": 5, "cy": 3, "camera_angle_x": 1}, {}, [10, 11, 5, 3]),
        ({"fl_x": 10, "fl_y": 11, "cx": 5}, {"fl_x": 20, "cx": 7}, [20, 20, 7, 4]),
        ({"fl_x": 80, "cx": 40, "cy": 32, "w": 96, "h": 64}, {}, [10, 10, 5, 4]),
    ],
)
def test_intrinsics_are_found_however_they_are_stated(top, frame, lens):
    assert pixels_of(write_capture([frame], top)).cameras[0].intrinsics[2:6] == pytest.approx(lens)


@pytest.mark.parametrize(
    ("listed", "stored"),
    [
        ("images\\00.png", "images/00.png"),
        ("./images/00", "images/00.PNG"),
        ("Images/a.png", "images/A.PNG"),
        ("images/café 1.png", "images/cafe\u0301 1.png"),
    ],
)
def test_a_path_is_followed_as_another_system_wrote_it(listed, stored):
    expected = everything(pixels_of(write_capture(folder="clean")))
    write_capture([{"file_path": listed}])
    Path("data/images/00.png").rename(f"data/{stored}")
    file = Path("data/transforms.json")
    file.write_text(file.read_text(), encoding="utf-8-sig")
    torch.testing.assert_close(everything(pixels_of("data")), expected)


@pytest.mark.parametrize("kind", ["L", "16 bits", "P", "LA", "RGBA"])
def test_every_kind_of_image_gives_its_colours(kind):
    grey, alpha = RGB[..., 0], RGB[..., 1] if "A" in kind else np.full((8, 12), 255, np.uint8)
    expected = Image.fromarray(np.dstack([grey, grey, grey, alpha]))
    image = (
        Image.fromarray(grey.astype(np.uint16) * 257)
        if kind == "16 bits"
        else expected.convert("L" if kind == "P" else kind)
    )
    rgba, _ = pixels_of(write_capture(image=image.convert("P") if kind == "P" else image)).image(0)
    np.testing.assert_allclose(255 * rgba, expected, atol=1e-3)


@pytest.mark.parametrize("stated", [(12, 8), (8, 12)])
def test_a_photo_that_exif_turns_is_upright_with_each_colour_on_its_ray(stated):
    stored = pixels_of(write_capture(folder="stored"))
    write_capture(top={"fl_x": 10, "w": stated[0], "h": stated[1]})
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.fromarray(RGB).save("data/images/00.png", exif=exif)
    _, directions, rgba, _ = everything(pixels_of("data"))
    np.testing.assert_allclose(255 * rgba.view(12, 8, 4)[..., :3], np.rot90(RGB, -1), atol=1e-3)
    if stated == (12, 8):
        torch.testing.assert_close(directions.view(12, 8, 3), everything(stored)[1].view(8, 12, 3).rot90(-1))
    else:
        assert directions[0].tolist() == pytest.approx([-0.35, 0.55, -1])


@pytest.mark.parametrize("settings", [{"downscale": 2}, {"max_image_side": 8, "whole_factor": True}])
def test_reducing_averages_blocks_of_each_channel(settings):
    rgba = np.dstack([RGB, RGB[::-1, :, 0]])
    pixels = pixels_of(write_capture(image=Image.fromarray(rgba)), **settings)
    np.testing.assert_allclose(255 * pixels.image(0)[0], rgba.reshape(4, 2, 6, 2, 4).mean(axis=(1, 3)), atol=0.51)
    assert pixels.cameras[0].intrinsics[2:6] == (5, 5, 3, 2)


def test_a_reduced_copy_is_used_and_not_reduced_again():
    write_capture()
    Path("data/images").rename("data/images_2")
    Image.fromarray(RGB[:4, :6]).save("data/images_2/00.png")
    np.testing.assert_allclose(255 * pixels_of("data", downscale=2).image(0)[0][..., :3], RGB[:4, :6], atol=1e-3)


@pytest.mark.parametrize("white", [1, 255])
def test_a_mask_of_any_size_says_what_counts_among_views_of_several_sizes(white):
    write_capture([{"w": 6, "h": 3}, {"mask_path": "mask.png"}])
    Image.fromarray(RGB[:3, :6]).save("data/images/00.png")
    Image.fromarray(np.array([[0, 1, 1], [1, 1, 0]], np.uint8) * white).save("data/mask.png")
    _, directions, rgba, mask = everything(pixels_of("data"))
    assert mask.tolist() == [1] * 18 + np.kron([[0, 1, 1], [1, 1, 0]], np.ones((4, 4))).ravel().tolist()
    np.testing.assert_allclose(255 * rgba[18:, :3], RGB.reshape(-1, 3), atol=1e-3)
    assert directions[18].tolist() == pytest.approx([-0.55, 0.35, -1])


def test_every_eighth_view_by_name_is_held_out_of_those_that_have_an_image(caplog):
    write_capture([{}] * 12)
    Path("data/images/03.png").unlink()
    capture = capture_of("data")
    assert [view.name for view in capture.test] == ["images/00.png", "images/09.png"]
    assert len(capture.train) == 9 and "images/03.png" in caplog.text


def test_a_given_split_is_kept():
    top = {"fl_x": 10, "val_filenames": ["images\\01.png"], "test_filenames": ["./images/02.png"]}
    capture = capture_of(write_capture([{}] * 4, top))
    assert [[x.image.stem for x in part] for part in (capture.train, capture.val, capture.test)] == [
        ["00", "03"],
        ["01"],
        ["02"],
    ]


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        ({"transform_matrix": np.full((4, 4), np.nan).tolist()}, "not finite"),
        ({"transform_matrix": np.diag([1, 1, 0, 1]).tolist()}, "singular"),
        ({"transform_matrix": [1, 2, 3]}, "shape"),
        ({"camera_model": "CYLINDRICAL"}, "CYLINDRICAL"),
        ({"camera_model": "OPENCV_FISHEYE", "k5": 0.1}, "its lens has k5"),
        ({"b1": "0.5", "p3": 0}, "its lens has b1,"),
        ({"dist_coeffs": [[0, 0.1, 0, 0]]}, "its lens has dist_coeffs"),
        ({"distortion_params": [0.1, 0, 0, 0, 0]}, "order of its 5 distortion_params"),
        ({"transform_matrix": (np.eye(4) + np.eye(4, k=-3)).tolist()}, "transposed"),
        ({"camera_axes": "unity"}, "opengl or opencv"),
        ({"fl_x": 0}, "focal length is zero"),
        ({"w": 8, "h": 12}, "is 12×8, and its intrinsics are for 8×12"),
        ({"w": 1e6, "h": 1e6}, "pixels"),
        ({"file_path": "images/01.png", "fl_x": "long"}, "long"),
    ],
)
def test_a_bad_frame_is_refused_by_name(frame, cause):
    with pytest.raises(UserError, match=rf"01\.png.*{cause}"):
        pixels_of(write_capture([{}, frame]))


@pytest.mark.parametrize("kept", [0, 20, 120])
def test_a_damaged_image_is_refused_by_name(kept):
    write_capture([{}, {}])
    Path("data/images/01.png").write_bytes(Path("data/images/01.png").read_bytes()[:kept])
    with pytest.raises(UserError, match=r"01\.png"):
        pixels_of("data")


@pytest.mark.parametrize(
    ("scene", "lost", "message"),
    [
        ("blender/data", "test/r_1.png", "test/r_1"),
        ("llff/data", "images/004.png", "10 poses, and .*images has 9"),
        ("fov", "train/view_0003.png", "view_0003.png"),
    ],
)
def test_a_benchmarks_missing_image_is_an_error(scene, lost, message):
    shutil.copytree(REFERENCE / "nerf" / scene, "data")
    Path("data", lost).unlink()
    with pytest.raises(UserError, match=message):
        capture_of("data")


@pytest.mark.parametrize("binary", [False, True])
def test_colmaps_world_to_camera_pose_becomes_ours(binary):
    write_colmap("SIMPLE_RADIAL 12 8 10 6 4 0.1")
    if binary:
        with_pycolmap("pycolmap.Reconstruction('data/sparse/0').write_binary('data/sparse')")
        shutil.rmtree("data/sparse/0")
    (view,) = capture_of("data").train
    np.testing.assert_allclose(view.camera.camera_to_world, [[0, 0, -1, 1], [-1, 0, 0, 2], [0, 1, 0, 3]], atol=1e-12)
    assert view.camera.intrinsics[2:] == (10, 10, 6, 4, Lens(radial=(0.1, 0, 0, 0)))
    assert view.depths == pytest.approx((2, 3, 4), abs=0.03)


def test_an_unknown_colmap_camera_is_refused():
    with pytest.raises(UserError, match=r"cameras\.txt"):
        capture_of(write_colmap("NEW 12 8 1"))


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pycolmap", None)
    write_capture([{}] * 3)
    Path("data/transforms.json").unlink()
    with pytest.raises(UserError, match=r"pip install 'neural-3d-recipes\[colmap\]'"):
        capture_of("data")
    Path("data/cameras.txt").touch()
    with pytest.raises(UserError, match=r"Reading .*data needs pycolmap"):
        capture_of("data")


def test_photos_that_do_not_register_are_named():
    require_colmap()
    Path("data").mkdir()
    for index in range(3):
        Image.fromarray(np.random.default_rng(index).integers(0, 256, (64, 64), dtype=np.uint8)).save(
            f"data/{index}.JPG"
        )
    with pytest.raises(UserError, match=r"could not be placed: 0\.JPG, 1\.JPG, 2\.JPG"):
        capture_of("data")


@pytest.mark.parametrize(
    ("entries", "direction"),
    [
        ({"cam": {"f": 10}, "rots": [[90, 0]], "gl_coord": True}, [-1, 0.4, 0.6]),
        ({"cam": {"f": [10, 20], "c": 2}, "rots": [[1, 0, 0, 0, 1, 0, 0, 0, 1]]}, [-0.2, -0.1, -1]),
        ({"cam": {"f": [0.5, -0.5], "c": 0.5, "normalized": True}, "rots": [[90, 0]]}, [1, 1, -1]),
    ],
)
def test_fovnerfs_cameras(entries, direction):
    Path("data/set").mkdir(parents=True)
    Image.fromarray(RGB[:4, :4]).save("data/set/07.png")
    content = {"color_file": "%02d.png", "views": [7], "res": "12x8", "centers": [[1, 2, 3]]}
    Path("data/set.json").write_text(json.dumps(content | entries))
    origins, directions, rgba, _ = everything(pixels_of("data/set", pixel_center=0))
    assert origins[0].tolist() == [1, 2, 3 if "gl_coord" in entries else -3]
    assert directions[0].tolist() == pytest.approx(direction, abs=1e-6)
    np.testing.assert_allclose(255 * rgba.view(8, 12, 4)[::2, ::3, :3], RGB[:4, :4], atol=1e-3)


def test_spherify_centres_llffs_cameras_on_what_they_look_at():
    poses = [toy_scene._pose(angle, 0.5)[:3] for angle in np.arange(6) * np.pi / 3]
    rows = [
        np.column_stack([-up, right, back, at + 7, [8, 12, 10]]).ravel() for right, up, back, at in (x.T for x in poses)
    ]
    write_capture([{}] * 6)
    Path("data/transforms.json").unlink()
    np.save("data/poses_bounds.npy", np.column_stack([rows, [[2, 6]] * 6]))
    capture = capture_of("data", spherify=True)
    for view in capture.train:
        np.testing.assert_allclose(view.camera.position, -view.camera.forward, atol=1e-9)
        assert view.camera.position[2] == pytest.approx(np.sin(0.5))
    assert capture.bounds == pytest.approx((0.9 * 2 / 4, 6 / 4))


def test_any_capture_written_as_transforms_reads_back_the_same():
    capture = capture_of(REFERENCE / "nerf" / "llff" / "data")
    write_transforms(Path("out/transforms.json"), capture, Path("out").resolve())
    again = capture_of("out")
    for part in ("train", "test"):
        torch.testing.assert_close(
            *(everything(Pixels(getattr(x, part), PhotoSpec(), "cpu")) for x in (capture, again))
        )
    assert again.bounds == capture.bounds


def test_the_box_of_an_object_holds_it_closely_and_a_room_is_left_open():
    toy_scene.write_toy_scene(Path("scene"), 24, side=48)
    scene = find_scene(pixels_of("scene"), None)
    low, high = np.subtract(scene.center, scene.half_sides), np.add(scene.center, scene.half_sides)
    slack = np.concatenate([[-1.1, -1.1, -0.4] - low, high - [1.1, 1.1, 0.6]])
    assert scene.is_object and slack.min() > 0 and np.delete(slack, 2).max() < 0.6  # No camera sees under the board.
    assert scene.near < 2.7 and scene.far > 5.2
    for file in Path("scene").glob("*/*.png"):  # Photos of a room whose corners were lost in undistorting.
        (image := Image.open(file).convert("RGB").convert("RGBA")).putpixel((0, 0), (0, 0, 0, 0))
        image.save(file)
    assert not find_scene(pixels_of("scene"), None).is_object


@pytest.mark.parametrize("second", [{}, {"fl_x": 12}, {"k1": -0.05}, {"cx": 5}])
def test_a_batch_has_the_rays_of_its_cameras_whether_or_not_they_share_a_lens(second):
    turned = [[0, 0, 1, 4], [0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 0, 1]]
    write_capture([{}, {"transform_matrix": turned} | second], {"fl_x": 10, "w": 12, "h": 8, "k1": 0.1})
    pixels, ids = pixels_of("data", pixel_center=0.5), torch.from_numpy(np.random.default_rng(0).permutation(192))
    for part in ("origins", "directions"):
        expected = torch.cat([getattr(camera.rays(), part) for camera in pixels.cameras])
        torch.testing.assert_close(getattr(pixels[ids][0], part), expected[ids])


def test_one_views_batch_stays_in_its_middle_without_repeats():
    ids = pixels_of(write_capture([{}] * 3)).from_one_view(24, 0.5, "any")
    assert sorted((ids % 96).tolist()) == [12 * row + column for row in range(2, 6) for column in range(3, 9)]
    assert len(set((ids // 96).tolist())) == 1


def test_real_captures_load(real_data):
    fox = capture_of(real_data / "fox")
    assert [view.image.stem for view in fox.test] == ["0001", "0012", "0027", "0042", "0073", "0089", "0110"]
    assert len(fox.train) == 43
    observations = with_pycolmap(
        "{image.name: [[*x.xy, *model.point3D(x.point3D_id).xyz] for x in image.get_observation_points2D()]"
        " for model in [pycolmap.Reconstruction(folder)] for image in model.images.values()}",
        folder=str(real_data / "colmap_maupertuis" / "sparse" / "0"),
    )
    for view in capture_of(real_data / "colmap_maupertuis", holdout_every=None).train:
        seen = np.array(observations[view.name])
        pixels, _ = view.camera.project(torch.tensor(seen[:, 2:]))
        found = np.stack(np.divmod(pixels.numpy(), view.camera.width)[::-1], axis=1) + 0.5
        assert np.median(np.linalg.norm(found - seen[:, :2], axis=1)) < 1


@pytest.mark.parametrize(
    ("size", "expected"), [((640, 480), (480, 360)), ((481, 1000), (231, 480)), ((300, 200), (300, 200))]
)
def test_max_image_side_is_the_side_that_comes_out_and_pixels_stay_on_their_rays(size, expected):
    ramps = np.dstack([*np.meshgrid(*(255 * (np.arange(side) + 0.5) / side for side in size)), np.zeros(size[::-1])])
    top = {"fl_x": 500, "w": size[0], "h": size[1]}
    pixels = pixels_of(
        write_capture(top=top, image=Image.fromarray(ramps.round().astype(np.uint8))), max_image_side=480
    )
    assert (pixels.cameras[0].width, pixels.cameras[0].height) == expected
    rays, rgba, _ = pixels[torch.arange(len(pixels))]
    column, row, _, _ = pixels.views[0].camera.locate(rays.origins + rays.directions)
    np.testing.assert_allclose(rgba[:, :2], torch.stack([column / size[0], row / size[1]], dim=1), atol=1.1 / 255)
