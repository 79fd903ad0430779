"""For programs that a command starts. It does without torch, as some of them must."""

import ctypes
import os
import signal
import sys

PR_SET_PDEATHSIG = 1


def end_with_parent(parent_id: int) -> None:
    """Have Linux kill this process when its parent ends, or it would go on writing into the next launch's run."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent_id:
            os._exit(1)
