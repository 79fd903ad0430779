"""A radiance field from photos: a fast grid, NeRF (Mildenhall et al. 2020) and FoV-NeRF (Deng et al. 2022).

    accelerate launch recipes/nerf.py --spec demo
    accelerate launch recipes/nerf.py --spec fast --set data=PHOTOS
    accelerate launch recipes/nerf.py predict --run runs/nerf/fast
    python recipes/nerf.py view --run runs/nerf/fast
    accelerate launch recipes/nerf.py --config configs/lego.txt

A field gives a density and a colour at each point. Adding up the light along a pixel's ray gives that pixel's colour,
and the field is trained until those match the photos.
"""

# Axes: R rays, S samples along a ray.

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import common.threads  # noqa: F401  Before torch: keeps its threads from spinning on a busy machine.

# isort: split
import torch
from accelerate import Accelerator
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from common import cli
from common.batches import MicroBatches, retry_on_out_of_memory
from common.checkpointer import Checkpointer
from common.checkpoints import Checkpoint
from common.devices import accelerator_options, compile_if_asked
from common.run import Run
from common.schedules import Schedule
from common.state import TrainState
from recipes import SPECS
from recipes.commands.renders import render_field
from recipes.commands.scenes import SceneSpec, TrainingViews, render_file, scene_command
from recipes.legacy import nerf as legacy
from recipes.models.exposure import Exposures
from recipes.models.radiance.classic import ClassicField, ClassicSpec
from recipes.models.radiance.grid import GridField, GridSpec
from recipes.models.radiance.rendering import Rendering, Scene
from recipes.models.radiance.spheres import SpheresField, SpheresSpec

Model = GridField | ClassicField | SpheresField

GRID_DEPTH_WEIGHT = 0.01
SURFACE_MARGIN = 0.1
"""A sample of a ray is on the surface within this share of the known depth."""


class Spec(SceneSpec):
    model_keys = (
        *SceneSpec.model_keys,
        "model",
        *(f"grid.{key}" for key in GridSpec.architecture),
        *(f"nerf.{key}" for key in ClassicSpec.architecture),
        *(f"spheres.{key}" for key in SpheresSpec.architecture),
    )
    input_keys = (*SceneSpec.input_keys, "nerf.sampling")

    model: Literal["grid", "nerf", "spheres"] = "grid"
    """The fast grid, classic NeRF or FoV-NeRF's spheres. Each has the group of keys of its name."""
    grid: GridSpec = GridSpec()
    """The fast field."""
    nerf: ClassicSpec = ClassicSpec()
    """Classic NeRF."""
    spheres: SpheresSpec = SpheresSpec()
    """FoV-NeRF."""
    batch_size: PositiveInt = 1024
    """Rays in the whole batch, however many processes share it. An epoch has every pixel once."""
    rays_from: Literal["all", "one_view"] = "all"
    """Whether a batch is from a shuffle of all pixels, or from one random view."""
    precrop_steps: NonNegativeInt = 0
    """In this many first steps, a batch is from the middle of one view. That keeps a ReLU density from dying."""
    precrop_share: float = Field(default=0.5, gt=0, le=1)
    """That middle, as a share of each side."""
    random_background: bool = False
    """Train against a random colour for each ray, so that nothing solid can be left to the background."""
    loss: tuple[Literal["Color_L2", "CoarseColor_L2", "Density_Reg"], ...] = Field(default=("Color_L2",), min_length=1)
    """Squared error of the final colour, and of classic NeRF's coarse one; a Cauchy penalty on raw densities."""
    distortion_weight: NonNegativeFloat = 0.0
    """Weight of the distortion loss, which concentrates each ray's weights and so removes floaters."""
    fade_in_steps: NonNegativeInt = 0
    """The random background and that loss fade in over this many steps. At full strength they lock in early fog."""
    roughness_weight: NonNegativeFloat = 0.0
    """Weight of the squared differences between the grid's neighbouring nodes."""
    fit_exposure: bool | None = None
    """Fit each photo's exposure and white balance. By default a grid does, if the capture has COLMAP's points."""
    depth_weight: NonNegativeFloat | None = None
    """Weight of the error against the depths that COLMAP's points and stereo give. By default 0.01 for a grid."""
    lr: Schedule = Schedule(initial=5e-4)
    """Adam's learning rate: a number or a schedule."""

    @model_validator(mode="after")
    def _fits_the_model(self) -> Self:
        if "CoarseColor_L2" in self.loss and not (self.model == "nerf" and self.nerf.fine_samples):
            raise ValueError("loss has CoarseColor_L2, which needs model: nerf with fine samples")
        if "Density_Reg" in self.loss and self.model == "grid":
            raise ValueError("loss has Density_Reg, which needs model: nerf or spheres")
        if self.roughness_weight and self.model != "grid":
            raise ValueError("roughness_weight needs model: grid")
        return self

    @property
    def uses_ndc(self) -> bool:
        return self.model == "nerf" and self.nerf.ndc

    @property
    def bounds_are_learnt(self) -> bool:
        return self.model == "spheres"  # They are the radii of its spheres.


def new_model(spec: Spec, scene: Scene, like: Checkpoint | None = None) -> Model:
    """A model with its first weights. A grid is as far upsampled as that in `like`."""
    torch.manual_seed(spec.seed)
    if spec.model == "grid":
        return GridField(spec.grid, scene, like.model["lines"].shape[1] if like and "lines" in like.model else None)
    return ClassicField(spec.nerf, scene) if spec.model == "nerf" else SpheresField(spec.spheres, scene)


def new_optimizer(model: Model) -> torch.optim.Optimizer:
    """Adam. Each group learns at `scale` times the spec's learning rate."""
    if not isinstance(model, GridField):
        return torch.optim.Adam([{"params": model.parameters(), "scale": 1.0}], fused=True)
    network = [x for layer in model.children() for x in layer.parameters()]
    groups = [{"params": network, "scale": 1.0}, {"params": [model.planes, model.lines], "scale": model.spec.lr_scale}]
    return torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-10, fused=True)  # A node's gradient is tiny.


def ray_losses(
    spec: Spec, field: Model, rendering: Rendering, rgba: Tensor, uniform: Callable[[int, str], Tensor], step: int
) -> dict[str, Tensor]:
    """[R] values of each term of the loss, for rendered rays and the [R, 4] pixels that they came from."""
    strength = min(1.0, (step + 1) / max(1, spec.fade_in_steps)) ** 2
    plain = spec.background_level
    background = plain + strength * (uniform(3, "background") - plain) if spec.random_background else plain
    truth = rgba[:, :3] * rgba[:, 3:] + (1 - rgba[:, 3:]) * background
    terms = {}
    if "Color_L2" in spec.loss:
        terms["Color_L2"] = (rendering.on(background) - truth).square().mean(dim=1)
    if "CoarseColor_L2" in spec.loss and rendering.coarse:
        terms["CoarseColor_L2"] = (rendering.coarse.on(background) - truth).square().mean(dim=1)
    if "Density_Reg" in spec.loss and rendering.raw_density is not None:
        terms["Density_Reg"] = 1e-4 * torch.log1p(0.5e4 * rendering.raw_density.square()).mean(dim=1)
    if spec.distortion_weight:
        terms["distortion"] = strength * spec.distortion_weight * rendering.distortion()
    if spec.roughness_weight and isinstance(field, GridField):
        terms["roughness"] = spec.roughness_weight * field.roughness(uniform)
    return terms


def depth_loss(rendering: Rendering, known: Tensor) -> Tensor:
    """[R] shares of each ray's light that do not come from its [R] known depth. A depth of 0 is unknown."""
    on_surface = (rendering.depths - known[:, None]).abs() < SURFACE_MARGIN * known[:, None]  # [R, S]
    return (1 - (rendering.weights * on_surface).sum(dim=1)) * (known > 0)


@retry_on_out_of_memory
def forward_backward(
    spec: Spec,
    model: nn.Module,
    field: Model,
    views: TrainingViews,
    exposures: Exposures | None,
    state: TrainState,
    micro_batches: MicroBatches,
) -> dict[str, float]:
    """Leave the next batch's gradient on the `field`, of which `model` is the prepared form. Returns the losses."""
    accelerator = micro_batches.accelerator
    pixels = views.pixels
    is_cropped = state.step < spec.precrop_steps
    if spec.rays_from == "one_view" or is_cropped:
        share = spec.precrop_share if is_cropped else 1
        ids = pixels.from_one_view(spec.batch_size, share, spec.seed, "view", state.step)
    else:
        ids = state.next_batch()
    rays, rgba, mask = pixels[ids.to(accelerator.device, non_blocking=True)]
    mask = mask * len(ids) / mask.sum().clamp(min=1)  # [R] with a mean of 1; a pixel to ignore has 0.
    measured = []

    for batch in micro_batches(ids):  # This process's share, under no_sync.
        with accelerator.autocast():
            rendering = model(rays[batch.span], batch.uniform)
        photo = rgba[batch.span]
        if exposures:
            view_ids = pixels.view_of(batch.indices)
            measured.append(exposures.measure(view_ids, rendering.on(0.5), photo, mask[batch.span]))
            rendering = rendering.exposed(exposures.gains[view_ids], exposures.offsets[view_ids])
            rendering = replace(rendering, color=exposures.clipped_like(rendering.color, photo[:, :3]))
        losses = ray_losses(spec, field, rendering, photo, batch.uniform, state.step)
        if views.depth_maps:
            # The weight falls to a tenth over the run, as the maps are coarser than what a field learns in the end.
            weight = (spec.depth_weight or GRID_DEPTH_WEIGHT) * 0.1 ** (state.step / state.last_step)
            losses["depth"] = weight * depth_loss(rendering, views.depth_maps.of_pixels(batch.indices))
        terms = {name: (values * mask[batch.span]).mean() for name, values in losses.items()}
        loss = sum(terms.values())
        accelerator.backward(loss * batch.weight)
        batch.record(loss=loss, **terms)
    if exposures:
        exposures.update(accelerator.reduce(sum(measured, torch.zeros_like(exposures.sums)), "sum"))
    return micro_batches.means


def train(run: Run[Spec]) -> None:
    spec = run.spec
    accelerator = run.accelerator
    start = run.starting_point()
    views = TrainingViews(run, start)

    # Real photos get two aids by default. A run keeps the defaults that it began with.
    is_aided = bool(start.state.get("aided") if start else spec.model == "grid" and views.points)
    exposures = None
    if spec.fit_exposure or (spec.fit_exposure is None and is_aided):
        exposures = Exposures(views.names, accelerator.device)
        accelerator.register_for_checkpointing(exposures)
    if spec.depth_weight or (spec.depth_weight is None and is_aided):
        views.find_depths()

    field = new_model(spec, views.scene, views.source)
    compile_if_asked(accelerator, field)
    model, optimizer = accelerator.prepare(field.to(accelerator.device), new_optimizer(field))
    state = TrainState(spec, len(views.pixels))
    max_rays = field.rays_on_a_cpu if accelerator.device.type == "cpu" else None
    size_key = "grid.resolution" if spec.model == "grid" else f"{spec.model}.samples"
    micro_batches = MicroBatches(accelerator, model, state, max_rays, size_key)
    notes = views.notes | {"aided": is_aided}

    with Checkpointer(run, model, optimizer, state, start, views.evaluations, notes) as checkpointer:
        while True:
            if checkpointer.should_evaluate:
                views.validate(checkpointer, field, render_field)
            if state.finished:
                break
            optimizer.zero_grad()
            losses = forward_backward(spec, model, field, views, exposures, state, micro_batches)
            lr = spec.lr.rate(state)
            for group in optimizer.param_groups:
                group["lr"] = lr * group["scale"]
            optimizer.step()
            state.advance(losses["loss"])
            if isinstance(field, GridField):
                field.upsample(state.step, optimizer)  # It also updates the maps of empty space.
            accelerator.log(losses | {"lr": lr}, step=state.step)
            checkpointer.save_if_due()
    views.finish(state.step, field, render_field)


def restore(spec: Spec, checkpoint: Checkpoint, scene: Scene) -> Model:
    model = new_model(spec, scene, checkpoint)
    checkpoint.load_weights(model)
    return model.eval()


def load_run(path: str | Path) -> tuple[Spec, Model]:
    """For a notebook: the spec and the trained field, on the CPU, of a run or of one of its checkpoints."""
    spec, checkpoint = cli.open_run(Spec, path)
    return spec, restore(spec, checkpoint, Scene(**checkpoint.state["scene"]))


def render_cameras(spec: Spec, model: Model, path: str | Path) -> dict[str, Any]:
    """For a notebook: by name, the render for each camera of a file in `transforms.json` form."""
    return render_file(spec, model, path, render_field)


def main(argv: Sequence[str] | None = None) -> None:
    with cli.command_line():
        args, spec = cli.parse(Spec, __file__, __doc__, SPECS / "nerf", legacy, argv, (*cli.COMMANDS, "view"))
        with Run(args, spec, Accelerator(**accelerator_options(spec)), legacy.read_checkpoint) as run:
            if args.command == "train":
                train(run)
            else:
                scene_command(run, restore, render_field)


if __name__ == "__main__":
    main()
