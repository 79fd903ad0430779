"""What a run shows while it trains: a progress bar, and a report that is rewritten now and then."""

import time
from collections import deque
from collections.abc import Callable
from statistics import fmean

from common.report.page import Pictures
from common.run import Run
from common.state import TrainState
from common.tracking import Tracker

SECONDS_BETWEEN_REPORTS = 30


class LiveReport:
    def __init__(self, run: Run, state: TrainState, tracker: Tracker, advance: Callable[[str], None]) -> None:
        """`advance` moves the progress bar."""
        self.run = run
        self.state = state
        self.tracker = tracker
        self.advance = advance
        self.items: dict[str, dict[str, float]] = {}
        self.pictures: Pictures = {}
        self._recent_losses: deque[float] = deque(maxlen=50)
        self._next_time = 0.0

    def after_step(self) -> None:
        self._recent_losses.append(self.state.loss)
        self.advance(f"epoch {self.state.epoch}  loss {fmean(self._recent_losses):.5g}")
        if time.monotonic() > self._next_time:
            self.write()

    def write(self) -> None:
        self.tracker.flush()
        began = time.monotonic()
        self.run.write_report({"items": self.items}, self.pictures, self.state.last_step)
        # A long run's log takes a while to read, and that must stay a small share of its time.
        self._next_time = began + max(SECONDS_BETWEEN_REPORTS, 200 * (time.monotonic() - began))
