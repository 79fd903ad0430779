"""Outliers are left out, and a scan's own sparse or separate parts are not."""

from pathlib import Path

import numpy as np
import pytest
import trimesh
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from recipes.data.shapes import scanned
from recipes.data.shapes.scanned import ScanSpec, read_scan
from recipes.models.geometry import Frame
from recipes.models.scans.outliers import find_outliers

RING = trimesh.creation.torus(0.35, 0.15)


def ring(count, seed=0):
    return np.array(trimesh.sample.sample_surface(RING, count, seed=seed)[0])


@settings(max_examples=20)
@given(
    count=st.sampled_from([30, 300, 3000]),
    clump=st.sampled_from([1, 3, 9, 40, 400]),
    width=st.sampled_from([1e-4, 0.01, 0.04]),
    distance=st.sampled_from([2.5, 30, 1e6]),
    seed=st.integers(0, 99),
)
@example(count=30, clump=9, width=1e-4, distance=2.5, seed=91)
def test_a_clump_of_any_size_and_distance_is_left_out(count, clump, width, distance, seed):
    random = np.random.default_rng(seed)
    outliers = random.normal(
        Rotation.random(random_state=seed).apply([distance, 0, 0]), width, (min(clump, count // 7), 3)
    )
    found = find_outliers(np.vstack([ring(count, seed), outliers]) * 40 + 5e5)
    assert found[count:].all()
    assert found[:count].mean() <= 0.01


@pytest.mark.parametrize(("clump", "width"), [(200, 0.02), (3000, 0.02), (20000, 0.005)])
def test_a_clump_close_by_is_left_out_even_if_it_has_most_of_the_points(clump, width):
    found = find_outliers(np.vstack([ring(5000), np.random.default_rng(0).normal([0, 0, 0.3], width, (clump, 3))]))
    assert found[5000:].all()
    assert found[:5000].mean() < 0.01


@pytest.mark.parametrize(
    ("count", "clump", "width"), [(5000, 4000, 0.05), (5000, 4000, 9), (300, 80, 0.15), (300, 20, 0.15)]
)
@pytest.mark.parametrize("distance", [40, 300])
def test_far_outliers_may_be_nearly_half_of_the_points(count, clump, width, distance):
    found = find_outliers(
        np.vstack([ring(count), np.random.default_rng(0).normal([distance, 9, 9], width, (clump, 3))])
    )
    assert found[count:].all()
    assert found[:count].mean() <= 0.01


@pytest.mark.parametrize("share", [0.01, 0.3])
def test_haze_is_left_out(share):
    random = np.random.default_rng(0)
    haze = random.uniform(-1.5, 1.5, (int(5000 * share), 3))
    found = find_outliers(np.vstack([random.normal(ring(5000), 0.004), haze]))
    heights = np.hypot(np.hypot(*haze[:, :2].T) - 0.35, haze[:, 2]) - 0.15
    assert found[5000:][np.abs(heights) > 0.1].all()
    assert found[:5000].mean() < 0.01


def test_a_sparse_side_a_second_part_and_scan_lines_are_kept():
    dense, sparse = ring(20000), ring(1000, seed=1)
    lines = dense[(dense[:, 0] % 0.08) < 0.004]
    for cloud in (np.vstack([dense[dense[:, 0] > 0], sparse]), np.vstack([sparse, 0.7 * sparse + 2]), lines):
        assert find_outliers(cloud).mean() < 0.02


def test_a_scan_is_the_same_with_outliers_repeats_and_in_another_order():
    points = ring(2000)
    np.save("clean.npy", points)
    np.save("spoilt.npy", np.random.default_rng(0).permutation(np.vstack([points, points[:50], [[9, 9, 9]]])))
    clean, spoilt = (read_scan(Path(f"{name}.npy"), ScanSpec(), None) for name in ("clean", "spoilt"))
    np.testing.assert_array_equal(clean.points, spoilt.points)
    assert (spoilt.num_read, spoilt.num_outliers) == (2051, 1)
    assert read_scan(Path("spoilt.npy"), ScanSpec(drop_strays=False), None).frame.scale < clean.frame.scale / 5


def test_a_large_scan_is_thinned_where_it_is_dense(monkeypatch):
    monkeypatch.setattr(scanned, "MAX_POINTS", 8000)
    dense, sparse = ring(80000), ring(2000, seed=1)
    np.save("scan.npy", np.vstack([dense[dense[:, 0] > 0], sparse[sparse[:, 0] < 0]]))
    scan = read_scan(Path("scan.npy"), ScanSpec(drop_strays=False), None)
    assert 6000 < len(scan.points) <= 8000
    assert np.sum(scan.frame.restore(scan.points)[:, 0] < 0) > 0.8 * np.sum(sparse[:, 0] < 0)


@given(st.integers(0, 999), st.booleans(), st.booleans())
def test_frames_compose_and_undo(seed, first_turns, second_turns):
    random = np.random.default_rng(seed)
    first, second = (
        Frame(
            random.normal(size=3),
            random.uniform(0.2, 5),
            Rotation.random(random_state=random).as_matrix() if x else None,
        )
        for x in (first_turns, second_turns)
    )
    points = random.normal(size=(9, 3))
    np.testing.assert_allclose(
        first.then(second).normalize(points), second.normalize(first.normalize(points)), atol=1e-9
    )
    np.testing.assert_allclose(first.undone().normalize(points), first.restore(points), atol=1e-9)
    np.testing.assert_allclose(first.towards(second, 1).normalize(points), second.normalize(points), atol=1e-9)
    placed = Frame.around(points, first.rotation).normalize(points)
    np.testing.assert_allclose(placed.min(axis=0), -placed.max(axis=0), atol=1e-9)
