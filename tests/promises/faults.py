"""Troubles to set up in a recipe's own process before it starts. The last argument is that process's rank."""

import os
import resource
import signal

import accelerate.accelerator
import psutil
import torch
from accelerate import Accelerator

from common.batches import MicroBatch, MicroBatches
from common.checkpointer import Checkpointer


def _around(kind, name, replacement):
    original = getattr(kind, name)
    setattr(kind, name, lambda *args, **keywords: replacement(lambda: original(*args, **keywords), *args))


def cap_memory(megabytes, rank=None):
    limit = psutil.Process().memory_info().vms + (megabytes << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def cap_memory_in_the_loop(megabytes, rank):
    _around(MicroBatches, "__init__", lambda proceed, *_: cap_memory(megabytes) or proceed())


def hungry_items(ranks, room, rank):
    """On these ranks, memory is capped, and after a backward pass each item needs so much that only `room` fit."""

    def record(proceed, batch):
        torch.empty(int(len(batch.indices) * (8 << 30) / (room + 0.5)), dtype=torch.uint8)
        return proceed()

    if rank in ranks:
        cap_memory(8 << 10)
        _around(MicroBatch, "record", record)


def cap_files_at_once(size, rank):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def cap_files(size, step, rank):
    """After this step, no file can grow beyond `size`."""

    def save(proceed, checkpointer):
        if checkpointer.state.step == step + 1:
            cap_files_at_once(size, rank)
        return proceed()

    _around(Checkpointer, "save_if_due", save)


def signal_at(signum, ranks, method, count, rank):
    """These ranks get a signal as they call a method of `MicroBatches` or `Checkpointer` for the count-th time."""
    calls = []

    def signalled(proceed, *_):
        calls.append(None)
        if len(calls) == count and rank in ranks:
            os.kill(os.getpid(), signum)
        return proceed()

    _around(MicroBatches if hasattr(MicroBatches, method) else Checkpointer, method, signalled)


def spoil(what, step, rank):
    """On the last rank, the `loss` or a `gradient` of this step is not finite."""
    share = MicroBatches.__call__

    def spoilt(micro_batches, *args, **keywords):
        for batch in share(micro_batches, *args, **keywords):
            if batch.state.step + 1 == step and micro_batches.accelerator.is_last_process:
                if what == "loss":
                    batch.record(loss=torch.inf)
                else:
                    for parameter in micro_batches.accelerator._models[0].parameters():
                        hooks.append(parameter.register_hook(lambda x: None if x is None else x * torch.nan))
            yield batch
        while hooks:
            hooks.pop().remove()

    MicroBatches.__call__, hooks = spoilt, []


def bf16(rank):
    os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16"


def compiled(rank):
    """With the backend that only traces, as the others take minutes. Says so once something has been traced."""
    os.environ["ACCELERATE_DYNAMO_BACKEND"] = "EAGER"
    torch._dynamo.on_compile_end(lambda _: print("frames compiled", flush=True))


def scaled(scale, rank):
    """fp16's loss scaling, which Accelerate leaves off on a CPU. The arithmetic stays float32, so as to compare it."""

    def build(proceed, accelerator):
        proceed()
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", scale, growth_interval=5)

    os.environ["ACCELERATE_MIXED_PRECISION"] = "fp16"
    _around(Accelerator, "__init__", build)
    _around(
        accelerate.accelerator, "get_mixed_precision_context_manager", lambda *_: torch.autocast("cpu", enabled=False)
    )


def overflow(rank):
    scaled(1024.0, rank)
    spoil("gradient", 2, rank)


def out_of_memory_at(count, rank):
    calls = []

    def record(proceed, _):
        calls.append(None)
        if len(calls) == count:
            raise MemoryError
        return proceed()

    _around(MicroBatch, "record", record)
