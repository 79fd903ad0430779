"""Each run of a sweep has processes of its own, so that no failure and no global state reaches the next.

Under a launcher, each process that it started starts one of the run's, with the same rank. They keep in step through
the launcher's store, and so need no process group and no GPU themselves.
"""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch.distributed
from accelerate.utils import get_cpu_distributed_information

from common.errors import UserError
from common.stopping import SIGNALS, Interrupted, Stop

POLL_SECONDS = 0.05
SECONDS_TO_FAIL = 10
"""After one process of a run has failed, the others have this long to notice, save and say why."""
ENDED = -1000
"""The status of one that did not."""


class Processes:
    """All of the launcher's processes make the same calls, in the same order."""

    def __init__(self) -> None:
        place = get_cpu_distributed_information()
        self.rank = place.rank
        self.size = place.world_size
        self.is_main = place.rank == 0
        self._round = 0
        if self.size > 1:
            if not os.environ.keys() >= {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}:
                raise UserError("--sweep does not work under MPI. Launch with a file from accelerate_configs.")
            store, _, _ = next(torch.distributed.rendezvous("env://"))
            prefix = f"sweep/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
            self._store = torch.distributed.PrefixStore(prefix, store)

    def gather(self, value: Any) -> list[Any]:
        """Each process's JSON value, the main one's first."""
        if self.size == 1:
            return [value]
        self._round += 1
        keys = [f"{self._round}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], json.dumps(value))
        self._wait_for(keys)
        values = [json.loads(self._store.get(key)) for key in keys]
        # The store may live in the main process, which must not end while another still reads.
        self._store.set(f"{keys[self.rank]}/read", "")
        if self.is_main:
            self._wait_for([f"{key}/read" for key in keys])
        return values

    def _wait_for(self, keys: list[str]) -> None:
        while not self._store.check(keys):  # The store's own `wait` is deaf to signals.
            time.sleep(POLL_SECONDS)

    def run(self, command: Sequence[str]) -> int:
        """The command's status; minus the signal, if one killed it. Raises `Interrupted` if it was asked to stop."""
        environment = dict(os.environ)
        if self.size > 1:  # A store of the run's own: the launcher's still has the addresses of the run before.
            port = self.gather(_free_port() if self.is_main else None)[0]
            environment |= {"MASTER_PORT": str(port), "TORCHELASTIC_USE_AGENT_STORE": "False"}
        stop = Stop()
        failed = f"{self._round}/failed"
        with stop.listening(), subprocess.Popen([*command, f"--swept-by={os.getpid()}"], env=environment) as child:
            told = False
            deadline = None
            while (status := child.poll()) is None:
                time.sleep(POLL_SECONDS)
                if stop.signum and not told:
                    child.terminate()
                    told = True
                if not (deadline or stop.signum) and self.size > 1 and self._store.check([failed]):
                    deadline = time.monotonic() + SECONDS_TO_FAIL
                if deadline and time.monotonic() > deadline:
                    child.kill()
                    status = ENDED
                    break
        signum = stop.signum or next((int(x) for x in SIGNALS if status in (128 + x, -x)), 0)
        if status and not signum and self.size > 1:
            self._store.set(failed, "")
        statuses, signums = zip(*self.gather([status, signum]), strict=True)
        if any(signums):
            raise Interrupted(max(signums))
        # Status 1 is also what a process ends with when another has failed.
        return max(statuses, key=lambda x: (x not in (0, ENDED), x != 1))


def program(script: str, words: Sequence[str]) -> list[str]:
    """What starts this program again, without its arguments. That may be a script which imports and alters a recipe."""
    if words and sys.orig_argv[-len(words) :] == list(words):
        return [sys.executable, *sys.orig_argv[1 : -len(words)]]
    return [sys.executable, script]


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]
