import os
import re
import shutil
import signal
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks.drives import LIDAR_TO_CAMERA, TO_FILE_AXES, errors, write_drive
from benchmarks.odometry import end_error, motion_scores, read_poses
from benchmarks.processes import Job
from recipes import sceneflow
from recipes.data.sweeps.drives import open_drives
from recipes.synthetic.lidar import Drive
from tests.helpers import call, contents, failure, refusal, results

FREE = ("predict", "--spec", "label_free", "--run", "run", "--input")


@pytest.fixture(scope="module")
def drive(tmp_path_factory):
    """Its folder, and the labels of its two pairs."""
    return (folder := tmp_path_factory.mktemp("drive")), write_drive(folder, Drive(0, "beams16", 3), 3)


def frames_of(report):
    return Path(report).read_text().count("<g data-frame=")


def ego_motions():
    return [np.load(file)["ego_motion"] for file in sorted(Path("run/predictions").glob("*.scene.npz"))]


@pytest.mark.parametrize("layout", ["kitti", "argoverse"])
def test_a_drive_gives_each_pairs_flow_and_scene_and_plays_in_the_report(drive, layout):
    (folder, pairs), before = drive, contents(drive[0])
    call(sceneflow, *FREE, folder / layout)
    for file, pair in zip(sorted(Path("run/predictions").glob("*.npy")), pairs, strict=True):
        flow, scene = np.load(file), np.load(file.with_suffix(".scene.npz"))
        np.testing.assert_allclose(scene["ego_motion"], pair.ego_motion, atol=1e-6)
        ends = pair.source @ scene["ego_motion"][:3, :3].T + scene["ego_motion"][:3, 3] + scene["residual_flow"]
        np.testing.assert_allclose(ends, pair.source + flow, atol=0.002)
        assert (scene["moving"] & pair.moving).sum() > 0.7 * (scene["moving"] | pair.moving).sum()
        assert (scene["ground"] == pair.ground).mean() > 0.9
        assert np.array_equal(scene["object_id"] >= 0, scene["moving"])
    assert frames_of("run/report.html") == 2 and contents(folder) == before


def test_kittis_download_is_read_as_it_lies_and_other_files_in_it_are_no_sweeps(drive):
    sequence = Path(shutil.copytree(drive[0] / "kitti", "dataset/sequences/04"))
    Path("dataset/poses").mkdir(), (sequence / "poses.txt").rename("dataset/poses/04.txt")
    shutil.copytree(sequence / "velodyne", sequence / "voxels")
    call(sceneflow, *FREE, sequence, label_free__steps=0)
    np.testing.assert_allclose(ego_motions(), [pair.ego_motion for pair in drive[1]], atol=1e-6)


@pytest.mark.parametrize("sweeps", ["drive", "drive/sweeps"])
@pytest.mark.parametrize("suffix", [".npz", ".npy"])
def test_labels_beside_sweeps_in_a_layout_of_ones_own_are_no_second_drive(drive, sweeps, suffix):
    shutil.copytree(drive[0] / "kitti" / "velodyne", sweeps)
    Path("drive/Labels").mkdir()
    for index, pair in enumerate(drive[1]):
        {".npz": np.savez, ".npy": np.save}[suffix](f"drive/Labels/{index:06}{suffix}", pair.flow)
    (found,), _ = open_drives([Path("drive")], sceneflow.Spec())
    assert [x.name for x in found.recording.sweeps] == sorted(x.name for x in Path(sweeps).glob("*.bin"))


def test_the_lidars_own_poses_are_known_for_that_beside_a_calibration(drive):
    of_camera = np.loadtxt(drive[0] / "kitti" / "poses.txt").reshape(-1, 3, 4)
    np.savetxt("mine.txt", (of_camera @ LIDAR_TO_CAMERA).reshape(-1, 12))
    call(sceneflow, *FREE, drive[0] / "kitti", poses="mine.txt", label_free__steps=0)
    np.testing.assert_allclose(ego_motions(), [pair.ego_motion for pair in drive[1]], atol=1e-6)


def test_poses_that_the_sweeps_contradict_are_refused_and_can_be_done_without(drive):
    poses = Path(shutil.copytree(drive[0] / "kitti", "kitti"), "poses.txt")
    poses.write_text("".join(poses.read_text().splitlines(True)[::-1]))
    assert re.search(r"poses.txt.*from where the sweeps show it.*poses=null", refusal(sceneflow, *FREE, "kitti"))
    assert not Path("run/predictions").exists()
    call(sceneflow, *FREE, "kitti", poses="null", label_free__steps=0)
    np.testing.assert_allclose(ego_motions(), [pair.ego_motion for pair in drive[1]], atol=0.02)


def test_sweeps_of_different_streets_fail_and_the_others_are_done(drive):
    files = sorted((drive[0] / "kitti" / "velodyne").iterdir())[:2]
    np.save("other.npy", Drive(5, "beams16").sweep(0).points @ TO_FILE_AXES.T)
    for _ in range(2):
        printed = failure(sceneflow, *FREE, *files, "other.npy", label_free__steps=0)
        assert re.findall(r"(\d+): only \d+% of its non-ground", printed) == ["000001"] == [*results("run")["failed"]]
    assert "<b>000001</b>: only" in Path("run/report.html").read_text() and Path("run/predictions/000000.npy").exists()


@pytest.mark.slow
def test_two_hundred_sweeps_give_the_same_files_after_a_kill_and_on_two_processes():
    long = Drive(0, "beams16", 200)
    long.sensor = replace(long.sensor, num_columns=500)  # For the test's time.
    pairs = write_drive(Path(), long, 200)
    Path("kitti/poses.txt").unlink()
    call(sceneflow, *FREE, "argoverse", "--output", "with-poses")
    call(sceneflow, *FREE, "kitti", "--output", "in-one-go")
    with Job(sceneflow.__file__, [*FREE, "kitti", "--output", "killed"], 1) as job:
        deadline = time.monotonic() + 300
        while not Path("killed/000100.npy").exists():
            assert time.monotonic() < deadline
            time.sleep(0.05)
        os.kill(job.processes[0].pid, signal.SIGKILL)
        job.wait()
    early = Path("killed/000020.npy").stat().st_mtime_ns
    with Job(sceneflow.__file__, [*FREE, "kitti", "--output", "killed"], 2) as job:
        assert job.wait() == [0, 0], job.printed
    assert Path("killed/000020.npy").stat().st_mtime_ns == early and frames_of("run/report.html") == 199
    assert results_in("killed") == results_in("in-one-go") and len(results_in("killed")) == 2 * 199 + 4
    unmoved = np.concatenate([np.linalg.norm(own_flow(pair), axis=1)[pair.moving] for pair in pairs]).mean()
    for folder, on_still in (("with-poses", 0.005), ("killed", 0.02)):
        still, moving = errors(Path(folder), pairs)
        assert still < on_still and moving < unmoved / 3


@pytest.mark.slow
def test_two_processes_share_out_drives_and_give_each_its_own_files(drive):
    for name in ("east", "west"):
        shutil.copytree(drive[0] / "kitti", f"drives/{name}")
    call(sceneflow, *FREE, "drives", "--output", "one")
    with Job(sceneflow.__file__, [*FREE, "drives", "--output", "two"], 2) as job:
        assert job.wait() == [0, 0], job.printed
    assert results_in("two") == results_in("one") and len(results_in("one")) == 2 * (4 + 4)
    assert Path("one/east/poses.txt").read_bytes() == Path("one/west/poses.txt").read_bytes()


def results_in(folder):
    """Less the list of what was written, which has the files' times."""
    return {path: content for path, content in contents(folder).items() if not path.name.startswith(".")}


def own_flow(pair):
    return pair.source + pair.flow - pair.source @ pair.ego_motion[:3, :3].T - pair.ego_motion[:3, 3]


@pytest.mark.slow
def test_a_real_drive_without_poses_meets_its_aims(real_data):
    call(sceneflow, *FREE, (folder := real_data / "drives" / "kitti_0005") / "sweeps")
    precision, recall, error, changes = motion_scores(Path("run/predictions"), folder / "labels")
    assert precision > 0.97 and recall > 0.93 and error < 0.05 and changes <= 2


@pytest.mark.slow
def test_a_real_trajectory_ends_as_near_to_gps_as_kiss_icps(real_data):
    call(sceneflow, *FREE, (folder := real_data / "drives" / "kitti_0001") / "sweeps")
    assert end_error(read_poses(Path("run/predictions/poses.txt")), read_poses(folder / "true_poses.txt")) < 0.26
