"""Raw sweeps of any width, folders of them, and beams without a return."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.errors import UserError
from recipes.data.sweeps.collection import PairSpec
from recipes.data.sweeps.drives import open_drives
from recipes.data.sweeps.finding import split_pairs
from recipes.io.clouds import read_rows
from tests.recipes.io.reader_helpers import CLOUD, INPUTS, lines, saved

LOGS = ["n008-2018-08-01-15-16-36-0400", "n008-2018-08-27-11-48-51-0400"]


def spin(count, random):
    """Beams fire in turn, alternately at the ground and at walls."""
    bearings = np.linspace(0, 2 * np.pi, count)
    ranges = np.where(np.arange(count) % 2, 30, 5) + random.random(count)
    return np.float32([ranges * np.cos(bearings), ranges * np.sin(bearings), ranges / 10 - 2]).T


def paired(names, content="x"):
    for name in names:
        saved(f"data/{name}", content)
    np.save("cloud.npy", CLOUD)
    for file in Path("data").rglob("*.npy"):
        file.write_bytes(Path("cloud.npy").read_bytes())
    entries = split_pairs(PairSpec(data="data", up="z", val_share=0), Path())[0]
    return [tuple(names.index(file.name) for file in entry.files) for entry in entries]


@pytest.mark.parametrize(("name", "columns"), [("eight_columns.bin", 8), ("five_columns.bin", 5)])
def test_sweeps_of_other_widths_have_a_row_for_each_point(name, columns, caplog):
    rows = np.fromfile(INPUTS / name, "<f4").reshape(-1, columns)
    np.testing.assert_array_equal(read_rows(saved(name, rows.tobytes())), rows[:, :3])
    assert f"{columns} columns" in caplog.text


@given(st.integers(0, 999), st.integers(3, 25), st.booleans(), st.sampled_from(["<f4", "<f8"]))
def test_the_width_of_a_sweep_is_found(seed, columns, shuffled, dtype):
    random = np.random.default_rng(seed)
    points = spin(1200 + seed, random)
    points = random.permutation(points) if shuffled else points
    rows = np.hstack([points, random.random((len(points), columns - 3))]).astype(dtype)
    np.testing.assert_array_equal(read_rows(saved("a.bin", rows.tobytes())), points)


@pytest.mark.parametrize("beams", [2, 16])
def test_beams_that_take_turns_are_not_taken_for_columns(beams):
    random = np.random.default_rng(0)
    places = (8 + np.arange(1600) % beams * 20 / beams) * np.exp(2j * np.pi * random.random(1600))
    for points in (np.float32([places.real, places.imag, abs(places) / 9]).T, spin(1600, random)[:, [1, 2, 0]]):
        np.testing.assert_array_equal(read_rows(saved("a.bin", np.pad(points, ((0, 0), (0, 1))).tobytes())), points)


def test_a_sweep_that_may_be_read_two_ways_is_refused():
    points = spin(1200, np.random.default_rng(0))
    for content in (np.pad(points, ((0, 0), (0, 5))).tobytes(), np.pad(points, ((0, 0), (0, 1))).tobytes()[:-4]):
        with pytest.raises(UserError, match=r"a\.bin.*\.pcd\.bin"):
            read_rows(saved("a.bin", content))


def test_rows_of_zeros_are_hidden_from_the_solver_and_keep_their_place_in_the_flow(caplog):
    holed = np.insert(CLOUD, np.arange(0, 40, 4), 0, axis=0)
    (drive,), _ = open_drives([saved(f"{k}.xyz", lines(holed)) for k in range(2)], PairSpec(up="y"))
    source, target = drive.scans_from(0)
    np.testing.assert_array_equal(np.float32([source.points, target.points]), np.float32([CLOUD, CLOUD]))
    np.testing.assert_array_equal(source.kept, holed.any(axis=1))
    assert "rows of 0 0 0" in caplog.text


@pytest.mark.parametrize("suffix", ["xyz", "txt", "CSV", "pcd", "laz", "bin"])
def test_a_folder_of_sweeps_in_any_format_is_paired_by_number(suffix):
    names = [f"{k}.{suffix}" for k in (8, 9, 10, 11)]
    assert paired([*names, "times.txt", "map.pcd"][: 5 if suffix in ("txt", "CSV") else 6]) == [(0, 1), (1, 2), (2, 3)]


def test_labels_and_copies_beside_sweeps_are_no_sweeps():
    assert paired(["0.bin", "1.bin", "0.pcd", "1.pcd", "poses.npy", "labels/0.txt", "labels/1.txt"]) == [(0, 1)]


@pytest.mark.parametrize(("sweep", "other"), [("bin", "npy"), ("bin", "ply"), ("ply", "npy")])
def test_a_sweep_is_not_paired_with_its_own_copy(sweep, other):
    assert paired([f"{k}.{suffix}" for suffix in (sweep, other) for k in range(3)]) == [(0, 1), (1, 2)]


def test_another_runs_flows_beside_the_sweeps_are_no_sweeps():
    assert paired(["0.pcd", "1.pcd", "2.pcd", "0.npy", "1.npy", "0.scene.npz", "1.scene.npz"]) == [(0, 1), (1, 2)]


@pytest.mark.parametrize(
    "names",
    [
        [f"{log}__LIDAR_TOP__{1533151603547590 + k * 500_000}.pcd.bin" for log in LOGS for k in range(3)],
        [f"{LOGS[0]}__LIDAR_TOP__{1533151603547590 + k * 500_000}.pcd.bin" for k in (0, 1, 2, 90, 91, 92)],
        [f"host-a004_lidar{n}_{1232815252301696606 + k * 200_000_000}.bin" for n in (0, 1) for k in range(3)],
        [f"{side}_{k}.bin" for side in ("left", "right") for k in range(3)],
        [f"drive{n}_{k}.bin" for n in (1, 2) for k in range(3)],
    ],
)
def test_no_pair_spans_two_recordings(names):
    assert paired(names) == [(0, 1), (1, 2), (3, 4), (4, 5)]


@pytest.mark.parametrize(
    "stems", [[*"abcd"], ["t9.8", "t9.9", "t10.0", "t10.1"], ["1-0-58", "1-0-59", "1-1-0", "1-1-1"]]
)
def test_other_names_are_one_recording(stems):
    assert paired([f"{stem}.bin" for stem in stems]) == [(0, 1), (1, 2), (2, 3)]


@pytest.mark.parametrize(
    "stems",
    [
        ["1317384506.15", "1317384506.2", "1317384506.25", "1317384507.0"],
        ["scan_7.05s", "scan_7.1s", "scan_7.15s", "scan_7.2s"],
        ["1.8", "1.9", "1.10", "1.11"],
        ["1317384506.951234567", "1317384507.51234567", "1317384507.151234567", "1317384507.251234567"],
    ],
)
def test_what_follows_a_point_is_read_as_decimals_or_as_a_count(stems):
    assert paired([f"{stem}.bin" for stem in stems]) == [(0, 1), (1, 2), (2, 3)]


def test_predict_does_not_cross_logs(caplog):
    content = np.pad(CLOUD, ((0, 0), (0, 2))).astype("<f4").tobytes()
    paths = [saved(f"{log}__LIDAR_TOP__{k}.pcd.bin", content) for log in LOGS for k in range(2)]
    assert [x.recording.sweeps for x in open_drives(paths, PairSpec())[0]] == [paths[:2], paths[2:]]
    assert f"No flow for {paths[1]}" in caplog.text
    with pytest.raises(UserError, match="different logs"):
        open_drives(paths[1:3], PairSpec())
