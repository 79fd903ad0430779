"""The same result however a batch is cut."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.processes import free_port
from tests.helpers import ROOT, launch, losses, results, rows
from tests.promises import faults


def assert_same(run, reference):
    np.testing.assert_allclose(losses(run), losses(reference), rtol=1e-4)
    assert results(run)["items"].keys() == results(reference)["items"].keys()
    assert results(run)["metrics"] == pytest.approx(results(reference)["metrics"], rel=1e-3, abs=1e-4)
    for ours, theirs in zip(rows(run), rows(reference), strict=True):
        timeless = {name: value for name, value in theirs.items() if "seconds" not in name}
        assert {name: ours[name] for name in timeless} == pytest.approx(timeless, rel=1e-3, abs=1e-4)


def test_uneven_shares_and_accumulation_change_neither_losses_nor_scores(model):
    model.call(run="whole", steps=20, **model.scored)
    model.call(run="parts", steps=20, gradient_accumulation_steps=3, **model.scored)
    assert_same("parts", "whole")
    assert "2 processes" in model.finish(processes=2, steps=20, gradient_accumulation_steps=2, **model.scored)
    assert_same("run", "whole")


@pytest.mark.slow
def test_nor_do_more_processes_than_items(model):
    model.call(run="whole", steps=20, batch_size=2, **model.scored)
    assert "3 processes" in model.finish(processes=3, steps=20, batch_size=2, **model.scored)
    assert_same("run", "whole")


@pytest.mark.slow
def test_nor_do_two_nodes(case):
    case.call(run="whole", steps=20)
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--config_file"]
    launcher += [
        ROOT / "accelerate_configs" / "several_nodes.yaml",
        "--num_processes=2",
        f"--main_process_port={free_port()}",
    ]
    commands = (
        [*launcher, f"--machine_rank={rank}", case.recipe.__file__, *case.arguments(steps=20)] for rank in (0, 1)
    )
    nodes = [
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) for command in commands
    ]
    try:
        printed = "".join(node.communicate(timeout=240)[0] for node in nodes)
    finally:
        for node in nodes:
            node.terminate()
    assert [node.returncode for node in nodes] == [0, 0] and "2 processes" in printed, printed
    assert_same("run", "whole")


LISTING_THREADS = """
import pathlib, runpy, sys
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
print("threads:", *(x.read_text().strip() for x in pathlib.Path("/proc/self/task").glob("*/comm")))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_no_thread_of_the_process_group_outlives_the_command(case):
    """One that wants the GIL while Python exits aborts the process, after all work is done."""
    Path("watch.py").write_text(LISTING_THREADS)
    printed = launch(SimpleNamespace(__file__="watch.py"), case.recipe.__file__, *case.arguments(steps=2))
    lines = [line for line in printed.splitlines() if "threads:" in line]
    assert lines and not any("gloo" in line for line in lines), printed


def test_a_run_goes_from_one_process_to_two_and_back(case):
    case.call(run="whole")
    case.call(steps=3)
    case.finish(processes=2, steps=9)
    case.call()
    np.testing.assert_allclose(losses("run"), losses("whole"), rtol=1e-4)


@pytest.mark.each_recipe
def test_another_seed_gives_another_run(case):
    case.call(run="a", steps=4)
    case.call(run="b", steps=4, seed=1)
    assert not np.allclose(losses("a"), losses("b"), rtol=1e-2)


def test_one_process_out_of_memory_only_cuts_its_share_finer(case):
    case.call(run="whole")
    printed = case.finish(processes=2, before=partial(faults.hungry_items, [1], 1))
    assert "Out of memory on process 1" in printed and "on process 0" not in printed
    assert_same("run", "whole")


def test_an_item_that_does_not_fit_names_the_key_to_lower(case):
    with case.start(processes=2, before=partial(faults.hungry_items, [1], 0)) as job:
        assert job.wait() == [1, 2] and "Traceback" not in job.printed
        key = job.printed.split("on a single item. Lower ")[1].split()[0].rstrip(".")
    assert f"\n  {key} = " in case.call("--help")
