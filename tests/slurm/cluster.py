"""A Slurm cluster of two nodes on this machine, with its own daemons, key, ports and folder."""

import getpass
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.helpers import ROOT

PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "scancel", "scontrol", "sinfo")
NODES = ("first", "second")
# With proctrack/pgid a signal reaches a task and not the launcher's workers, which have sessions of their own.
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
MailProg=/bin/true
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=first NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=1
NodeName=second NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=1
PartitionName=all Nodes=first,second Default=YES State=UP
"""


def missing_programs():
    return [name for name in PROGRAMS if not shutil.which(name, path=PATH)]


def free_ports(count):
    with ExitStack() as servers:
        return [servers.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Cluster:
    def __init__(self, folder):
        self.folder, self.daemons, self.processes = folder, [], set()
        # Nothing may lead these commands to a cluster that the machine belongs to.
        own = {key: x for key, x in os.environ.items() if not key.startswith(("SLURM", "SBATCH", "SCANCEL", "SRUN"))}
        self.environment = own | {"PATH": PATH, "PYTHONPATH": str(ROOT), "SLURM_CONF": str(folder / "slurm.conf")}
        self.environment |= {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}

    def start(self):
        folder, host = self.folder, socket.gethostname().split(".")[0]
        config = CONFIG.format(folder=folder, host=host, user=getpass.getuser(), ports=free_ports(3))
        (folder / "slurm.conf").write_text(config)
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
        self._daemon("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        self.wait_until((folder / "munge.socket").exists)
        self._daemon("slurmctld", "-D")
        for node in NODES:
            self._daemon("slurmd", "-D", "-N", node)
        self.wait_until(self.is_idle)

    def stop(self):
        """Ends the daemons, and what is left of their jobs."""
        self._note_processes()
        for process in self.processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for daemon in self.daemons:
            daemon.kill()
            daemon.wait()

    def run(self, *command, **variables):
        environment = self.environment | variables
        done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr + self._logs()
        return done.stdout.strip()

    def job(self, number):
        """The fields of `scontrol show job`."""
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", number)))

    def ended(self, number, seconds=120):
        """The same, once it has left the queue and the nodes."""
        self.wait_until(lambda: self.job(number)["JobState"] not in ("PENDING", "RUNNING", "COMPLETING"), seconds)
        self.wait_until(self.is_idle)
        return self.job(number)

    def is_idle(self):
        return self.run("sinfo", "--noheader", "--Node", "--format=%t").split() == ["idle"] * len(NODES)

    def workers(self):
        """The training processes that are alive."""
        found = []
        for process in self.processes:
            with suppress(psutil.Error):
                found += [process] * (process.is_running() and "LOCAL_RANK" in process.environ())
        return found

    def wait_until(self, condition, seconds=120):
        deadline = time.monotonic() + seconds
        while self._note_processes() or not condition():
            assert time.monotonic() < deadline and all(x.poll() is None for x in self.daemons), self._logs()
            time.sleep(0.3)

    def _daemon(self, *command):
        with (self.folder / "daemons.log").open("a") as log:
            self.daemons.append(subprocess.Popen(command, env=self.environment, stdout=log, stderr=log))

    def _note_processes(self):
        """A step's daemon leaves its parent, so it is known by this cluster's own configuration in its environment."""
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("SLURM_CONF") == self.environment["SLURM_CONF"]:
                    self.processes.add(process)

    def _logs(self):
        files = [self.folder / "daemons.log", *Path().glob("slurm-*.out")]
        return "".join(f"\n{file}:\n{file.read_text()[-3000:]}" for file in files)
