import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.schedules import Schedule
from common.spec import RunSpec
from common.state import TrainState


def rates(schedule, losses, items=1):
    clock, found = TrainState(RunSpec(steps=len(losses), batch_size=1), items), []
    for loss in losses:
        found.append(schedule.rate(clock))
        clock.advance(loss)
    return found


def test_step_cuts_at_the_start_of_each_interval_of_epochs():
    assert rates(Schedule(kind="step", initial=8, interval=2), [0] * 8, items=2) == [8, 8, 4, 4, 4, 4, 2, 2]


def test_warmup_is_linear_from_epoch_zero():
    assert rates(Schedule(kind="warmup", initial=1, final=5, length=4), [0] * 6) == [2, 3, 4, 5, 5, 5]


def test_a_ramp_scales_the_first_steps():
    assert rates(Schedule(initial=8, ramp=4), [0] * 5) == [2, 4, 6, 8, 8]


def test_cosine_spans_the_run():
    assert rates(Schedule(kind="cosine", initial=5, final=1), [0] * 6)[1::2] == pytest.approx([4, 2, 1])


@given(st.lists(st.integers(0, 9), min_size=1, max_size=30), st.integers(1, 4), st.integers(0, 3), st.integers(0, 2))
def test_plateau_matches_a_stateful_version(losses, patience, cooldown, threshold):
    rate, last_cut, expected = 1.0, -99, []
    for done in range(len(losses)):
        past = losses[:done]
        stalled = done > patience and min(past[:-patience]) - min(past[-patience:]) <= threshold
        if stalled and done - last_cut > cooldown:
            rate, last_cut = max(0.01, rate / 2), done
        expected.append(rate)
    schedule = Schedule(
        kind="plateau", initial=1, final=0.01, patience=patience, cooldown=cooldown, threshold=threshold
    )
    assert rates(schedule, losses) == expected


def test_exponential_starts_at_the_first_rate_and_falls_smoothly_or_in_stairs():
    settings = {"kind": "exponential", "unit": "step", "initial": 16, "factor": 0.25, "interval": 2, "final": 1.5}
    assert rates(Schedule(**settings), [0] * 5) == [16, 8, 4, 2, 1.5]
    assert rates(Schedule(**settings, stairs=True), [0] * 5) == [16, 16, 4, 4, 1.5]


def test_a_table_switches_when_each_time_is_over():
    assert rates(Schedule(kind="table", initial=9, table=[(1, 5), (3, 2)]), [0] * 8, items=2) == [
        9,
        9,
        5,
        5,
        5,
        5,
        2,
        2,
    ]
