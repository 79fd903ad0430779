"""Real processes of a recipe that start in a fraction of a second, being forked from one that has the libraries."""

import multiprocessing
import os
import runpy
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

import torch

LIBRARIES = [
    *(f"recipes.{name}" for name in ("deepsdf", "metasdf", "nerf", "sceneflow")),
    *("torch._dynamo", "torch.utils.tensorboard", "matplotlib.figure", "matplotlib.backends.backend_agg", "jinja2"),
    *("scipy.spatial", "scipy.ndimage", "skimage.measure", "skimage.metrics", "trimesh"),
]
PATIENCE = 240
"""Seconds after which processes are taken to hang."""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Job:
    """A command on one or more processes, set up as a launcher would. No launcher ends the rest when one fails."""

    def __init__(
        self, script: Path | str, arguments: Sequence[str], size: int = 1, before: Callable[[int], object] | None = None
    ) -> None:
        """Each process first calls `before` with its rank."""
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(LIBRARIES)
        self._output = tempfile.NamedTemporaryFile("r", errors="replace")  # noqa: SIM115
        command = [str(script), *arguments]
        port = free_port()
        self.processes = [
            context.Process(target=_run, args=(command, rank, size, port, self._output.name, before))
            for rank in range(size)
        ]
        for process in self.processes:
            process.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.kill()
            process.join()
        self._output.close()

    def wait(self, seconds: float | None = None) -> list[int | None]:
        """Each exit status. Given `seconds`, that of a process that is still running then is None."""
        deadline = time.monotonic() + (PATIENCE if seconds is None else seconds)
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        statuses = [process.exitcode for process in self.processes]
        if seconds is None and None in statuses:
            raise TimeoutError(f"The job hangs. It printed:\n{self.printed}")
        return statuses

    @property
    def printed(self) -> str:
        self._output.seek(0)
        return self._output.read()


def _run(
    command: list[str], rank: int, size: int, port: int, output: str, before: Callable[[int], object] | None
) -> None:
    with Path(output).open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    # It has one core, as if the others were taken, so it starts no workers of its own.
    os.environ.update(OMP_NUM_THREADS="1", LOCAL_WORLD_SIZE=str(os.cpu_count()))
    if size > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.set_num_threads(1)
    sys.argv = command
    if before:
        before(rank)
    runpy.run_path(command[0], run_name="__main__")
