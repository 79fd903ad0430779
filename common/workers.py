"""For threads and programs that a command starts. It does without torch, as some of them must."""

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


def cores_per_process() -> int:
    """This process's share of the cores that its affinity and its container's quota allow. Load plays no part."""
    import psutil
    from joblib import cpu_count

    allowed = cpu_count()
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
