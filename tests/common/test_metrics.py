import numpy as np
import pytest
import trimesh

from recipes.evaluation.distances import Gaps, iou
from recipes.evaluation.surfaces import gaps_to
from recipes.io.records import Surface


def test_scores_match_all_pairs_of_points():
    random = np.random.default_rng(0)
    a, b, normals_a, normals_b = (random.normal(size=(count, 3)) for count in (50, 70, 50, 70))
    normals_a, normals_b = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (normals_a, normals_b))
    distances, cosines = np.linalg.norm(a[:, None] - b, axis=2), np.abs(normals_a @ normals_b.T)
    gaps = Gaps.between(Surface(a, normals_a), Surface(b, normals_b))
    assert gaps.chamfer() == pytest.approx((distances.min(1) ** 2).mean() + (distances.min(0) ** 2).mean())
    precision, recall = (distances.min(1) < 0.5).mean(), (distances.min(0) < 0.5).mean()
    assert gaps.f_score(0.5) == pytest.approx(2 / (1 / precision + 1 / recall))
    both_ways = cosines[range(50), distances.argmin(1)].mean() + cosines[distances.argmin(0), range(70)].mean()
    assert gaps.normal_consistency == pytest.approx(both_ways / 2)
    assert gaps.f_score(1e-9) == 0


def test_iou_counts_shared_over_all():
    assert iou(np.array([True, True, False, False]), np.array([False, True, True, False])) == pytest.approx(1 / 3)


def test_a_sliver_more_in_a_mesh_does_not_redraw_the_points_that_score_it():
    mesh, ball = trimesh.creation.icosphere(3), trimesh.creation.icosphere(1)
    sliver = trimesh.Trimesh(mesh.vertices[0] + 1e-5 * np.eye(3), [[0, 1, 2]], process=False)
    first, second = (gaps_to(Surface(ball.vertices), x, 2000).accuracy for x in (mesh, sliver + mesh))
    np.testing.assert_allclose(first, second, atol=1e-9)


@pytest.mark.parametrize("offset", [0, 0.1, 5])
def test_gaps_are_those_to_the_nearest_point_near_and_far(offset):
    first, second = np.random.default_rng(0).random((2, 400, 3)) * [1, 1, 0.01]
    table = np.linalg.norm(first[:, None] - (second + offset), axis=2)
    gaps = Gaps.between(Surface(first), Surface(second + offset))
    np.testing.assert_allclose([gaps.accuracy, gaps.completeness], [table.min(axis=1), table.min(axis=0)])
