"""Making Accelerate behave alike on a laptop and a cluster."""

import os
from datetime import timedelta
from typing import Any

import psutil
import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.utils import DynamoBackend
from torch import nn


def cores_per_process() -> int:
    """This process's share of the cores that it may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def set_threads(threads: int | None) -> None:
    """`accelerate launch` sets OMP_NUM_THREADS=1 unasked, so under it that value is no choice of the user's."""
    asked = os.environ.get("OMP_NUM_THREADS")
    launched = "ACCELERATE_DYNAMO_BACKEND" in os.environ
    if threads or not asked or (launched and asked == "1"):
        torch.set_num_threads(threads or cores_per_process())


def accelerator_options() -> dict[str, Any]:
    """Arguments for `Accelerator`."""
    # It would make `accelerator.backward` divide losses that are already weighted by their share.
    os.environ.pop("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", None)
    torch.backends.cudnn.allow_tf32 = False  # Or convolutions in float32 would keep 10 bits on a GPU, and 23 on a CPU.
    # Without `cpu`, several processes on a machine with no GPU would each believe that they are alone.
    cpu = not torch.accelerator.is_available() or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    # Processes wait for each other while shapes are prepared or scored, which can take hours.
    patience = InitProcessGroupKwargs(backend=None, timeout=timedelta(hours=6))
    return {"cpu": cpu, "kwargs_handlers": [patience]}


def emulates_bf16(device: torch.device) -> bool:
    """Whether it is a processor without instructions for bf16, on which that is many times slower than float32."""
    has = torch.cpu.get_capabilities()
    return device.type == "cpu" and not any(has[name] for name in has if name.endswith("bf16"))


def compile_if_asked(accelerator: Accelerator, module: nn.Module) -> None:
    """Obey `accelerate launch --dynamo_backend`. It is done in place, so the names of the weights stay."""
    if (plugin := accelerator.state.dynamo_plugin).backend != DynamoBackend.NO:
        module.compile(**plugin.to_kwargs() | {"backend": plugin.backend.value.lower()})
