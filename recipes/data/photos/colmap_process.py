"""Running a job of `colmap_worker` in a process of its own."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from common.errors import UserError, needing


def require_pycolmap(purpose: str) -> None:
    """Finds it without importing it."""
    with needing("colmap", purpose):
        if importlib.util.find_spec("pycolmap") is None:
            raise ModuleNotFoundError(name="pycolmap")


def ask_colmap(job: dict[str, Any], work: Path, purpose: str, advice: str) -> Any:
    """The worker's answer. `work` is a scratch folder; `purpose` and `advice` begin and end the message of a crash."""
    require_pycolmap(purpose)
    (work / "job.json").write_text(json.dumps(job))
    command = [sys.executable, "-P", "-m", "recipes.data.photos.colmap_worker", str(work)]
    # With TMPDIR, whatever it leaves in a crash is removed along with `work`.
    settings = {"PYTHONPATH": os.pathsep.join(str(Path(x).absolute()) for x in sys.path), "TMPDIR": str(work)}
    with (
        (work / "output.txt").open("wb") as output,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=os.environ | settings
        ) as worker,
    ):
        try:
            status = worker.wait()
        finally:
            worker.kill()
    if status == 0 and (work / "answer.json").is_file():
        return json.loads((work / "answer.json").read_bytes())
    raise UserError(f"{purpose} failed: {_cause(status, work / 'output.txt')}. {advice}")


def _cause(status: int, output: Path) -> str:
    if status >= 0:
        last = output.read_text(errors="replace").strip().rpartition("\n")[2][:300]
        return f"COLMAP ended with status {status}" + (f" ({last})" if last else "")
    name = next((x.name for x in signal.Signals if x == -status), f"signal {-status}")
    return f"COLMAP was ended by {name}" + (", as happens when memory runs out" if name == "SIGKILL" else "")
