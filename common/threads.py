"""Keeps a step quick when other programs want the cores too. Import it before torch, whose OpenMP reads this once.

An OpenMP thread that has finished its part spins for milliseconds, on a core that the thread which it waits for could
use. Beside two busy programs that makes a step tens of times slower, so threads spin only briefly.
"""

import os

if not os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}:
    os.environ["GOMP_SPINCOUNT"] = "1000"  # Turns of a loop, for GNU's OpenMP.
    os.environ.setdefault("KMP_BLOCKTIME", "1")  # Milliseconds, for LLVM's or Intel's.
