import tempfile
from pathlib import Path

import pytest

from tests.slurm.cluster import Cluster, missing_programs


@pytest.fixture
def cluster():
    if missing := missing_programs():
        pytest.skip(f"Slurm is not installed (no {missing[0]}). Debian has it as slurmctld slurmd slurm-client munge.")
    with tempfile.TemporaryDirectory(prefix="slurm-") as name:  # A socket's path must be short.
        Path(name).chmod(0o711)  # munged insists that everyone can reach its socket.
        cluster = Cluster(Path(name))
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()
