from hypothesis import given
from hypothesis import strategies as st

from common.clock import MAX_STORED_ORDER, Clock
from common.spec import RunSpec


@given(st.integers(1, 30), st.integers(1, 40), st.booleans())
def test_an_epoch_shows_each_item_once_and_the_length_is_foreseen(num_items, batch_size, drop_last):
    clock = Clock(RunSpec(epochs=3, batch_size=batch_size), num_items, drop_last)
    foreseen, epochs = clock.last_step, [[], [], []]
    while not clock.finished:
        epochs[clock.epochs_done] += clock.next_batch().tolist()
        clock.advance(0.0)
    dropped = num_items % batch_size if drop_last and batch_size < num_items else 0
    assert [(len(items), len(set(items))) for items in epochs] == [(num_items - dropped,) * 2] * 3
    assert clock.step == foreseen
    assert num_items < 10 or epochs[0] != epochs[1]


def test_an_epoch_too_long_to_store_still_shows_each_item_once():
    clock, seen = Clock(RunSpec(epochs=2, batch_size=400_000), MAX_STORED_ORDER + 5), []
    while not clock.finished:
        seen += clock.next_batch().tolist()
        clock.advance(0.0)
    first, second = seen[: clock.num_items], seen[clock.num_items :]
    assert sorted(first) == sorted(second) == list(range(clock.num_items))
    assert first != second


def test_a_clock_that_starts_anywhere_in_a_long_order_gives_the_same_batch():
    clock = Clock(spec := RunSpec(steps=12, batch_size=7000), MAX_STORED_ORDER + 5)
    while not clock.finished:
        assert clock.next_batch().equal(Clock(spec, clock.num_items, **clock.state_dict()).next_batch())
        clock.advance(0.0)
