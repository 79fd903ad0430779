from hypothesis import given
from hypothesis import strategies as st

from common.clock import Clock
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
