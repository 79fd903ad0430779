from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from common.errors import UserError
from recipes.data.sweeps.augment import AugmentSpec
from recipes.data.sweeps.collection import Pairs, PairSpec
from recipes.data.sweeps.datasets import FLYINGTHINGS_CAMERA
from recipes.data.sweeps.finding import split_pairs
from recipes.data.sweeps.pairs import TO_MODEL_AXES
from recipes.evaluation.flow import flow_scores, moving_points
from recipes.io.clouds import read_rows
from recipes.models.flow.pair import Pair
from recipes.synthetic.toy_streets import toy_street
from tests.helpers import REFERENCE, RunsCode

CLOUD = np.random.default_rng(0).uniform(1, 9, (40, 3)).astype(np.float32)
STEP = np.float32([0.1, 0.2, 0.3])


def found(data="data", **settings):
    spec = PairSpec(data=data, **settings)
    train, held_out, _ = split_pairs(spec, Path())
    return [Pairs(entries, spec, 1000) for entries in (train, held_out)]


def names(pairs):
    return [entry.name for entry in pairs.entries]


def write_folder(folder, **arrays):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, rows in ({"pc1": CLOUD, "pc2": CLOUD + STEP} | arrays).items():
        np.save(f"{folder}/{name}.npy", rows)


def write_archive(file, **arrays):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    np.savez(file, **arrays)


def test_the_six_scores_are_the_originals():
    reference = np.load(REFERENCE / "sceneflow" / "pair.npz")
    pair = Pair(reference["pc1"], reference["pc2"], reference["flow"], camera=FLYINGTHINGS_CAMERA)
    scores = flow_scores(pair, reference["scored_flow"])
    np.testing.assert_allclose(list(scores.values())[:6], reference["scores"], rtol=1e-4)
    assert not {"epe2d", "acc2d"} & flow_scores(Pair(pair.source, pair.target, pair.flow), pair.flow).keys()


def test_moving_points_are_told_from_the_flow_alone():
    pair = toy_street(1, ground=True)
    assert pair.moving.any()
    np.testing.assert_array_equal(moving_points(Pair(pair.source, pair.target, pair.flow)), pair.moving)


def test_flyingthings_at_any_size_with_its_axes_and_stride():
    for name in [f"train/{k:07}" for k in range(9)] + ["val/0000000"]:
        write_folder(f"data/FlyingThings3D_subset_processed_35m/{name}")
    train, val = found(datasets={"flyingthings_stride": 4})
    assert (names(train), names(val)) == (["train/0000000", "train/0000004", "train/0000008"], ["val/0000000"])
    assert found("data/FlyingThings3D_subset_processed_35m/val")[1].entries == val.entries
    np.testing.assert_array_equal(val.read(0).source, CLOUD * [-1, 1, -1])
    np.testing.assert_allclose(val.read(0).flow, np.tile(STEP * [-1, 1, -1], (40, 1)), atol=1e-6)


@pytest.mark.parametrize("reverse", [False, True])
def test_kitti_has_142_scenes_each_with_its_camera_and_without_ground(reverse):
    source, target = (
        np.float32([[0, -2, 5], [0, -1.5, 6], [0, 0, 7]]),
        np.float32([[0, -2, 6], [0, -1.3, 7], [0, 0, 8]]),
    )
    for scene in range(200):
        write_folder(f"data/KITTI_processed_occ_final/{scene:06}", pc1=source, pc2=target)
    train, val = found(datasets={"kitti_reversed": reverse})
    assert (len(train), len(val)) == (0, 142)
    focals = {entry.name: val.read(index).camera[0] for index, entry in enumerate(val.entries)}
    assert [focals[f"{scene:06}"] for scene in (150, 155, 157, 169, 199)] == [
        721.5377,
        707.0493,
        718.3351,
        718.3351,
        718.856,
    ]
    np.testing.assert_array_equal(val.read(0).source, (target if reverse else source)[1:])
    assert val.read(0).flow[:, 2].tolist() == [-1 if reverse else 1] * 2


def test_gtasf_is_cropped_turned_split_by_sequence_and_topped_up():
    rows = np.float32([[1, 2, 3], [4, 5, 6], [0, 55, 0], [61, 0, 0]])
    for sequence in ("00", "01", "02"):
        ground = {"is_ground0": np.array([0, 1, 0, 0]), "is_ground1": np.array([1, 0, 0, 0])}
        write_archive(f"data/GTA-SF/{sequence}/a.npz", pc1=rows, pc2=rows, flow=rows / 2, **ground)
    train, val = found(points=3)
    assert (names(train), names(val)) == (["00/a.npz", "01/a.npz"], ["02/a.npz"])
    pair = val.draw(0, True, "any")
    assert (pair.source.tolist(), pair.flow.tolist(), pair.target.tolist()) == (
        [[2, 3, 1]] * 3,
        [[1, 1.5, 0.5]] * 3,
        [[5, 6, 4]] * 3,
    )


def test_lyft_goes_from_the_second_cloud_to_the_first():
    later, earlier = np.float32([[1, 2, 3], [51, 0, 0]]), np.float32([[4, 5, 6]])
    for split in ("train", "val"):
        write_archive(
            f"data/Lyft/lyft_scene_flow/trainval/{split}/host-a/0.npz", pc1=earlier, pc2=later, flow=2 * later
        )
    pair = found("data/Lyft")[1].read(0)
    assert (pair.source.tolist(), pair.flow.tolist(), pair.target.tolist()) == (
        [[-2, 3, -1]],
        [[-4, 6, -2]],
        [[-5, 6, -4]],
    )


def test_waymos_flow_leads_to_where_a_point_was_in_the_earlier_frame():
    poses = [np.eye(4), np.eye(4)]
    for pose, angle, at in zip(poses, (0.3, 0.35), ([100, 50, 0], [101, 50.3, 0]), strict=True):
        pose[:3, :3], pose[:3, 3] = Rotation.from_euler("z", angle).as_matrix(), at
    later, velocity = np.array([[10.0, 1, 1], [10, 1, 0.2], [1, 10, 1]]), np.array([[5.0, 0, 0]] * 3)
    earlier = (np.linalg.inv(poses[0]) @ poses[1] @ [9.5, 1, 1, 1])[None, :3]
    for segment in ("segment-1", "segment-2", "segment-14383152291533557785_x"):
        for index in range(2):
            arrays = {"pc1": earlier, "pc2": later, "flow": velocity, "pose1": poses[0], "pose2": poses[1]}
            write_archive(f"data/waymo/scene_flow_data_npz/{segment}/{index}.npz", **arrays)
    Path("data/waymo/ImageSets").mkdir()
    Path("data/waymo/ImageSets/train.txt").write_bytes(
        b"\xef\xbb\xbfsegment-14383152291533557785_x.tfrecord\r\n\r\nsegment-1.tfrecord\r\n"
    )
    Path("data/waymo/ImageSets/val.txt").write_text("segment-2.tfrecord\n")
    train, val = found(datasets={"waymo_share": 0.5})
    assert names(train) + names(val) == [f"scene_flow_data_npz/segment-{k}/0.npz" for k in (1, 2)]
    pair = train.read(0)
    assert pair.source.tolist() == [[1, 1, 10]]
    np.testing.assert_allclose(pair.source + pair.flow, pair.target, atol=1e-5)


def test_each_plain_layout_gives_the_same_pair():
    flow = np.tile(STEP, (40, 1))
    write_folder("data/a")
    write_folder("data/b", pc2=(CLOUD + STEP)[::-1], flow=flow)
    write_archive("data/c/0.npz", pc1=CLOUD, pc2=CLOUD[:7], flow=flow)
    write_archive("data/c/1.npz", pos1=CLOUD.astype(float), pos2=CLOUD[:7], GT=flow)
    Path("data/c/._0.npz").write_bytes(b"junk")
    pairs, _ = found(val_share=0)
    assert len(pairs) == 4
    for index in range(4):
        np.testing.assert_allclose(
            np.hstack([pairs.read(index).source, pairs.read(index).flow]), np.hstack([CLOUD, flow]), atol=1e-6
        )


def test_sweeps_pair_up_in_natural_order_and_the_last_are_held_out():
    Path("data").mkdir()
    for index in (8, 9, 10, 11):
        np.column_stack([CLOUD + index, np.ones(40)]).astype("<f4").tofile(f"data/sweep{index}.bin")
    train, val = found()
    assert (names(train), names(val)) == (["sweep8.bin", "sweep9.bin"], ["sweep10.bin"])
    np.testing.assert_array_equal(train.read(1).target, (CLOUD + 10)[:, [1, 2, 0]])


@pytest.mark.parametrize("up", TO_MODEL_AXES)
def test_every_up_axis_is_turned_to_y_without_a_mirror(up):
    axis = np.eye(3)["xyz".index(up[-1])] * (-1 if up[0] == "-" else 1)
    assert (TO_MODEL_AXES[up] @ axis).tolist() == [0, 1, 0] and np.linalg.det(TO_MODEL_AXES[up]) == 1


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"pc1": np.empty((0, 3))}, "pc1.npy.*no points"),
        ({"pc2": CLOUD.T}, r"pc2.npy.*shape \[3, 40\]"),
        ({"pc1": CLOUD[None]}, r"pc1.npy.*shape \[1, 40, 3\]"),
        ({"flow": CLOUD[:5]}, "40 points and flow for 5"),
        ({"pc2": 1.05 * CLOUD}, "rows do not correspond"),
        ({"pc2": CLOUD[::-1]}, "rows do not correspond"),
        ({"pc1": 1e4 * CLOUD, "pc2": 1e4 * CLOUD}, "pc1.npy.*from the origin.*metres_per_unit"),
        ({"pc1": np.array([RunsCode()])}, "pc1.npy"),
    ],
)
def test_a_bad_pair_is_refused_by_name(arrays, message):
    write_folder("data/a", **arrays)
    with pytest.raises(UserError, match=message):
        found()[0].check(labelled=True)
    assert not Path("ran").exists()


def test_rows_that_are_not_finite_are_dropped_from_both_clouds_with_a_warning(caplog):
    write_folder("data/a", pc2=np.where(np.arange(40)[:, None] == 3, np.nan, CLOUD + STEP))
    pair = found()[0].read(0)
    np.testing.assert_array_equal(pair.source, np.delete(CLOUD, 3, axis=0))
    assert pair.aligned and len(pair.target) == 39 and "not finite" in caplog.text


@pytest.mark.parametrize("same_rows", [False, True])
def test_drawing_crops_by_depth_and_never_repeats_a_row(same_rows):
    write_folder("data/a")
    near = (CLOUD[:, 2] + STEP[2] < 6).sum()
    for points in (10, 100):
        pair = found(points=points, max_depth=6, same_rows=same_rows)[0].draw(0, True, "any")
        assert len(np.unique(pair.source, axis=0)) == len(pair.target) == min(points, near)
        assert np.allclose(pair.source + pair.flow, pair.target) == (same_rows or points == 100)


@given(st.integers(0, 99), st.booleans())
def test_augmented_flow_still_leads_to_the_target(seed, aligned):
    together = {"angle": 1, "shift": 2, "scale": (0.8, 1.2), "jitter": 0.02 * aligned}
    spec = AugmentSpec(together=together, target={"angle": 0.2, "shift": 0.3, "jitter": 1, "jitter_clip": 0.01})
    pair = Pair(CLOUD, CLOUD + STEP, np.tile(STEP, (40, 1)), aligned=aligned)
    plain, noisy = (spec.apply(pair, np.random.default_rng(seed), jitter) for jitter in (False, True))
    np.testing.assert_allclose(plain.source + plain.flow, plain.target, atol=1e-5)
    np.testing.assert_array_equal(noisy.flow, plain.flow)
    assert np.abs(noisy.target - plain.target).max() == pytest.approx(0.01, abs=1e-5)
    assert np.abs(plain.source - CLOUD).max() > 0.05 and np.ptp(plain.flow[:, 1]) < 1e-5


def test_a_sweep_with_other_columns_or_cut_short_is_not_misread():
    for name in ("a.pcd.bin", "a.bin"):
        np.column_stack([CLOUD - 5, np.ones((40, 2))]).astype("<f4").tofile(name)
    np.testing.assert_array_equal(read_rows(Path("a.pcd.bin")), CLOUD - 5)
    properties = "".join(f"property float {axis}\n" for axis in "xyz")
    Path("a.ply").write_text(f"ply\nformat ascii 1.0\nelement vertex 3\n{properties}end_header\n0 0 0\n1 1 1\n")
    for name, cause in (("a.bin", "reflectance"), ("a.ply", "cut short")):
        with pytest.raises(UserError, match=cause):
            read_rows(Path(name))
