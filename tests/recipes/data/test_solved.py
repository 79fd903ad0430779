"""Labels for unlabelled sweeps."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial import cKDTree

from recipes.data.sweeps.solved import SolvedPair
from recipes.models.flow.motions import flow_of
from recipes.models.flow.objects import LabelFreeSpec
from recipes.synthetic.lidar import Drive


@pytest.mark.slow
def test_still_objects_are_set_in_motion_and_their_flow_leads_to_the_target():
    pair = Drive(3, "beams32", traffic=0).pair()
    solved = SolvedPair.of(replace(pair, flow=-pair.flow, ego_motion=None), LabelFreeSpec())
    gaps = []
    for seed in range(20):
        window = solved.window(np.random.default_rng(seed))
        rigid = flow_of(window.source, window.ego_motion)
        moved = np.linalg.norm(window.flow - rigid, axis=1) > 0.5
        tree = cKDTree(window.target)
        gaps.append([tree.query((window.source + flow)[moved])[0] for flow in (window.flow, rigid)])
    labelled, unmoved = np.hstack(gaps)
    assert len(labelled) > 300 and np.median(labelled) < 0.12 and np.median(unmoved) > 2 * np.median(labelled)


@pytest.mark.slow
def test_sweeps_of_two_places_give_no_labels():
    first, second = (Drive(seed, "beams16").pair() for seed in (0, 1))
    assert SolvedPair.of(replace(first, target=second.target, ego_motion=None), LabelFreeSpec()) is None
