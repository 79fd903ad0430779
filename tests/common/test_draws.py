import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from common import draws


def test_integers_are_splitmix64(monkeypatch):
    monkeypatch.setattr(draws, "key", lambda *_: 0)
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert draws.integers(torch.tensor([0]), 4)[0, 1:].tolist() == [value >> 2 for value in published]


def test_few_numbers_from_numpy_are_those_of_many_from_pytorch():
    places = torch.arange(draws.MAX_FOR_NUMPY) * 999_983
    assert torch.equal(draws.integers(places[-9:], 3, 7, "test"), draws.integers(places, 3, 7, "test")[-9:])


def test_a_place_draws_the_same_in_any_part_and_apart_from_other_places_and_steps():
    whole = draws.integers(torch.arange(6), 50, 0, "samples", 3)
    assert torch.equal(draws.integers(torch.tensor([4, 5]), 50, 0, "samples", 3), whole[4:])
    assert len(torch.cat([whole, draws.integers(torch.arange(6), 50, 0, "samples", 4)]).unique()) == 600


@given(st.integers(1, 3000), st.integers(0, 9))
def test_a_lazy_shuffle_is_a_permutation_whatever_part_is_asked_for(count, seed):
    whole = draws.shuffled(np.arange(count), count, seed)
    assert sorted(whole) == list(range(count))
    assert draws.shuffled(np.arange(count // 2, count), count, seed).tolist() == whole[count // 2 :].tolist()


def test_a_batch_of_a_lazy_shuffle_is_spread_evenly():
    from scipy.stats import chisquare

    batch, other = (draws.shuffled(np.arange(20000), 64_000_000, seed) for seed in (0, 1))
    for bins in (batch // 640_000, batch % 800, np.diff(batch) % 64, (batch - other) % 100):
        assert chisquare(np.bincount(bins)).pvalue > 1e-3
