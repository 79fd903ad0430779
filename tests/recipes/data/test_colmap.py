"""COLMAP's folders as it leaves them, and its process."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import ExifTags, Image
from scipy.spatial import procrustes
from scipy.spatial.transform import Rotation

from benchmarks.corner import photograph_a_corner
from common.console import progress
from common.errors import UserError
from recipes.commands.scenes import prepare_capture
from recipes.data.photos import poses
from recipes.data.photos.captures import PhotoSpec, read_capture
from recipes.data.photos.images import Fitted
from recipes.io.colmap import process as colmap_process
from recipes.io.colmap.retrieval import similar_pairs
from recipes.models.matching import first_pairs, second_pairs
from recipes.synthetic import toy_scene
from tests.colmap import require_colmap
from tests.helpers import ROOT, assert_ends, contents
from tests.recipes.data.test_captures import capture_of, write_capture
from tests.recipes.data.test_photo_files import HIDDEN, UPRIGHT, mask_of, save

POSES = np.stack([toy_scene._pose(angle, 0.3 + angle / 10)[:3] for angle in range(6)])


def write_photos():
    write_capture([{}] * len(POSES))
    Path("data/transforms.json").unlink()


def write_model(folder, placed, offset=0.0):
    Path(folder).mkdir(parents=True)
    lines = []
    for index in placed:
        rotation = (POSES[index, :, :3] * [1, -1, -1]).T
        x, y, z, w = Rotation.from_matrix(rotation).as_quat()
        numbers = " ".join(map(str, [w, x, y, z, *(-rotation @ (POSES[index, :, 3] + offset))]))
        lines.append(f"{index + 1} {numbers} 1 {index:02}.png\n\n")
    Path(folder, "images.txt").write_text("".join(lines))
    Path(folder, "cameras.txt").write_text("1 PINHOLE 12 8 10 10 6 4\n")
    Path(folder, "points3D.txt").touch()


def write_llff(placed):
    rows = [np.column_stack([-up, right, back, at, [8, 12, 10]]).ravel() for right, up, back, at in POSES[placed].mT]
    np.save("data/poses_bounds.npy", np.column_stack([rows, [[2, 6]] * len(rows)]))


def views_of(data, keep_poses=False):
    views = read_capture(PhotoSpec(data=data, holdout_every=None), Path("run"), keep_poses).train
    return {int(view.image.stem): view.camera.camera_to_world for view in views}


@pytest.fixture
def two_models():
    require_colmap()
    write_photos()
    write_model("data/sparse/0", [0, 1])
    write_model("data/sparse/1", [1, 2, 3, 5], offset=5e6)


def test_the_model_with_most_photos_is_taken_and_a_run_keeps_the_one_that_it_began_with(two_models, caplog):
    assert list(views_of("data", keep_poses=True)) == [0, 1]  # As runs did that have no note of their choice.
    for keep_poses in (False, True):
        views = views_of("data", keep_poses)
        np.testing.assert_allclose(list(views.values()), POSES[[1, 2, 3, 5]] + [0, 0, 0, 5e6], atol=1e-7, rtol=0)
    assert all(x in caplog.text for x in ("sparse/0 places 2", "sparse/1 places 4", "sparse/1 is used"))


@pytest.mark.parametrize(("data", "placed"), [("sparse/0", 2), ("sparse/1/images.txt", 4), ("sparse", 4)])
def test_a_model_that_is_named_finds_its_photos_above_it(two_models, data, placed):
    assert len(views_of(f"data/{data}")) == placed


def test_a_damaged_spare_model_is_left_out_and_colmaps_masks_are_used(two_models, caplog):
    Path("data/sparse/1/points3D.txt").unlink()
    save("data/masks/00.png", 255 * HIDDEN)
    np.testing.assert_array_equal(mask_of("data"), HIDDEN > 0)
    assert "sparse/1/cameras.txt: cannot be read" in caplog.text


def test_llffs_rows_find_their_photos_through_the_model(two_models, caplog):
    write_model("data/sparse/2", [0, 2, 3, 5])
    write_llff([5, 0, 2, 3])
    Path("data/images/03.png").unlink()
    found = views_of("data")
    assert "no pose for 01.png, 04.png" in caplog.text and "03.png" in caplog.text
    gaps = [np.linalg.norm(found[0][:, 3] - found[index][:, 3]) for index in (2, 5)]
    # LLFF's frame is scaled so that the nearest depth, 2, becomes 4/3.
    assert list(found) == [0, 2, 5]
    assert gaps == pytest.approx(np.linalg.norm(POSES[0, :, 3] - POSES[[2, 5], :, 3], axis=1) / 1.5)


def test_llffs_rows_are_not_guessed_from_a_model_of_other_poses(two_models):
    write_llff([1, 2, 3, 5])
    with pytest.raises(UserError, match=r"4 poses.*6 images.*sparse/0 has other poses"):
        capture_of("data")


def stand_in(monkeypatch, body):
    """A pycolmap that runs `body` as it is imported, and a model to read with it."""
    Path("stand-in").mkdir()
    Path("stand-in/pycolmap.py").write_text(f"import os, pathlib, signal, sys, time\n{body}\n")
    monkeypatch.syspath_prepend("stand-in")
    monkeypatch.delitem(sys.modules, "pycolmap", raising=False)
    write_photos()
    write_model("data/sparse/0", [0, 1])


@pytest.mark.parametrize(
    ("body", "told"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "ended by SIGKILL, as happens when memory runs out"),
        ("raise ImportError('libGL is missing')", r"status 1 \(ImportError: libGL is missing\)"),
        ("sys.exit('torch' in sys.modules and 'beside torch' or 'alone')", r"\(alone\)"),
    ],
)
def test_colmap_has_a_process_to_itself_whose_end_is_told_in_one_line(monkeypatch, body, told):
    stand_in(monkeypatch, body)
    with pytest.raises(UserError, match=rf"^Reading .*data/sparse/0 failed: .*{told}.*$"):
        capture_of("data")
    assert "pycolmap" not in sys.modules


@pytest.mark.slow
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_colmaps_process_ends_with_its_parent(monkeypatch, sent):
    stand_in(monkeypatch, "pathlib.Path('started').touch()\ntime.sleep(60)")
    command = [sys.executable, "-m", "recipes.nerf", "prepare", "--spec", "fast", "--set", "data=data"]
    settings = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(Path("stand-in").resolve())])}
    with subprocess.Popen(command, env=os.environ | settings, stderr=subprocess.PIPE, text=True) as parent:
        while not Path("started").exists() and parent.poll() is None:
            time.sleep(0.05)
        (worker,) = [x for x in psutil.Process(parent.pid).children() if "colmap.worker" in " ".join(x.cmdline())]
        parent.send_signal(sent)
        assert "Traceback" not in parent.communicate(timeout=30)[1] and parent.returncode
    assert_ends(worker)


def write_photos_of_a_corner(names_and_tags):
    """Returns where the cameras are, and their axes."""
    count = len(names_and_tags)
    places = np.column_stack([np.linspace(-1, 1, count), np.random.default_rng(1).uniform(-0.6, 0.6, (count, 2))])
    photos, axes = photograph_a_corner(places, shake=0.05)
    Path("data").mkdir()
    for photo, (name, tag) in zip(photos, names_and_tags, strict=True):
        stored = UPRIGHT[{6: 8, 8: 6}.get(tag, tag)](photo)
        (exif := Image.Exif())[ExifTags.Base.Orientation] = tag
        Image.fromarray(stored).save(f"data/{name}", exif=exif, **{"quality": 95} if "tif" not in name else {})
    return places, axes


@pytest.mark.slow
@pytest.mark.parametrize(
    "photos",
    [
        [(f"{index}.webp", 1) for index in range(6)],
        [("0.jpg", 1), ("1.TIF", 3), ("2.jpg", 2), ("3.webp", 4), ("4 é.png", 1), ("5.bmp", 1)],
        [("0.jpg", 6), ("1.tif", 6), ("2.jpg", 8), ("3.tif", 5), ("4.webp", 7), ("5.png", 6)],
    ],
    ids=["webp", "mixed", "turned"],
)
def test_bare_photos_of_any_format_are_placed_where_they_were_taken(photos):
    require_colmap()
    places, axes = write_photos_of_a_corner(photos)
    Image.new("L", (320, 240)).save("data/dynamic_mask_0.png")
    views = capture_of("data", holdout_every=None).train
    assert [view.name for view in views] == [name for name, _ in photos] and views[0].dynamic_mask
    assert procrustes(places, [view.camera.position for view in views])[2] < 0.002
    found = np.stack([Fitted.of(view, 1, None).camera.camera_to_world[:, :3] * [1, -1, -1] for view in views])
    np.testing.assert_allclose(found[0].T @ found, axes[0].T @ axes, atol=0.03)
    kept = ["photos.json", "transforms.json", "transforms.points.ply", "transforms.seen.npz"]
    assert sorted(path.name for path in Path("run/prepared").iterdir()) == kept


SIX = [(f"{index}.png", 1) for index in range(6)]


@pytest.mark.slow
def test_large_photos_are_placed_from_small_copies_and_their_points_have_their_colours(monkeypatch):
    require_colmap()
    monkeypatch.setattr(poses, "QUICK", replace(poses.QUICK, side=320))
    write_photos_of_a_corner(SIX)
    for file in Path("data").iterdir():
        grey = np.asarray(Image.open(file).resize((960, 720), Image.BICUBIC))
        Image.fromarray(np.dstack([grey, grey, grey // 4])).save(file)
    capture = capture_of("data", holdout_every=None)
    for view in capture.train:
        assert (view.camera.width, view.camera.cx) == (960, 480) and view.camera.fx == pytest.approx(3 * 384, rel=0.1)
        seen = capture.points.seen_in[view.name]
        pixels = view.camera.project(torch.tensor(capture.points.positions[seen]))[0].numpy()
        gaps = np.asarray(Image.open(view.image)).reshape(-1, 3)[pixels] - capture.points.colors[seen].astype(float)
        assert len(seen) > 100 and np.median(np.abs(gaps), axis=0).max() < 10


@pytest.mark.slow
def test_finding_poses_goes_on_after_a_stop_and_ends_alike_on_any_number_of_threads(monkeypatch, caplog):
    require_colmap()
    caplog.set_level("INFO")
    write_photos_of_a_corner(SIX)
    read_capture(PhotoSpec(data="data", threads=2), Path("whole"))

    def stop_at_matching(title, *counts):
        if "Matching" in title:
            raise KeyboardInterrupt
        return progress(title, *counts)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(colmap_process, "progress", stop_at_matching)
        read_capture(PhotoSpec(data="data", threads=1), Path("stopped"))
    caplog.clear()
    read_capture(PhotoSpec(data="data", threads=1), Path("stopped"))
    assert "Finding features: 6, of which 6 are done." in caplog.messages and "Placing photos: 6." in caplog.messages
    assert contents("stopped") == contents("whole")


@pytest.mark.slow
def test_photos_that_a_quick_attempt_leaves_out_get_a_thorough_one(monkeypatch, caplog):
    require_colmap()
    caplog.set_level("INFO")
    monkeypatch.setattr(poses, "QUICK", replace(poses.QUICK, side=24))
    places, _ = write_photos_of_a_corner(SIX)
    views = capture_of("data", holdout_every=None).train
    assert "Trying again" in caplog.text and procrustes(places, [x.camera.position for x in views])[2] < 0.002


def test_photos_are_matched_with_their_neighbours_and_with_those_that_share_their_features():
    assert len(first_pairs(20, in_order=False)) == 20 * 19 / 2 and len(first_pairs(150, in_order=False)) < 300
    assert {(x, x + 1) for x in range(999)} <= set(first_pairs(1000, in_order=True))
    random = np.random.default_rng(0)
    ring, places = random.integers(0, 200, (3000, 128)), random.permutation(30)
    features = [np.roll(ring, 100 * x, axis=0)[:300] + random.integers(0, 30, (300, 128)) for x in places]
    pairs = similar_pairs([*features, ring[:0]].__getitem__, 31, 2)
    assert [abs(places[a] - places[b]) in (1, 29) for a, b in pairs if b < 30].count(True) == 30 and len(pairs) < 40
    again = set(second_pairs(30, False, {7}, [[a, b, 100 - (b - a)] for a, b in combinations(range(30), 2)]))
    assert {(0, 7), (7, 29), (20, 21)} <= again and (0, 29) not in again


def write_points():
    """The points 9, 4 and 7, of which photo 0 observed 9 and 7, and photo 1 observed 4 and 7."""
    first, _, second, _ = Path("data/sparse/0/images.txt").read_text().splitlines()
    Path("data/sparse/0/images.txt").write_text(f"{first}\n1 1 9 2 2 -1 3 3 7\n{second}\n1 1 4 2 2 7\n")
    rows = "9 0.5 0 0 90 0 0 0.1 1 0", "4 0 0.25 0 40 0 1 0.1 2 0", "7 0 0 5000000.125 70 0 2 0.1 1 2 2 1"
    Path("data/sparse/0/points3D.txt").write_text("\n".join(rows) + "\n")


def test_a_models_points_are_kept_and_come_back_from_what_prepare_writes():
    require_colmap()
    write_photos()
    write_model("data/sparse/0", [0, 1])
    write_points()
    prepare_capture(capture := capture_of("data", holdout_every=None), Path("out"))
    for found in (capture, capture_of("out", holdout_every=None)):
        points = found.points
        assert points.positions.tolist() == [[0, 0.25, 0], [0, 0, 5000000.125], [0.5, 0, 0]]
        assert [sorted(points.colors[points.seen_in[x.name], 0]) for x in found.train] == [[70, 90], [40, 70]]


@pytest.mark.slow
def test_llffs_points_move_with_its_cameras():
    require_colmap()
    write_photos()
    write_model("data/sparse/0", range(6))
    Path("data/sparse/0/points3D.txt").write_text("1 0.5 0.25 -0.125 9 9 9 0.1\n")
    write_llff([0, 1, 2, 3, 4, 5])
    capture = capture_of("data", holdout_every=None, spherify=True)
    seen = [(capture.points.positions[0] - x.camera.position) @ x.camera.camera_to_world[:, :3] for x in capture.train]
    expected = np.einsum("vi,vij->vj", [0.5, 0.25, -0.125] - POSES[..., 3], POSES[..., :3])
    np.testing.assert_allclose(seen, expected * capture.train[0].depths[0] / 2, atol=1e-6)


def test_nerfstudios_cloud_is_read_and_a_lost_one_is_only_a_warning(caplog):
    write_capture([{}] * 2, {"fl_x": 10, "ply_file_path": "sparse_pc.ply"})
    assert capture_of("data").points is None and "sparse_pc.ply: no such file" in caplog.text
    columns = [f"property float {x}" for x in "xyz"] + [f"property uint8 {x}" for x in ("red", "green", "blue")]
    lines = ["ply", "format ascii 1.0", "element vertex 2", *columns, "end_header", "nan 0 0 9 9 9", "1 2 3 0 1 1"]
    Path("data/sparse_pc.ply").write_text("\n".join(lines) + "\n")
    points = capture_of("data").points
    assert (points.positions.tolist(), points.colors.tolist(), points.seen_in) == ([[1, 2, 3]], [[0, 1, 1]], {})
