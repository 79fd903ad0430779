import torch

from common import draws


def test_integers_are_splitmix64(monkeypatch):
    monkeypatch.setattr(draws, "key", lambda *_: 0)
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert draws.integers(torch.tensor([0]), 4)[0, 1:].tolist() == [value >> 2 for value in published]


def test_a_place_draws_the_same_in_any_part_and_apart_from_other_places_and_steps():
    whole = draws.integers(torch.arange(6), 50, 0, "samples", 3)
    assert torch.equal(draws.integers(torch.tensor([4, 5]), 50, 0, "samples", 3), whole[4:])
    assert len(torch.cat([whole, draws.integers(torch.arange(6), 50, 0, "samples", 4)]).unique()) == 600
