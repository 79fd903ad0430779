"""How often a step would wait for a GPU."""

import pytest
import torch

from benchmarks import launches
from benchmarks.pretend_gpu import GPU, PretendGpu

WAITS = {
    "deepsdf fast": 2,
    "metasdf fast": 1,
    "nerf fast": 4,
    "nerf paper": 1,
    "splats fast": 3,
    "splats paper": 2,
    "sceneflow simulated": 1,
    "sceneflow fast": 26,
}


def test_it_counts_what_is_known_to_wait_and_refuses_mixed_devices():
    gpu = PretendGpu()
    with gpu.installed():
        x = torch.ones(4, 2).to(GPU, non_blocking=True)
        (2 * x + 1).view(-1).sum()
        torch.ones(3).exp()
        assert (gpu.operations, gpu.waits.total()) == (4, 0)
        for wait in (x.tolist, x.cpu, x.nonzero, lambda: x[x > 0], lambda: x.new_tensor([1]), x.sum().item):
            gpu.waits.clear()
            wait()
            assert gpu.waits.total() == 1
        with pytest.raises(RuntimeError, match="both"):
            x + torch.ones(2)


@pytest.mark.slow
@pytest.mark.parametrize("name", launches.STEPS)
def test_no_step_has_more_waits_than_the_docs_give(name):
    assert 1 <= launches.count(name)[1].total() <= WAITS[name]
