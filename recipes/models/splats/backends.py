"""The quickest rasteriser that works on a device."""

import os
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from common.console import log
from recipes.models.splats.formulas import Gaussians, Viewpoint

Rasteriser = Callable[[Gaussians, Viewpoint, Tensor, Tensor], Tensor]
"""As `plain.rasterise`, which on a GPU is slower than the CPU's kernels."""


@cache
def rasteriser_for(device: torch.device) -> Rasteriser:
    """Unless the device is the CPU, the log says which it is."""
    if device.type == "cpu":
        return on_the_cpu
    if device.type != "cuda":
        log.info(f"Splats are drawn on the CPU, as there are no kernels for {device.type}.")
    elif problem := gsplat_problem():
        log.warning(
            f"Splats are drawn on the CPU, as {problem}. For the GPU, pip install 'neural-3d-recipes[cuda]' and the "
            "CUDA toolkit of PyTorch's version, with nvcc on the PATH."
        )
    else:
        log.info("Splats are drawn by gsplat.")
        return import_module("recipes.models.splats.cuda").rasterise
    return on_the_cpu


def on_the_cpu(splats: Gaussians, view: Viewpoint, fade: Tensor, probe: Tensor) -> Tensor:
    """The image and the gradients go back to the splats' device."""
    from recipes.models.splats.cpu.rasteriser import rasterise

    return rasterise(Gaussians(*(x.cpu() for x in splats)), view, fade.cpu(), probe.cpu()).to(fade.device)


def gsplat_problem() -> str | None:
    """Load its kernels, which the first time takes minutes to compile them. Returns why that failed, if it did."""
    from torch.utils.cpp_extension import get_default_build_root

    builds = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root())
    try:
        with FileLock(builds / "gsplat.lock"):  # It deletes PyTorch's lock, and a build that another process has begun.
            kernels = import_module("gsplat.cuda._backend")._C
    except (ImportError, OSError, RuntimeError) as error:
        return f"gsplat did not load ({str(error).splitlines()[0][:200]})"
    return None if kernels else "gsplat found no nvcc to compile its kernels with"
