"""The smallest recipe, to copy for a new method: a network learns the signed distance of a torus.

accelerate launch recipes/starter.py --spec demo
accelerate launch recipes/starter.py predict --run runs/starter/demo --output torus.ply
python -m common.check recipes/starter.py --spec demo
"""

from collections.abc import Sequence
from pathlib import Path

import common.threads  # noqa: F401  Before torch: keeps its threads from spinning on a busy machine.

# isort: split
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from common import cli
from common.batches import MicroBatches, retry_on_out_of_memory
from common.checkpointer import Checkpointer
from common.devices import accelerator_options, compile_if_asked
from common.run import Run
from common.spec import RunSpec
from common.state import TrainState
from recipes import SPECS
from recipes.models.meshing import extract_mesh
from recipes.outputs.meshes import MeshFiles


class Spec(RunSpec):
    model_keys = ("width",)  # A checkpoint with another value is refused.
    inference_keys = ("resolution",)  # Training does not read these.

    width: PositiveInt = 64
    """Units in each hidden layer."""
    lr: PositiveFloat = 3e-3
    """Adam's learning rate."""
    resolution: int = Field(default=64, ge=8, le=512)
    """predict: grid resolution of the mesh."""


def make_samples(count: int, seed: int) -> tuple[Tensor, Tensor]:
    """[N, 3] points in [-1, 1]³, and their [N] signed distances from a torus, negative inside."""
    points = 2 * torch.rand(count, 3, generator=torch.Generator().manual_seed(seed)) - 1
    return points, torch.hypot(points[:, :2].norm(dim=1) - 0.6, points[:, 2]) - 0.25


def new_model(spec: Spec) -> nn.Module:
    """[B, 3] points to [B] signed distances."""
    torch.manual_seed(spec.seed)
    hidden = [nn.Linear(3, spec.width), nn.ReLU(), nn.Linear(spec.width, spec.width), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(spec.width, 1), nn.Flatten(0))


@retry_on_out_of_memory
def forward_backward(
    model: nn.Module, points: Tensor, true_sdf: Tensor, state: TrainState, micro_batches: MicroBatches
) -> dict[str, float]:
    """Leave the next batch's gradient on the model. Returns the means of what was recorded."""
    accelerator = micro_batches.accelerator
    for batch in micro_batches(state.next_batch()):  # This process's share, under no_sync.
        sdf = model(points[batch.indices])  # [B]
        loss = F.l1_loss(sdf, true_sdf[batch.indices])
        accelerator.backward(loss * batch.weight)
        batch.record(loss=loss)
    return micro_batches.means


@torch.no_grad()
def score(model: nn.Module, device: torch.device, validating: bool = False) -> dict[str, float]:
    """The mean error on held-out points. Those that choose the best checkpoint are not those of the test."""
    points, true_sdf = (x.to(device) for x in make_samples(4096, seed=2 if validating else 1))
    return {"sdf_error": F.l1_loss(model(points), true_sdf).item()}


def train(run: Run[Spec]) -> None:
    spec = run.spec
    accelerator = run.accelerator
    start = run.starting_point()  # The checkpoint to continue from, if there is one.
    points, true_sdf = (x.to(accelerator.device) for x in make_samples(65536, seed=0))
    model = new_model(spec)
    compile_if_asked(accelerator, model)
    optimizer = torch.optim.AdamW(model.parameters(), spec.lr)
    model, optimizer = accelerator.prepare(model, optimizer)
    state = TrainState(spec, len(points))  # The step, the epoch and the order of the items.
    micro_batches = MicroBatches(accelerator, model, state)

    # Entering restores all that has been prepared or registered by now.
    with Checkpointer(run, model, optimizer, state, start) as checkpointer:
        while True:
            if checkpointer.should_evaluate:
                with checkpointer.evaluating():
                    scores = score(model, accelerator.device, validating=True)
                    accelerator.log({"val/sdf_error": scores["sdf_error"]}, step=state.step)
                    checkpointer.record_evaluation(scores["sdf_error"])
            if state.finished:
                break
            optimizer.zero_grad()
            losses = forward_backward(model, points, true_sdf, state, micro_batches)
            optimizer.step()
            state.advance(losses["loss"])
            accelerator.log(losses, step=state.step)
            checkpointer.save_if_due()
    run.finish(state.step, score(model.eval(), accelerator.device), {}, {}, then=["predict"])


def load_run(path: str | Path) -> tuple[Spec, nn.Module]:
    """For a notebook: the spec and the trained model, on the CPU, of a run, a checkpoint or a shared model."""
    spec, checkpoint = cli.open_run(Spec, path)
    checkpoint.load_weights(model := new_model(spec))
    return spec, model.eval()


def main(argv: Sequence[str] | None = None) -> None:
    with cli.command_line():
        commands = ("train", "evaluate", "predict")
        args, spec = cli.parse(Spec, __file__, __doc__, SPECS / "starter", argv=argv, commands=commands)
        with Run(args, spec, Accelerator(**accelerator_options(spec))) as run:
            if args.command == "train":
                return train(run)
            checkpoint = run.checkpoint()
            model = new_model(spec)
            device = run.accelerator.device
            checkpoint.load_weights(model.to(device).eval())
            if args.command == "evaluate":
                run.finish(checkpoint.step, score(model, device), {}, {})
            elif run.is_main:
                files = MeshFiles.of_inputs(args.output or run.folder / "predictions", [Path("mesh")]).check()
                files.announce({"mesh": files.write("mesh", extract_mesh(model, spec.resolution, device=device), None)})


if __name__ == "__main__":
    main()
