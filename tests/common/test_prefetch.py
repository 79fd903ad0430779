import pytest

from common.prefetch import prefetch
from common.spec import RunSpec
from common.state import TrainState


@pytest.mark.parametrize("ahead", [0, 1, 4])
def test_each_step_gets_its_own_batch_and_its_own_error(ahead):
    def prepare(step, indices):
        return step, indices.tolist(), 1 / (9 - step)

    state = TrainState(RunSpec(steps=20, batch_size=3), 7)
    state.advance(1.0)
    batches = prefetch(state, prepare, ahead)
    while state.step < 9:
        assert next(batches) == prepare(state.step, state.next_batch())
        state.advance(1.0)
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert state.epoch_losses == [1.0] * 3
