from hypothesis import given
from hypothesis import strategies as st

from common.spec import RunSpec
from common.state import MAX_STORED_ORDER, TrainState


@given(st.integers(1, 30), st.integers(1, 40), st.booleans())
def test_an_epoch_shows_each_item_once_and_the_length_is_foreseen(num_items, batch_size, drop_last):
    state = TrainState(RunSpec(epochs=3, batch_size=batch_size), num_items, drop_last)
    foreseen, epochs = state.last_step, [[], [], []]
    while not state.finished:
        epochs[state.epochs_done] += state.next_batch().tolist()
        state.advance(0.0)
    dropped = num_items % batch_size if drop_last and batch_size < num_items else 0
    assert [(len(items), len(set(items))) for items in epochs] == [(num_items - dropped,) * 2] * 3
    assert state.step == foreseen
    assert num_items < 10 or epochs[0] != epochs[1]


def test_an_epoch_too_long_to_store_still_shows_each_item_once():
    state, seen = TrainState(RunSpec(epochs=2, batch_size=400_000), MAX_STORED_ORDER + 5), []
    while not state.finished:
        seen += state.next_batch().tolist()
        state.advance(0.0)
    first, second = seen[: state.num_items], seen[state.num_items :]
    assert sorted(first) == sorted(second) == list(range(state.num_items))
    assert first != second


def test_a_state_that_starts_anywhere_in_a_long_order_gives_the_same_batch():
    state = TrainState(spec := RunSpec(steps=12, batch_size=7000), MAX_STORED_ORDER + 5)
    while not state.finished:
        assert state.next_batch().equal(TrainState(spec, state.num_items, **state.state_dict()).next_batch())
        state.advance(0.0)
