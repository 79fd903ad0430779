"""Making Accelerate behave alike on a laptop and a cluster."""

import os
import sys
from datetime import timedelta
from importlib import import_module
from typing import Any

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.utils import DynamoBackend, TorchDynamoPlugin, parse_flag_from_env
from torch import nn

from common.console import log
from common.errors import UserError
from common.spec import RunSpec
from common.workers import cores_per_process

LONG_WAIT = timedelta(hours=6)
"""Processes wait for each other while shapes are prepared or scored, which can take hours."""
SHARDING = {"DEEPSPEED": "DeepSpeed", "FSDP": "FSDP", "MEGATRON_LM": "Megatron-LM"}


def set_threads(threads: int | None, most: int | None = None) -> None:
    """Unless the user has chosen a number, this process's cores, but at `most` so many.

    `accelerate launch` sets OMP_NUM_THREADS=1 unasked, so under it that value is no choice of the user's.
    """
    asked = os.environ.get("OMP_NUM_THREADS")
    launched = "ACCELERATE_DYNAMO_BACKEND" in os.environ
    if threads or not asked or (launched and asked == "1"):
        torch.set_num_threads(threads or min(cores_per_process(), most or sys.maxsize))


def accelerator_options(spec: RunSpec | None = None) -> dict[str, Any]:
    """Arguments for `Accelerator`."""
    for switch, name in SHARDING.items():
        if parse_flag_from_env(f"ACCELERATE_USE_{switch}"):
            raise UserError(
                f"Accelerate is set up for {name}, and the recipes need the whole model on each process. Launch with "
                "--config_file and a file from accelerate_configs, or answer no to it in `accelerate config`."
            )
    # The spec has taken it over. `accelerator.backward` would divide losses that are already weighted by their share.
    os.environ.pop("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", None)
    keep_float32()
    # Imported only after the process group exists, as by an optimiser, its default arguments would hold that for ever.
    import_module("torch.distributed.nn")
    return {
        # Without `cpu`, several processes on a machine with no GPU would each believe that they are alone.
        "cpu": _uses_cpu(spec.device if spec else "auto"),
        # `prepare` would compile whole models. `compile_if_asked` obeys the launcher instead.
        **({"dynamo_backend": "no"} if spec else {}),
        "kwargs_handlers": [InitProcessGroupKwargs(backend=None, timeout=LONG_WAIT)],
    }


def keep_float32() -> None:
    """TF32 keeps 10 bits of a product on a GPU, where a CPU keeps 23. cuDNN turns it on, and Accelerate to compile."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


def _uses_cpu(asked: str) -> bool:
    found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    kind = found.type if found and not parse_flag_from_env("ACCELERATE_USE_CPU") else "cpu"
    if asked not in ("auto", "cpu", kind):
        raise UserError(f"device is {asked}, and this launch has only {kind}. Run it with --set device=auto.")
    if asked == "auto" and kind == "mps":
        log.info("Using the CPU. --set device=mps tries this Mac's GPU.")
        return True
    return "cpu" in (asked, kind)


def set_timeout(accelerator: Accelerator, timeout: timedelta) -> None:
    """How long a process waits for the others from now on. Under NCCL, it is then aborted without a checkpoint."""
    if accelerator.num_processes > 1 and (group := torch.distributed.group.WORLD):
        group.set_timeout(timeout)


def announce(accelerator: Accelerator, last_step: int, batch_size: int) -> None:
    """Say what training runs on, and what is wasteful about that."""
    processes = f"{accelerator.num_processes} process{'es' * (accelerator.num_processes > 1)}"
    log.info(f"Training to step {last_step} on {accelerator.device.type}, {processes}.")
    if batch_size < accelerator.num_processes:
        log.info(f"batch_size is the whole batch, so with {batch_size} some of the {processes} are idle.")
    if accelerator.mixed_precision == "bf16" and emulates_bf16(accelerator.device):
        log.info("This processor has no bf16 instructions, so --mixed_precision no is much faster.")


def emulates_bf16(device: torch.device) -> bool:
    """Whether it is a processor without instructions for bf16, on which that is many times slower than float32."""
    has = torch.cpu.get_capabilities()
    return device.type == "cpu" and not any(has[name] for name in has if name.endswith("bf16"))


def compile_if_asked(accelerator: Accelerator, module: nn.Module) -> None:
    """Obey `accelerate launch --dynamo_backend`. It is done in place, so the names of the weights stay."""
    for plugin in (accelerator.state.dynamo_plugin, TorchDynamoPlugin()):
        if plugin.backend != DynamoBackend.NO:
            if plugin is accelerator.state.dynamo_plugin:
                keep_float32()
            return module.compile(**plugin.to_kwargs() | {"backend": plugin.backend.value.lower()})
