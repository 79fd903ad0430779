"""Runs a recipe as it is, but only up to a step, and notes whether it draws from global generators.

python -m common.check.probe STEP RECIPE.py ARGUMENT...
"""

import random
import runpy
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from common import cli, draws
from common.checkpointer import Checkpointer
from common.stopping import Interrupted

MIN_BATCH = 3
"""A smaller batch could not be split unevenly."""
DREW = "note: a micro-batch drew from "


def generator_states() -> dict[str, Any]:
    state: Any = np.random.get_state()
    return {
        "torch's generator": torch.get_rng_state().numpy().tobytes(),
        "np.random": (state[1].tobytes(), state[2]),
        "random": random.getstate(),
    }


def main() -> None:
    last_step, sys.argv = int(sys.argv[1]), sys.argv[2:]
    parse, end_step, seed = cli.parse, Checkpointer._end_step, draws.seed_global_generators
    seeded: dict[str, Any] = {}

    def parse_with_a_batch(*args: Any, **kwargs: Any) -> Any:
        arguments, spec = parse(*args, **kwargs)
        spec.batch_size = max(MIN_BATCH, spec.batch_size)
        return arguments, spec

    def end_step_or_run(checkpointer: Checkpointer) -> None:
        end_step(checkpointer)
        if checkpointer.state.step >= last_step or checkpointer.state.finished:
            raise Interrupted(0, agreed=True)

    def seed_and_look(device: torch.device, *labels: int | str) -> None:
        for name, state in generator_states().items():
            if seeded.pop(name, state) != state:
                print(f"{DREW}{name}", flush=True)
        seed(device, *labels)
        seeded.update(generator_states() if isinstance(labels[-1], int) else {})  # Its label is its first position.

    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    with (
        mock.patch.object(cli, "parse", parse_with_a_batch),
        mock.patch.object(Checkpointer, "_end_step", end_step_or_run),
        mock.patch.object(draws, "seed_global_generators", seed_and_look),
    ):
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
