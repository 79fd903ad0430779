"""The Numba kernels, beside SciPy and NumPy."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from recipes.models.flow.neighbours import Grid, thin
from recipes.models.flow.visibility import RangeImage


@st.composite
def clouds(draw):
    """Points at five places. Some lie so far apart that the table of columns wraps round."""
    random, spread = np.random.default_rng(draw(st.integers(0, 999))), draw(st.sampled_from([0.5, 4.0, 300.0]))
    middles = random.uniform(-spread, spread, (5, 3)) + draw(st.sampled_from([0, -3000]))
    return middles[random.integers(5, size=draw(st.integers(1, 200)))]


def scattered(points, seed=0):
    return points + np.random.default_rng(seed).normal(0, 0.5, points.shape)


@given(clouds(), st.floats(0.1, 3), st.integers(1, 8))
def test_neighbours_are_the_nearest_in_reach(middles, reach, count):
    points, places = scattered(middles), scattered(middles, 1)
    gaps = np.pad(cdist(places, points), [(0, 0), (0, count)], constant_values=np.inf)
    order = gaps.argsort(axis=1)[:, :count]
    expected = np.where(np.take_along_axis(gaps, order, axis=1) < reach, order, -1)
    np.testing.assert_array_equal(Grid(points, 0.3).neighbours(places, reach, count), expected)
    np.testing.assert_allclose(Grid(points, 0.3).nearest(places, reach)[0], np.where(gaps < reach, gaps, np.inf).min(1))


@given(clouds(), st.floats(0.1, 1))
def test_clusters_are_the_connected_components(middles, link):
    points = scattered(middles)
    found = Grid(points, link).clusters(np.full(len(points), link))
    expected = connected_components(cdist(points, points) <= link)[1]
    np.testing.assert_array_equal(found[:, None] == found, expected[:, None] == expected)


@given(clouds())
def test_shapes_are_the_eigenvectors_of_the_neighbours_covariance(middles):
    grid = Grid(points := scattered(middles), 0.5)
    for rows, variances, axes in zip(grid.neighbours(points, 2, 9), *grid.shapes(points, 2, 9), strict=True):
        expected = np.cov(points[rows[rows >= 0]], rowvar=False, bias=True) if rows[1] >= 0 else np.zeros((3, 3))
        np.testing.assert_allclose(axes * variances @ axes.T, expected, atol=1e-7)
        assert (np.diff(variances) >= 0).all()


@given(clouds(), st.floats(0.05, 2))
def test_thinning_gives_the_mean_of_each_voxel_in_order(middles, cell):
    means, rows = thin(points := scattered(middles), cell)
    expected = np.unique(((points - points.min(axis=0)) / cell).astype(int), axis=0, return_inverse=True)[1].ravel()
    np.testing.assert_array_equal(rows, expected)
    np.testing.assert_allclose(means, [points[rows == k].mean(axis=0) for k in range(rows.max() + 1)])


def test_a_range_image_tells_what_is_empty_what_is_hidden_and_what_no_beam_went_near():
    up, around = np.meshgrid(np.radians(np.linspace(-15, 15, 32)), np.linspace(0, 2 * np.pi, 1000))
    rays = np.stack([np.cos(up) * np.sin(around), np.sin(up), np.cos(up) * np.cos(around)], axis=-1)
    image, inner = RangeImage.of(10 * rays.reshape(-1, 3)), rays[:, 1:-1].reshape(-1, 3)
    assert image.sees_through(9.5 * inner).all() and not image.hides(9.5 * inner).any()
    assert image.hides(10.5 * inner).all() and not image.sees_through(9.95 * inner).any()
    assert not image.sees_through(np.array([[0, 3.0, 4], [0, -3, 4]])).any()
