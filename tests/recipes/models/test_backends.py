"""Which rasteriser a GPU gets."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from benchmarks.pretend_gpu import GPU, PretendGpu
from recipes.models.splats import backends, cuda
from tests.recipes.models.test_rasterisers import PINHOLE, model_of, scattered

BUILDING = """
import pathlib, time
mark = pathlib.Path("building")
mark.touch(exist_ok=False)
time.sleep(2)
mark.unlink()
_C = object()
"""


@pytest.fixture(autouse=True)
def afresh(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "builds"))
    backends.rasteriser_for.cache_clear()
    yield
    backends.rasteriser_for.cache_clear()


@pytest.mark.parametrize(
    ("backend", "told"), [(None, "did not load"), (SimpleNamespace(_C=None), "no nvcc"), (SimpleNamespace(_C=1), None)]
)
def test_gsplat_is_taken_only_if_its_kernels_load_and_the_log_says_so(monkeypatch, backend, told):
    lines = []
    monkeypatch.setitem(sys.modules, "gsplat.cuda._backend", backend)
    monkeypatch.setattr(backends, "log", SimpleNamespace(info=lines.append, warning=lines.append))
    assert backends.rasteriser_for(GPU) is (backends.on_the_cpu if told else cuda.rasterise)
    assert (told in lines[0] and "[cuda]" in lines[0]) if told else "by gsplat" in lines[0]


def test_without_gsplat_a_gpu_gets_the_cpus_image_and_gradients(monkeypatch):
    monkeypatch.setattr(backends, "gsplat_problem", lambda: "there is none")
    expected = model_of(scattered(60, 1, seed=0))
    expected(PINHOLE).color.square().sum().backward()
    with PretendGpu().installed():
        leaves = [x.detach().to(GPU).requires_grad_() for x in expected.gaussians]
        fade, probe = torch.ones(60, device=GPU), torch.zeros(3, 60, device=GPU)
        rasterise = backends.rasteriser_for(GPU)
        image = rasterise(type(expected.gaussians)(*leaves), expected.viewpoint(PINHOLE, 0.5), fade, probe)
        assert image.is_cuda
    image[:3].square().sum().backward()
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(leaves, expected.gaussians, strict=True))


@pytest.mark.slow
def test_processes_take_turns_at_compiling(tmp_path):
    (folder := tmp_path / "gsplat" / "cuda").mkdir(parents=True)
    (folder.parent / "__init__.py").touch()
    (folder / "_backend.py").write_text(BUILDING)
    code = "from recipes.models.splats.backends import gsplat_problem; assert gsplat_problem() is None"
    processes = [subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path) for _ in range(3)]
    assert [x.wait() for x in processes] == [0] * 3
