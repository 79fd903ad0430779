"""Ending a run early, on a signal or after `max_minutes`."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from torch.distributed import DistError

SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
GRACE_SECONDS = 1.0
"""After a signal, a step may go on for this long. Launchers kill what has not ended after five seconds."""


class Interrupted(BaseException):
    """The run ends early and can be continued. `signum` is 0 when its time was up."""

    def __init__(self, signum: int, agreed: bool = False) -> None:
        """It is `agreed` if all processes raise it at the same place."""
        self.signum = signum
        self.agreed = agreed


def lost_a_process(error: BaseException | None) -> bool:
    """Whether this is what a collective raises when another process has ended. gloo's errors have no type."""
    named = any(words in str(error).lower() for words in ("gloo", "caused pair closure"))
    return isinstance(error, DistError) or (isinstance(error, RuntimeError) and named)


class Stop:
    """Notes a wish to stop, so that the loop can act on it where the weights are whole."""

    def __init__(self, max_minutes: float | None = None) -> None:
        self.signum = 0
        self.time_is_up = False
        """Set once any process has passed its deadline, on all of them in the same step."""
        self.deadline = time.monotonic() + 60 * (max_minutes or float("inf"))
        self.agreed_signum = 0
        """The same for a signal."""
        self.polled = False
        self._deferring = True
        self._signalled_at = 0.0

    @property
    def is_overdue(self) -> bool:
        return bool(self.signum) and time.monotonic() > self._signalled_at + GRACE_SECONDS

    def report(self) -> tuple[int, bool]:
        return self.signum, time.monotonic() > self.deadline

    def agree(self, reports: list[tuple[int, bool]]) -> None:
        """Take in the `report` of every process."""
        signums, late = zip(*reports, strict=True)
        self.agreed_signum = max(signums)
        self.time_is_up = any(late)
        self.polled = True

    @contextmanager
    def listening(self) -> Iterator[None]:
        in_main_thread = threading.current_thread() is threading.main_thread()
        previous = {signum: signal.signal(signum, self._note) for signum in SIGNALS if in_main_thread}
        try:
            yield
        finally:
            for signum, handler in previous.items():
                signal.signal(signum, handler)

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """For long work that follows a checkpoint: there is nothing to wait for."""
        self._deferring = False
        try:
            if self.signum:
                raise Interrupted(self.signum)
            yield
        finally:
            self._deferring = True

    def _note(self, signum: int, frame: FrameType | None) -> None:
        self.signum = signum
        self._signalled_at = self._signalled_at or time.monotonic()
        if not self._deferring:
            raise Interrupted(signum)
