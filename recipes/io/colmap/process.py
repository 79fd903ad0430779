"""Running a job of `colmap_worker` in a process of its own."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from common.console import log, progress
from common.errors import UserError, needing
from recipes.io.text import text_of

SECONDS_BETWEEN_LOOKS = 0.25


def require_pycolmap(purpose: str) -> None:
    """Finds it without importing it."""
    with needing("colmap", purpose):
        if importlib.util.find_spec("pycolmap") is None:
            raise ModuleNotFoundError(name="pycolmap")


def ask_colmap(job: dict[str, Any], work: Path, purpose: str, advice: str) -> Any:
    """The worker's answer. `work` is a scratch folder; `purpose` and `advice` begin and end the message of a crash."""
    require_pycolmap(purpose)
    (work / "job.json").write_text(json.dumps(job))
    (work / "progress.jsonl").write_bytes(b"")
    command = [sys.executable, "-P", "-m", "recipes.io.colmap.worker", str(work), str(os.getpid())]
    # With TMPDIR, whatever it leaves in a crash is removed along with `work`.
    settings = {"PYTHONPATH": os.pathsep.join(str(Path(x).absolute()) for x in sys.path), "TMPDIR": str(work)}
    with (
        (work / "output.txt").open("wb") as output,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=os.environ | settings
        ) as worker,
    ):
        try:
            status = _wait(worker, work / "progress.jsonl")
        finally:
            worker.kill()
    if status == 0 and (work / "answer.json").is_file():
        return json.loads((work / "answer.json").read_bytes())
    raise UserError(f"{purpose} failed: {_cause(status, work / 'output.txt')}. {advice}")


def _wait(worker: subprocess.Popen, reports: Path) -> int:
    """Its exit status. Meanwhile each stage that it reports gets a line in the log, and a progress bar."""
    stage = None
    shown = 0
    unread = b""
    status = None
    with reports.open("rb") as file, ExitStack() as bar:
        while status is None:
            with suppress(subprocess.TimeoutExpired):
                status = worker.wait(SECONDS_BETWEEN_LOOKS)
            *lines, unread = (unread + file.read()).split(b"\n")
            for title, done, total in map(json.loads, lines):
                if title != stage:
                    bar.close()
                    log.info(f"{title}: {total:,}" + f", of which {done:,} are done" * bool(done) + ".")
                    stage = title
                    shown = done
                    advance = bar.enter_context(progress(title, total, done))
                for _ in range(shown, done):
                    advance()
                shown = max(shown, done)
    return status


def _cause(status: int, output: Path) -> str:
    if status >= 0:
        last = text_of(output.read_bytes()).strip().rpartition("\n")[2][:300]
        return f"COLMAP ended with status {status}" + (f" ({last})" if last else "")
    name = next((x.name for x in signal.Signals if x == -status), f"signal {-status}")
    return f"COLMAP was ended by {name}" + (", as happens when memory runs out" if name == "SIGKILL" else "")
