"""For each recipe's training step on a GPU: the operations that it launches, and how often the host waits.

    python -m benchmarks.launches [NAME]...

It needs no GPU. Each of these is one operation: an operator of PyTorch other than a view, a copy between host and
device, and a kernel of gsplat.
"""

import contextlib
import io
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from importlib import import_module
from unittest import mock

import joblib

from benchmarks.gsplat_reference import gsplat_on_the_cpu
from benchmarks.pretend_gpu import PretendGpu
from common.buffers import FIRST_STEPS
from common.checkpointer import Checkpointer
from recipes.models.splats import backends

SHAPES = "generated_shapes=3 prepared_samples=2000 test_share=0"
VIEWS = "generated_views=4 max_image_side=24"
SPLATS = f"{VIEWS} steps=20 splats.sketch_steps=5 splats.budget=100"
STEPS = {
    "deepsdf fast": f"{SHAPES} samples_per_shape=64",
    "metasdf fast": f"{SHAPES} val_share=0 pretrain=null encoder.voxels=16 queries=64",
    "nerf fast": f"{VIEWS} batch_size=64",
    "nerf paper": f"{VIEWS} batch_size=16",
    "splats fast": SPLATS,
    "splats paper": SPLATS,
    "sceneflow simulated": "simulated.streets=1 simulated.held_out=1 simulated.sensors=[beams16]",
    "sceneflow fast": "generated_pairs=2 val_share=0 points=128",
}
"""By recipe and spec, settings that make the tensors small and leave the operations as they are."""


class Counted(BaseException):
    """Ends the run."""


def count(name: str) -> tuple[int, Counter[str]]:
    """The operations of one step after the first few, and its waits by the functions that they are in."""
    recipe, spec = name.split()
    gpu = PretendGpu()
    save_if_due = Checkpointer.save_if_due

    def end_of_step(checkpointer: Checkpointer) -> None:
        save_if_due(checkpointer)
        if checkpointer.state.step > FIRST_STEPS + 1:
            raise Counted
        gpu.operations = 0
        gpu.waits.clear()

    settings = [f"--set={setting}" for setting in f"{STEPS[name]} eval_every=null threads=1 device=cpu".split()]
    with (
        tempfile.TemporaryDirectory() as run,
        mock.patch.object(Checkpointer, "save_if_due", end_of_step),
        mock.patch.object(backends, "gsplat_problem", lambda: None),
        mock.patch("recipes.sceneflow.STEPS_AHEAD", 0),  # Other threads do not know of this GPU.
        joblib.parallel_config(backend="sequential"),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.suppress(Counted),
        gsplat_on_the_cpu(gpu.kernel),
        gpu.installed(),
    ):
        import_module(f"recipes.{recipe}").main(["--spec", spec, "--run", run, *settings])
    backends.rasteriser_for.cache_clear()
    return gpu.operations, gpu.waits


def main(names: Sequence[str] = ()) -> None:
    print("| Step | Operations | Waits | Where |\n|---|---|---|---|")
    for name in names or STEPS:
        operations, waits = count(name)
        places = ", ".join(f"{place} {number}" for place, number in waits.most_common())
        print(f"| `{name}` | {operations:,} | {waits.total()} | {places} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
