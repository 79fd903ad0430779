"""Clouds as text: each row is read, or the file is refused."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common.errors import UserError
from recipes.io.clouds import read_cloud
from recipes.io.tables import text_rows
from tests.recipes.io.reader_helpers import CLOUD, INPUTS, MAP_OFFSET, lines, saved

POINTS = CLOUD[:12]
NEGATIVES = ["-{}", "({})", "{}-", "−{}", "–{}"]
SPOILT = ["n/a", "", "#N/A", "#DIV/0!", "#WERT!", "####", "?", "-", "1.2.3", "ERROR", "NULL", "12 mm"]


def read(text):
    warnings = []
    return text_rows(text, warnings.append)[:, :3], warnings


@settings(max_examples=150)
@given(
    st.sampled_from([" ", "   ", "\t", ";", "; ", ",", ", ", "|"]),
    st.sampled_from(NEGATIVES),
    st.sampled_from(".,"),
    st.sampled_from(["{}", '"{}"']),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    st.sampled_from([[], ["x", "y", "z"], ["X", "Y", "Z"]]),
    st.integers(0, 27),
)
def test_every_way_to_write_a_table_gives_its_points(separator, negative, mark, quoted, end, header, start):
    quoted = '"{}"' if separator == mark else quoted
    points = CLOUD[start : start + 12]
    cells = [[(negative if x < 0 else "{}").format(str(abs(x)).replace(".", mark)) for x in row] for row in points]
    rows = [separator.join(map(quoted.format, row)) for row in [header, *cells]]
    found, warnings = read("\ufeff" + ("Scan of 2 May" + end) * bool(header) + end.join(rows))
    np.testing.assert_array_equal(found, points)
    assert not warnings


@settings(max_examples=300)
@given(
    st.sampled_from(" \t;,"),
    st.booleans(),
    st.dictionaries(st.tuples(st.sampled_from([0, 1, 2, 11]), st.integers(0, 2)), st.sampled_from(SPOILT), min_size=1),
)
def test_a_spoilt_row_is_quoted_in_a_refusal_or_counted_in_a_warning(separator, header, spoilt):
    rows = [[spoilt.get((k, axis), str(x)) for axis, x in enumerate(row)] for k, row in enumerate(POINTS)]
    is_sound = [all((k, axis) not in spoilt for axis in range(3)) for k in range(12)]
    bad = [" ".join(row).split() for row, sound in zip(rows, is_sound, strict=True) if not sound]
    # A row of names is a header, and one of nothing is empty.
    rows = [row for row in rows if any(row) and (header or not all(re.fullmatch(r"[a-zA-Z].*|", x) for x in row))]
    try:
        found, warnings = read(lines([[*"xyz"]] * header + rows, separator))
    except ValueError as error:
        quoted = [row.replace(separator, " ").split() for row in re.findall("'(.*?)'", str(error))]
        is_too_narrow = "fewer than three columns" in str(error) and min(map(len, bad)) < 3
        assert is_too_narrow or any(row in bad for row in quoted)
    else:
        assert len(found) + sum(int(warning.split()[0]) for warning in warnings) == len(rows)
        np.testing.assert_array_equal(found, POINTS[is_sound])


@pytest.mark.parametrize("top", ["x,y,z\nn/a,n/a,n/a\n", "x,y,z\n1.5,,\n", "#DIV/0!,#DIV/0!,#DIV/0!\n"])
def test_spoilt_rows_at_the_top_are_refused_like_any_other(top):
    with pytest.raises(UserError, match=rf"a\.csv.*the row '{top.split()[-1]}'"):
        read_cloud(saved("a.csv", top + lines(POINTS, ",")))


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\nx;y;z\nm;m;m\n" + lines(POINTS, ";"),
        "x,y,z\n" + lines(POINTS[:5], ",") + "\ufeffx,y,z\n" + lines(POINTS[5:], ","),
        "".join(f"({x}, {y}, {z})\n" for x, y, z in POINTS),
        str(POINTS),
        "".join(f"P{k},{x},{y},{z}\n" for k, (x, y, z) in enumerate(POINTS)),
        "".join(f"{1000 - 3 * k},{x},{y},{z}\n" for k, (x, y, z) in enumerate(POINTS)),
        '"x","y","z"\n' + "".join(f'"{k + 1}",{x},{y},{z}\n' for k, (x, y, z) in enumerate(POINTS)),
        "note\tx\tcode\ty\tz\tr\n" + "".join(f"\t{x}\t\t{y}\t{z}\t9\n" for x, y, z in POINTS),
        "# x y z\n" + lines(POINTS, ","),
        lines(POINTS, ",", ",,"),
        lines(POINTS, "\xa0"),
        "".join(f"{x:.3E} {y:.3E} {z:.3E}\n".replace("E", "D") for x, y, z in POINTS),
    ],
)
def test_other_layouts(text):
    found, warnings = read(text)
    np.testing.assert_array_equal(found, POINTS)
    assert not warnings


def test_a_title_of_numbers_is_no_point():
    np.testing.assert_array_equal(read("2024 05 02\nx y z\n" + lines(POINTS))[0], POINTS)


@pytest.mark.parametrize("separator", "\t;")
@pytest.mark.parametrize("marks", [",.", ".,", " ,", "\xa0,", "\u202f,", "'."])
def test_marks_between_thousands_that_cannot_be_decimal_marks(separator, marks):
    rows = [[f"{x:,.3f}".translate(str.maketrans(",.", marks)) for x in row] for row in POINTS + MAP_OFFSET]
    np.testing.assert_allclose(read(lines(rows, separator))[0] - MAP_OFFSET, POINTS, atol=1e-6)


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("x,y,z\n1,5,2,5,3,5\n4,5,2,5,6,5\n", "commas inside"),
        ("1,5,2,05,3,5\n4,5,2,5,6,5\n", "'05'"),
        ("1,250;3;4\n980;5;6\n", "thousands"),
        ("2\n1 2 3\n4 5 6\n3\n7 8 9\n", "the line '3'"),
        ("1 2 3\n4\n7 8 9\n", "the row '4'"),
    ],
)
def test_what_could_be_read_two_ways_is_refused(text, told):
    with pytest.raises(UserError, match=told):
        read_cloud(saved("a.txt", text))


def test_every_scan_of_a_pts_file_is_read():
    rows = [line.split()[:3] for line in (INPUTS / "two_scans.pts").read_text().splitlines() if " " in line]
    np.testing.assert_array_equal(read_cloud(INPUTS / "two_scans.pts").points, np.array(rows, float))
    found, warnings = read(f"5\n{lines(np.pad(POINTS[:5], ((0, 0), (0, 4))))}0\n7\n{lines(POINTS[5:])}")
    assert len(rows) == 600 and found.tolist() == POINTS.tolist() and not warnings
    with pytest.raises(ValueError, match="says 20, and 12 rows follow"):
        read("20\n" + lines(POINTS))
