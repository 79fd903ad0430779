"""Whatever goes wrong is told in a message, and leaves the last good checkpoint usable."""

import json
import shlex
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import assert_identical, contents, losses, rows, steps, weights
from tests.promises import faults
from tests.promises.cases import wait_for_step


def test_a_damaged_checkpoint_is_passed_over(case):
    case.call()
    expected = weights("run")
    for name, kept in (("model.safetensors", 200), ("optimizer.safetensors", None), ("state.json", 0)):
        file = Path("run/checkpoints/step-12", name)
        file.unlink() if kept is None else file.write_bytes(file.read_bytes()[:kept])
        assert "damaged checkpoint step-12" in case.call()
        assert_identical(weights("run"), expected)
        assert [row["step"] for row in rows("run")] == list(range(1, 13))


def test_damaged_logs_never_stop_a_run(case):
    case.call(steps=8)
    Path("run/metrics.jsonl").write_bytes(Path("run/metrics.jsonl").read_bytes()[:-20] + b"\xff\n[]\n")
    for file in [Path("run/train.log"), Path("run/spec.json"), *Path("run/tensorboard").glob("events*")]:
        file.write_bytes(b"\xff\x00" * 50)
    case.call()
    assert [row["step"] for row in rows("run")] == [*range(1, 8), *range(9, 13)]


@pytest.mark.slow
def test_a_checkpoint_that_cannot_be_written_stops_all_processes_and_spoils_nothing(case):
    case.call(run="unbroken")
    size = Path("unbroken/checkpoints/step-4/optimizer.safetensors").stat().st_size - 1
    with case.start(processes=2, before=partial(faults.cap_files, size, 7)) as job:
        assert job.wait() == [2, 1] and "Traceback" not in job.printed
        assert "File too large" in job.printed and "another process has ended" in job.printed
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-4"]
    case.call()
    np.testing.assert_allclose(losses("run"), losses("unbroken"), rtol=1e-4)


@pytest.mark.slow
def test_a_full_disk_gives_one_message(one):
    mount = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    Path("disk").mkdir()
    if not shutil.which("unshare") or subprocess.run([*mount, "mount -t tmpfs disk disk"], check=False).returncode:
        pytest.skip("this system lets no user mount a small disk")
    one.call(run="unbroken", steps=24)
    one.call(steps=4)
    train = shlex.join([sys.executable, one.recipe.__file__, *one.arguments(run="disk/run", steps=24)])
    fill = "mount -t tmpfs -o size=16m disk disk && cp -r run disk && cat /dev/zero > disk/filler 2> /dev/null"
    script = f"{fill}; truncate -s -20K disk/filler; {train}; status=$?; cp -r disk/run rescued; exit $status"
    ended = subprocess.run([*mount, script], capture_output=True, text=True, check=False)
    assert ended.returncode == 2 and ended.stderr.count("\n") == 1 and "No space left" in ended.stderr, ended.stderr
    one.call(run="rescued", steps=24)
    assert_identical(weights("rescued"), weights("unbroken"))


@pytest.mark.parametrize(("victim", "saved"), [(0, 4), (1, 6)])
def test_when_a_process_dies_the_other_says_so_and_ends(case, victim, saved):
    with case.start(processes=2, before=partial(faults.signal_at, signal.SIGKILL, [victim], "_conclude", 7)) as job:
        assert sorted(job.wait()) == [-signal.SIGKILL, 1]
        assert "another process has ended" in job.printed and "Traceback" not in job.printed
    assert f"Continuing from step {saved} " in case.call(steps=7)


@pytest.mark.parametrize(("what", "cause"), [("loss", "the loss is inf"), ("gradient", "a gradient is not finite")])
def test_a_value_that_is_not_finite_on_one_process_stops_all_before_it_reaches_the_weights(case, what, cause):
    with case.start(processes=2, before=partial(faults.spoil, what, 7)) as job:
        assert job.wait() == [2, 2] and f"after step 6: {cause} (step-4 is the last" in job.printed
    assert steps("run") == [4] and np.isfinite(losses("run")).all()


def test_a_live_run_is_not_launched_twice(case):
    with case.start(steps=10**6) as job:
        wait_for_step(1)
        assert "in use by another launch" in case.refusal()
        assert job.wait(0) == [None]


def test_a_newer_format_is_refused_not_passed_over(case):
    case.call(steps=5)
    state = Path("run/checkpoints/step-5/state.json")
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 99}))
    before = contents("run/checkpoints")
    assert "step-5 has format version 99" in case.refusal()
    assert contents("run/checkpoints") == before
