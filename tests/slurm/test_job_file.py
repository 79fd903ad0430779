"""accelerate_configs/slurm.sbatch on real Slurm daemons: `make test-slurm`."""

from pathlib import Path

import pytest

from benchmarks.kills import outcome
from benchmarks.processes import Job, free_port
from tests.helpers import ROOT, losses, steps

STARTER = ROOT / "recipes" / "starter.py"
ARGUMENTS = ["--spec=demo", "--set=steps=600", "--set=checkpoint_every=null", "--set=eval_every=null"]
ARGUMENTS += ["--set=threads=1"]
SLOW_AT_FIRST = "time.sleep(0.3 * ('SLURM_RESTART_COUNT' not in os.environ))"
# Under NCCL the survivor of a dead peer notices nothing. gloo would tell it, so here it sleeps.
KILLED_UNNOTICED = "state.step == 5 and (time.sleep(3600) if run.is_main else os.kill(os.getpid(), 9))"


@pytest.fixture
def submit(cluster):
    """Submits the starter, with one more line in each step. The job file loses only its request for GPUs."""
    Path("accelerate_configs").symlink_to(ROOT / "accelerate_configs")
    lines = Path("accelerate_configs/slurm.sbatch").read_text().splitlines(keepends=True)
    Path("job.sbatch").write_text("".join(x for x in lines if not x.startswith("#SBATCH --gpus")))

    def submit(line, *arguments, nodes=2, **variables):
        source = STARTER.read_text().replace("optimizer.zero_grad()", f"optimizer.zero_grad(); {line}")
        Path("recipe.py").write_text(f"import os, time\n{source}")
        command = ["sbatch", "--parsable", "--cpus-per-task=1", f"--nodes={nodes}", "job.sbatch"]
        command += [f"--main_process_port={free_port()}", "recipe.py", "--run=run", *ARGUMENTS, *arguments]
        return cluster.run(*command, **variables)

    return submit


def is_training():
    return (log := Path("run/metrics.jsonl")).exists() and log.read_text().count("\n") >= 2


def test_before_its_time_limit_a_job_saves_requeues_and_ends_as_an_unbroken_run(cluster, submit):
    job = submit(SLOW_AT_FIRST)
    cluster.wait_until(is_training)
    cluster.run("scontrol", "update", f"JobId={job}", "TimeLimit=3")  # Slurm looks at the limits twice a minute.
    cluster.wait_until(lambda: cluster.job(job)["JobState"] not in ("RUNNING", "COMPLETING"))
    assert cluster.job(job)["JobState"] == "PENDING"
    (saved,) = steps("run")
    assert saved == len(losses("run")) < 600

    cluster.run("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    ended = cluster.ended(job)
    assert (ended["JobState"], ended["ExitCode"], ended["Restarts"]) == ("COMPLETED", "0:0", "1")
    log = Path("run/train.log").read_text()
    assert f"Continuing from step {saved} " in log and log.count("2 processes") == 2
    with Job(STARTER, ["--run=unbroken", *ARGUMENTS], size=2) as unbroken:
        assert unbroken.wait() == [0, 0], unbroken.printed
    assert outcome(Path("run")) == outcome(Path("unbroken"))


@pytest.mark.parametrize("nodes", [2, 1])
def test_scancel_leaves_a_checkpoint_of_the_last_step_and_does_not_requeue(cluster, submit, nodes):
    job = submit(SLOW_AT_FIRST, nodes=nodes)
    cluster.wait_until(is_training)
    assert len(cluster.workers()) == nodes and not steps("run")
    cluster.run("scancel", job)
    ended = cluster.ended(job)
    assert (ended["JobState"], ended["Restarts"]) == ("CANCELLED", "0")
    assert steps("run") == [len(losses("run"))] and not cluster.workers()


def test_a_killed_rank_fails_the_job_and_frees_its_nodes(cluster, submit):
    job = submit(KILLED_UNNOTICED, TORCH_ELASTIC_SHUTDOWN_TIMEOUT="2")
    cluster.wait_until(lambda: Path("run/metrics.jsonl").exists())
    ended = cluster.ended(job, seconds=45)
    assert (ended["JobState"], ended["Restarts"]) == ("FAILED", "0") and ended["ExitCode"] != "0:0"
    assert "SIGKILL" in Path(f"slurm-{job}.out").read_text() and not cluster.workers()
