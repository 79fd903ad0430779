"""Drives as they are recorded: bags, skewed sweeps, and the layouts of KITTI's raw data, nuScenes and Argoverse 2."""

import io
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather
from scipy.linalg import expm
from scipy.spatial.transform import Rotation

from recipes import sceneflow
from recipes.data.sweeps.collection import PairSpec
from recipes.data.sweeps.drives import open_drives
from recipes.data.sweeps.timing import dropped, offsets_of
from recipes.models.flow.motions import homogeneous, transform
from tests.helpers import call, refusal, results
from tests.recipes.drive_helpers import FREE, flows, scenes, simulated, trajectory, write_sweeps

START = 1_700_000_000 * 10**9
OUSTER = np.dtype(
    {"names": ["x", "y", "z", "t"], "formats": ["f4", "f4", "f4", "u4"], "offsets": [0, 4, 8, 20], "itemsize": 32}
)


def write_bag(kind, clouds, topics=("/points",), seconds=None):
    """Of a ROS 1 `bag`, or ROS 2's `sqlite3` or `mcap`. Each point has a time, from `seconds` if they are given."""
    rosbag1, rosbag2, typesys = (pytest.importorskip(f"rosbags.{x}") for x in ("rosbag1", "rosbag2", "typesys"))
    is_first, path = kind == "bag", Path("drive.bag" if kind == "bag" else "drive")
    store = typesys.get_typestore(typesys.Stores.ROS1_NOETIC if is_first else typesys.Stores.ROS2_HUMBLE)
    names = "sensor_msgs/msg/PointCloud2", "sensor_msgs/msg/PointField", "std_msgs/msg/Header"
    cloud, field, header, time = (store.types[x] for x in (*names, "builtin_interfaces/msg/Time"))
    fields = [field(name, OUSTER.fields[name][1], 6 if name == "t" else 7, 1) for name in OUSTER.names]
    storage = None if is_first else rosbag2.StoragePlugin[kind.upper()]
    with rosbag1.Writer(path) if is_first else rosbag2.Writer(path, version=8, storage_plugin=storage) as writer:
        connections = [writer.add_connection(topic, names[0], typestore=store) for topic in topics]
        for index, points in enumerate(clouds):
            rows, stamp = np.zeros(len(points), OUSTER), START + index * 10**8
            rows["x"], rows["y"], rows["z"], rows["t"] = *points.T, 1e9 * seconds[index] if seconds else 0
            head = header(*[index] * is_first, time(*divmod(stamp, 10**9)), "lidar")
            message = cloud(head, 1, len(rows), fields, False, 32, rows.nbytes, rows.view(np.uint8), True)
            content = (store.serialize_ros1 if is_first else store.serialize_cdr)(message, names[0])
            for connection in connections:
                writer.write(connection, stamp + 10**7 * (index % 2), content)
    return path


@pytest.mark.many_cases
@pytest.mark.parametrize("kind", ["bag", "sqlite3", "mcap", "mcap file", "sqlite3 file"])
def test_a_bag_gives_its_clouds_at_the_sensors_times_from_any_message_on(kind):
    clouds = [x.source for x in simulated()[0][:3]]
    path = write_bag(kind.split()[0], clouds)
    if "file" in kind:
        path = next(path.glob("drive*")).rename("alone.mcap" if "mcap" in kind else "alone.db3")
    (drive,), _ = open_drives([path], PairSpec())
    np.testing.assert_allclose(drive.times, [0, 0.1, 0.2], atol=1e-6)
    for start in range(3):
        for scan, cloud in zip(drive.scans_from(start), clouds[start:], strict=True):
            np.testing.assert_array_equal(scan.rows, cloud)


def test_a_bag_of_several_lidars_asks_for_a_topic_and_then_gives_what_files_do():
    clouds = [x.source for x in simulated()[0][:3]]
    path = write_bag("bag", clouds, ("/front", "/rear"))
    assert "/front, /rear. Choose one with --set topic=" in refusal(sceneflow, *FREE, path)
    call(sceneflow, *FREE, path, topic="rear")
    call(sceneflow, *FREE, write_sweeps(clouds), "--output", "files")
    np.testing.assert_allclose(np.vstack(flows()), np.vstack(flows("files")), atol=1e-3)
    assert np.loadtxt("out/poses.tum")[1, 0] == pytest.approx(START / 1e9 + 0.1, abs=1e-5, rel=0)
    assert "both the bag" in refusal(sceneflow, *FREE, ".", topic="rear")
    Path("cut.bag").write_bytes(path.read_bytes()[:20_000])
    assert "cut.bag" in refusal(sceneflow, *FREE, "cut.bag")


def test_the_points_times_undo_the_skew_of_a_sensor_that_speeds_through_a_bend():
    pair, twist = simulated()[0][0], np.zeros((4, 4))
    twist[0, 3], twist[1, 0], twist[0, 1] = 15, 0.6, -0.6
    world, clouds, seconds = pair.source[~pair.moving].astype(float), [], []
    for index in range(6):
        seen = transform(world, expm(-twist * index / 10))
        ticks = ((np.arctan2(seen[:, 1], seen[:, 0]) / (2 * np.pi) + 0.5) * 200).astype(int)
        motions = expm(-twist * np.arange(201)[:, None, None] / 2000)[ticks]
        clouds.append(np.einsum("nde,ne->nd", motions[:, :3, :3], seen) + motions[:, :3, 3])
        seconds.append(ticks / 2000)
    path, errors = write_bag("mcap", clouds, seconds=seconds), []
    for deskew in (False, True):
        call(sceneflow, *FREE, path, deskew=deskew)
        errors.append(np.linalg.norm((trajectory()[-1] - expm(twist / 2))[:3, 3]))
    assert errors[1] < 0.03 and errors[0] > 3 * errors[1] and not any(x["moving"].any() for x in scenes())


@pytest.mark.parametrize(
    ("times", "first"),
    [((0, 0.1), 0), ((0, 100), 0), ((0, 1e8), 0), ((0, 1), 0), ((1.7e9, 1.7e9 + 0.1), 0), ((-0.1, 0), -0.1)],
)
@pytest.mark.parametrize("is_measured", [False, True])
def test_times_are_understood_in_each_drivers_unit(times, first, is_measured):
    found = offsets_of(np.linspace(*times, 50), 0.1, is_measured)
    np.testing.assert_allclose(found, first + np.linspace(0, 0.1, 50), atol=1e-6)


@pytest.mark.parametrize("missing", [0, np.nan])
def test_points_without_a_time_leave_the_others_theirs(missing):
    offsets, has_time = np.linspace(0, 0.1, 500), np.arange(500) % 100 != 7
    found = offsets_of(np.where(has_time, 1.7e9 + offsets, missing), 0.1, True)
    np.testing.assert_allclose(found[has_time], offsets[has_time], atol=1e-6)


@pytest.mark.parametrize(("apart", "share"), [(0, 1), (0.1, 1), (0.2, 0.5), (0.5, 0.2)])
def test_a_running_clock_tells_how_much_of_a_step_a_sweep_takes(apart, share):
    from pypcd4 import PointCloud

    files = [Path(f"{index}.pcd") for index in range(3)]
    for index, (file, pair) in enumerate(zip(files, simulated()[0], strict=False)):
        rows = np.column_stack([pair.source, 1.7e9 + index * apart + np.linspace(0, 0.1, len(pair.source))])
        PointCloud.from_points(rows, ("x", "y", "z", "timestamp"), [np.float32] * 3 + [np.float64]).save(file)
    first, second, _ = open_drives(files, PairSpec())[0][0].scans_from(0)
    assert np.ptp(second.offsets) / (second.time - first.time) == pytest.approx(share, rel=1e-3)


def drive_named(names, times=None):
    for name, pair in zip(names, simulated()[0], strict=False):
        np.save(name, pair.source)
    if times:
        Path("times.txt").write_text("\ufefftime\r\n" + "\r\n".join(times), encoding="utf-8")
    return open_drives([Path(x) for x in names], PairSpec())[0][0]


@pytest.mark.parametrize(
    "line",
    [
        "0.{:02}",
        "0,{:02}",
        "{}0",
        "1700000000{:02}0",
        "1700000000{:02}0000000",
        "7 0.{:02}",
        "2024-05-01T10:00:00.{:02}Z",
    ],
)
def test_a_list_of_times_is_read_in_any_unit(line):
    drive = drive_named(["0.npy", "1.npy", "2.npy"], [line.format(x) for x in (0, 5, 10)])
    np.testing.assert_allclose(drive.times, [0, 0.05, 0.1], atol=1e-6)


@pytest.mark.parametrize(
    "name", ["1700000000.{:02}", "cloud_1700000000.{:02}0", "1700000000_{:02}0000000", "scan-1700000000{:02}0000"]
)
def test_times_are_read_from_names(name):
    drive = drive_named([f"{name.format(x)}.npy" for x in (1, 6, 11)])
    np.testing.assert_allclose(drive.times, [0, 0.05, 0.1], atol=1e-6)


def test_a_clock_in_the_names_misses_no_sweep_at_a_new_minute():
    assert not drive_named([f"scan_{x}.npy" for x in (120059800, 120059900, 120100000, 120100100)]).gaps


def test_sweeps_that_are_listed_backwards_have_their_skew_reversed():
    from pypcd4 import PointCloud

    files = [Path(f"{index}.pcd") for index in range(3)]
    for file, pair in zip(files, simulated()[0], strict=False):
        rows = np.column_stack([pair.source, np.linspace(0, 0.1, len(pair.source))])
        PointCloud.from_points(rows, ("x", "y", "z", "time"), [np.float32] * 4).save(file)
    for listed, last in ((files, 0.1), (files[::-1], -0.1)):
        assert next(open_drives(listed, PairSpec())[0][0].scans_from(0)).offsets[-1] == pytest.approx(last)


def test_a_dropped_sweep_is_told_from_key_frames_whose_steps_vary():
    assert np.flatnonzero(dropped(np.array([0.1, 0.101, 0.2, 0.3, 0.099, *[0.1] * 6]))).tolist() == [2, 3]
    assert dropped(np.array([0.2, 0.1, 0.1])).tolist() == [True, False, False]
    assert not dropped(np.array([6, 0.7, 0.5, 0.4, 0.3, 0.3, 0.3, 0.3, 0.3, *[0.2] * 11])).any()


def write_times(file, seconds):
    stamps = np.datetime64("2011-09-26T13:02:25.9") + (1e9 * seconds).astype("timedelta64[ns]")
    file.write_text("".join(f"{x}\n".replace("T", " ") for x in stamps))


def test_kittis_raw_data_takes_its_poses_from_gps_and_imu():
    (pairs, poses), folder = simulated(), Path("2011_09_26/2011_09_26_drive_0001_sync")
    write_sweeps((x.source for x in pairs[:3]), folder / "velodyne_points" / "data")
    imu_to_lidar = homogeneous(Rotation.from_rotvec([0.01, 0, -0.02]).as_matrix(), [-0.81, 0.32, -0.8])
    rotation, shift = (" ".join(map(str, x.flat)) for x in (imu_to_lidar[:3, :3], imu_to_lidar[:3, 3]))
    Path("2011_09_26/calib_imu_to_velo.txt").write_text(f"calib_time: 25-May-2012 16:47:16\nR: {rotation}\nT: {shift}")
    (folder / "oxts" / "data").mkdir(parents=True)
    for index, pose in enumerate(homogeneous(Rotation.from_euler("z", 3.1).as_matrix()) @ poses[:3] @ imu_to_lidar):
        east, north, up = pose[:3, 3]  # A degree of latitude is 111,319.5 m on the sphere of KITTI's kit.
        place = 49 + north / 111_319.5, 8.4 + east / 111_319.5 / np.cos(np.radians(49)), 116 + up
        row = *place, *Rotation.from_matrix(pose[:3, :3]).as_euler("xyz"), *[0] * 24
        (folder / "oxts" / "data" / f"{index:010}.txt").write_text(" ".join(map(str, row)))
    for part in ("oxts", "velodyne_points"):
        write_times(folder / part / "timestamps.txt", np.array([0, 0.103, 0.206]))
    call(sceneflow, *FREE, folder)
    np.testing.assert_allclose(trajectory(), poses[:3], atol=1e-4)
    np.testing.assert_allclose([x["seconds"] for x in scenes()], 0.103, atol=1e-5)


@pytest.mark.parametrize("given", ["nuscenes", "nuscenes/sweeps/LIDAR_TOP"])
def test_the_key_frames_of_nuscenes_take_their_places_among_its_other_sweeps(given):
    files = []
    for index, pair in enumerate(simulated()[0][:5]):
        folder = Path("nuscenes", "samples" if index == 2 else "sweeps", "LIDAR_TOP")
        folder.mkdir(parents=True, exist_ok=True)
        files.append(folder / f"n008-2018-08-01-15-16-36-0400__LIDAR_TOP__{1533151603547590 + 50_000 * index}.pcd.bin")
        np.pad(pair.source, [(0, 0), (0, 2)]).tofile(files[-1])
    (drive,), _ = open_drives([Path(given)], PairSpec())
    assert drive.recording.sweeps == files and not drive.gaps
    np.testing.assert_allclose(np.diff(drive.times), 0.05, atol=1e-5)


@pytest.fixture
def challenge():
    """A log in Argoverse 2's layout, with masks and annotations for its second sweep. Returns its labels and mask."""
    pairs, stamps = simulated()[0], 315_966_265_259_836_000 + 10**8 * np.arange(3)
    Path("val/log/sensors/lidar").mkdir(parents=True), Path("annotations/log").mkdir(parents=True)
    for pair, stamp in zip(pairs, stamps, strict=False):
        table = pa.table(dict(zip("xyz", pair.source.T, strict=True)))
        feather.write_feather(table, f"val/log/sensors/lidar/{stamp}.feather")
    pair, name = pairs[1], f"log/{stamps[1]}.feather"
    mask, valid = ~pair.ground, np.arange(len(pair.source)) % 7 > 0
    flow = np.where(valid[:, None], pair.flow, 9).astype(np.float16)
    columns = {"category_indices": pair.classes.astype(np.uint8), "is_dynamic": pair.moving, "is_valid": valid}
    columns |= {f"flow_t{axis}_m": x for axis, x in zip("xyz", flow.T, strict=True)} | {"is_close": valid}
    feather.write_feather(pa.table({key: x[mask] for key, x in columns.items()}), f"annotations/{name}")
    feather.write_feather(pa.table({"mask": mask}), content := io.BytesIO())
    with ZipFile("masks.zip", "w") as archive:
        archive.writestr(name, content.getvalue())
    return pair, mask, valid, name


def test_argoverses_annotations_score_the_valid_points_of_their_masks(challenge):
    (pair, mask, valid, _), command = challenge, ("evaluate", "--spec=label_free", "--run=run")
    assert "masks=FILE" in refusal(sceneflow, *command, data="val", annotations="annotations")
    call(sceneflow, *command, data="val", annotations="annotations", masks="masks.zip")
    scores, lengths = results("run")["metrics"], np.linalg.norm(pair.flow, axis=1)
    assert len(results("run")["items"]) == 1 and scores["threeway_epe"] < scores["threeway_epe_icp"] / 2
    assert scores["epe3d_zero"] == pytest.approx(lengths[mask & valid].mean(), rel=1e-3)
    assert scores["epe3d_moving_zero"] == pytest.approx(lengths[mask & valid & pair.moving].mean(), rel=1e-3)


def test_a_submission_has_the_flow_of_each_masked_point(challenge):
    (pair, mask, _, name), command = challenge, (*FREE, "val", "--output", "submission.zip")
    assert "masks=FILE" in refusal(sceneflow, *command)
    call(sceneflow, *command, masks="masks.zip")
    with ZipFile("submission.zip") as archive:
        assert archive.namelist() == [name]
        table = feather.read_table(io.BytesIO(archive.read(name)))
    types = {f"flow_t{axis}_m": pa.float16() for axis in "xyz"} | {"is_dynamic": pa.bool_()}
    assert table.schema == pa.schema(types)
    assert np.linalg.norm(np.column_stack(table.columns[:3]) - pair.flow[mask], axis=1).mean() < 0.03
    assert (np.array(table["is_dynamic"]) == pair.moving[mask]).mean() > 0.97
