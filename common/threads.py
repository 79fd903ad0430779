"""Keeps a step quick when other programs want the cores too. Import it before torch, whose OpenMP reads this once.

An OpenMP thread that has finished its part spins for milliseconds, on a core that the thread which it waits for could
use. Beside two busy programs that makes a step tens of times slower; sleeping at once costs a tenth when all is quiet.
So threads spin only while none of them has to queue for a core. Their number, and so every result, stays the same.
"""

import ctypes
import os
import platform
import struct
import sys
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

USERS_CHOICE = bool(os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"})
SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
SLICE_NANOSECONDS = 100_000
LOOK_SECONDS, CALM_LOOKS = 0.1, 5
CROWDED = 0.15
"""The time that the threads queue for a core, as a share of the time that they run."""

if not USERS_CHOICE:
    os.environ.setdefault("KMP_BLOCKTIME", "1")  # A millisecond, for LLVM's OpenMP or Intel's. GNU's is steered below.


def wake_promptly() -> None:
    """Ask for short time slices, for this thread and those that it starts. Their share of the cores stays the same.

    From Linux 6.12 on, such a thread need not wait for a busy program's slice to end. Earlier kernels ignore this.
    """
    if sys.platform == "linux" and platform.machine() in SCHED_SETATTR and os.sched_getscheduler(0) == os.SCHED_OTHER:
        attributes = struct.pack("IIQiIQQQ", 48, os.SCHED_OTHER, 0, os.nice(0), 0, SLICE_NANOSECONDS, 0, 0)
        ctypes.CDLL(None).syscall(SCHED_SETATTR[platform.machine()], 0, attributes, 0)


@cache
def spin_only_when_quiet() -> None:
    """Once torch is loaded, watch how long this process's threads queue, and stop GNU OpenMP's spinning meanwhile."""
    if sys.platform == "linux" and not USERS_CHOICE and hasattr(ctypes.CDLL(None), "GOMP_parallel"):
        threading.Thread(target=_watch, name="spinning", daemon=True).start()


def _watch() -> None:
    before, calm, release = _scheduled(), 0, None
    while True:
        time.sleep(LOOK_SECONDS)
        now = _scheduled()
        ran, queued = (sum(now[thread][k] - before[thread][k] for thread in now.keys() & before) for k in (0, 1))
        if not now or queued > CROWDED * max(ran, LOOK_SECONDS * 1e9):  # A kernel that does not tell may be busy.
            calm = 0
            if not release:
                threading.Thread(target=_hold_team, args=[release := threading.Event()], daemon=True).start()
        elif (calm := calm + 1) >= CALM_LOOKS and release:
            release.set()
            release = None
        before = now


def _scheduled() -> dict[str, list[int]]:
    """For each thread, the nanoseconds for which it has run, and for which it has queued."""
    times = {}
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # It has just ended.
            times[thread.name] = [int(x) for x in (thread / "schedstat").read_bytes().split()[:2]]
    return {thread: x for thread, x in times.items() if any(x)}


def _hold_team(release: threading.Event) -> None:
    """GNU's OpenMP hardly spins while it has more threads than cores. This thread's idle team lasts until it ends."""
    library = ctypes.CDLL(None)
    library.GOMP_parallel(library.getpid, None, library.omp_get_num_procs() + 1, 0)
    release.wait()
