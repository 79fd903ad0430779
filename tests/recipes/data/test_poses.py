from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather
from scipy.spatial.transform import Rotation

from common.errors import UserError
from recipes.data.sweeps.pairs import read_pair
from recipes.data.sweeps.poses import ego_motions
from recipes.models.flow.motions import flow_of, homogeneous, in_other_axes, rigid_fit, transform

# The sensor goes 2 m ahead and turns left by a right angle. What was 3 m ahead is then 1 m to its right.
LINES = "1 0 0 0.5 0 1 0 0 0 0 1 0\n0 -1 0 2.5 1 0 0 0 0 0 1 0\n"
TUM = "# time x y z qx qy qz qw\n0.0 0.5 0 0 0 0 0 1\n0.1 2.5 0 0 0 0 0.70710678 0.70710678\n"


def motion_by(file, names=("0.bin", "1.bin")):
    for name in names:
        Path(name).touch()
    (motion,) = ego_motions([tuple(map(Path, names))], Path(file))[0].values()
    return transform(np.array([3.0, 0, 0]), motion)


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode(),
        (LINES.replace("\n", "\r\n") + "\r\n").encode("utf-8-sig"),
        LINES.replace(" ", "\t").encode("utf-16"),
        ("a,b,c,d,e,f,g,h,i,j,k,l\n" + LINES.replace(" ", ",")).encode(),
        LINES.replace(" ", ";").replace(".", ",").encode(),
        LINES.replace("\n", " 0 0 0 1\n").encode(),
        TUM.encode(),
        ("Drive 7, 2 May\n\n" + TUM[2:]).encode(),
        "Poses\nframe;qw;qx;qy;qz;tx (m);ty (m);tz (m)\na;1;0;0;0;0,5;0;0\nb;0,70710678;0;0;0,70710678;2,5;0;0".encode(
            "utf-16"
        ),
        b"%time,field.pose.position.x,field.pose.position.y,field.pose.position.z,field.pose.orientation.w,"
        b"field.pose.orientation.x,field.pose.orientation.y,field.pose.orientation.z\n"
        b"1,0.5,0,0,1,0,0,0\n2,2.5,0,0,0.70710678,0,0,0.70710678\n",
        b"id tx ty tz r11 r12 r13 r21 r22 r23 r31 r32 r33\n7 0.5 0 0 1 0 0 0 1 0 0 0 1\n8 2.5 0 0 0 -1 0 1 0 0 0 0 1\n",
        "".join(f"{k} {line} # a remark\n" for k, line in enumerate(LINES.splitlines())).encode(),
    ],
)
def test_poses_are_read_however_they_were_saved(content):
    Path("poses.csv").write_bytes(content)
    np.testing.assert_allclose(motion_by("poses.csv"), [0, -1, 0], atol=1e-6)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (LINES[:-3], "has 11 values"),
        ("#DIV/0!" + LINES[1:] + LINES, "'#DIV/0!', which is not a plain number"),
        (LINES + "#N/A " * 12 + "\n" + LINES, "'#N/A', which is not a plain number"),
        ("#DIV/0! " * 12 + "\n" + LINES, "is not 12 plain numbers"),
        (LINES.replace("-1", "-2"), "not a rotation"),
        (LINES.replace("2.5", "nan"), "not a rotation"),
        (LINES.splitlines()[0], "has 1 poses"),
        (TUM.replace("0.70710678", "1"), "length 1"),
        ("", "empty"),
    ],
)
def test_bad_poses_are_refused_with_their_cause(content, cause):
    Path("poses.txt").write_text(content)
    with pytest.raises(UserError, match=f"poses.txt.*{cause}"):
        motion_by("poses.txt")


def test_a_part_of_a_sequence_takes_the_poses_at_its_numbers():
    Path("poses.txt").write_text(LINES.splitlines(True)[1] * 5 + LINES)
    np.testing.assert_allclose(motion_by("poses.txt", ("005.bin", "006.bin")), [0, -1, 0], atol=1e-6)


def test_argoverses_poses_are_interpolated_to_the_nanosecond_but_not_extrapolated():
    start, rest = 315966265259836001, dict.fromkeys(("qx", "qy", "qz", "ty_m", "tz_m"), (0.0, 0.0))
    table = {"timestamp_ns": [start + 8, start], "qw": [-1.0, 1.0], "tx_m": [5004.0, 5000.0], **rest}
    feather.write_feather(pa.table(table), "city.feather")
    np.testing.assert_allclose(motion_by("city.feather", (f"{start}.feather", f"{start + 3}.feather")), [1.5, 0, 0])
    with pytest.raises(UserError, match="no pose at the time"):
        motion_by("city.feather", (f"{start}.feather", f"{start + 9}.feather"))


def test_a_real_logs_poses_give_the_labels_of_its_still_points(real_data):
    files = tuple(sorted((real_data / "sceneflow" / "av2_original").rglob("lidar/*.feather")))
    pair, motion = read_pair(files), ego_motions([files], "auto")[0][files]
    assert np.linalg.norm(flow_of(pair.source, motion) - pair.flow, axis=1)[~pair.moving].mean() < 0.002


@given(st.integers(0, 1000), st.floats(0.001, 1000))
def test_a_motion_is_found_again_from_its_points_in_any_axes_and_unit(seed, unit):
    random = np.random.default_rng(seed)
    motion = homogeneous(Rotation.from_rotvec(random.normal(size=3)).as_matrix(), random.normal(size=3))
    points, axes = random.normal(size=(5, 3)), unit * np.eye(3)[random.permutation(3)]
    found = rigid_fit(points @ axes.T, transform(points, motion) @ axes.T)
    np.testing.assert_allclose(found, in_other_axes(motion, axes), atol=1e-6)
