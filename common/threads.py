"""Keeps a step quick when other programs want the cores too. Import it before torch, whose OpenMP reads this once.

An OpenMP thread that has finished its part spins for milliseconds, on a core that the thread which it waits for could
use. Beside two busy programs that makes a step tens of times slower; sleeping at once costs a tenth when all is quiet.
"""

import ctypes
import os
import platform
import struct
import sys

BRIEF_SPIN = {"GOMP_SPINCOUNT": "15000", "KMP_BLOCKTIME": "1"}
"""Under a millisecond, for GNU's OpenMP and for LLVM's or Intel's."""
SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
SLICE_NANOSECONDS = 100_000

if not os.environ.keys() & {"OMP_WAIT_POLICY", *BRIEF_SPIN}:
    os.environ.update(BRIEF_SPIN)


def wake_promptly() -> None:
    """Ask for short time slices, for this thread and those that it starts. Their share of the cores stays the same.

    From Linux 6.12 on, such a thread need not wait for a busy program's slice to end. Earlier kernels ignore this.
    """
    if sys.platform == "linux" and platform.machine() in SCHED_SETATTR and os.sched_getscheduler(0) == os.SCHED_OTHER:
        attributes = struct.pack("IIQiIQQQ", 48, os.SCHED_OTHER, 0, os.nice(0), 0, SLICE_NANOSECONDS, 0, 0)
        ctypes.CDLL(None).syscall(SCHED_SETATTR[platform.machine()], 0, attributes, 0)
