"""Gaussian splats from photos or a video (Kerbl et al. 2023).

    accelerate launch recipes/splats.py --spec demo
    accelerate launch recipes/splats.py --spec fast --set data=PHOTOS
    python recipes/splats.py view --run runs/splats/fast
    python recipes/splats.py predict --run runs/splats/fast --output scene.splat.ply

A scene is a set of Gaussians, each with a position, a shape, an opacity and a colour. A step draws them for one photo's
camera, and moves them and the camera towards that photo. Now and then the faint ones are pruned, and those with the
largest screen-space gradients are split. That departs from the paper: a budget sets their number, not a threshold;
gradients are absolute (Ye et al. 2024); and there is no cloning, and no reset of the opacities. `--spec paper` has the
paper's own rules.
"""

# Axes: N splats, M of them that are split, H rows and W columns of an image. In a parameter, a splat is a column.

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import common.threads  # noqa: F401  Before torch: keeps its threads from spinning on a busy machine.

# isort: split
import numpy as np
import torch
from accelerate import Accelerator
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from common import cli, draws
from common.batches import MicroBatches, retry_on_out_of_memory
from common.checkpointer import Checkpointer
from common.checkpoints import Checkpoint
from common.devices import accelerator_options
from common.errors import UserError
from common.run import Run
from common.schedules import Schedule
from common.spec import Settings
from common.state import TrainState
from recipes import SPECS
from recipes.commands.scenes import SceneSpec, TrainingViews, render_file, scene_command
from recipes.legacy import splats as legacy
from recipes.models.cameras import Camera
from recipes.models.exposure import Exposures
from recipes.models.radiance.rendering import Scene
from recipes.models.splats.model import MAX_SPLATS, Splats
from recipes.models.splats.original import Original, OriginalSpec
from recipes.models.splats.similarity import ssim
from recipes.models.splats.surfaces import Surface, robust
from recipes.outputs.images import Render

COARSEST_SIDE = 180
FEW_VIEWS = 20
TRAINED_PIXELS = 3.4e8
REFINING_FROM, THINNING_FROM = 0.05, 0.15
"""Shares of the run, before which the splats are too rough to tell a camera's error or a surface."""
USUAL_LOSS = 0.1
"""Of real photos. Where they are matched better, all other losses count for less in proportion."""
MIN_OPACITY = 0.02
MAX_SPLIT_SHARE = 0.3
"""At most this share of the splats is split in one round."""
GRADIENT_DECAY = 0.5
"""The share of the screen-space gradients that outlasts a round, for captures with more photos than it has steps."""
GROWING_SHARE = 0.8
"""Of the rounds. The later ones only replace the splats that they prune."""
SPLIT_SHIFT = 0.7
"""Each half of a split splat moves by this many deviations."""
SPLIT_ALONG, SPLIT_ACROSS, SPLIT_OPACITY = 0.62, 0.9, 0.8
"""A half's deviations and opacity, as fractions of its parent's."""


class Rates(Settings):
    positions: NonNegativeFloat = 0.05
    """The positions' factor, which is also multiplied by the size of what a view shows."""
    scales: NonNegativeFloat = 2.0
    """The factor for the logarithms of the scales."""
    rotations: NonNegativeFloat = 1.0
    """The factor for the quaternions."""
    opacities: NonNegativeFloat = 5.0
    """The factor for the logits of the opacities."""
    colors: NonNegativeFloat = 2.0
    """The factor for the colour that is the same from all sides."""
    harmonics: NonNegativeFloat = 0.2
    """The factor for the higher spherical harmonics."""
    cameras: NonNegativeFloat = 0.0
    """The factor for the corrections of the poses, in radians, and of the lenses. 0 takes the cameras as exact."""


class SplatSpec(Settings):
    budget: int = Field(default=150_000, ge=16, le=MAX_SPLATS)
    """There are never more splats than this. Time and memory follow it."""
    pixels_per_splat: PositiveFloat = 6.0
    """There are at most a photo's pixels × √photos / this many splats, so that few small photos are not memorised."""
    degree: int = Field(default=2, ge=0, le=3)
    """The degree of the spherical harmonics by which a colour depends on the view."""
    degrees_from: tuple[float, ...] = ()
    """The shares of the run at which the degree rises by one, up to `degree`."""
    grow_every: PositiveInt = 100
    """Steps between rounds of densification."""
    grow_until: float = Field(default=0.7, ge=0, le=1)
    """The share of the run after which densification ends."""
    coarse_until: tuple[float, ...] = (0.15, 0.45)
    """The shares of the run at which the photos' resolution doubles. It starts at 180 pixels or more."""
    rough_until: float = Field(default=0.0, ge=0, le=1)
    """Until this share of the run, splats are drawn without their faint fringes, which is quicker."""
    dropout: float = Field(default=0.25, ge=0, lt=1)
    """The share of splats that is dropped at random from each training view, against overfitting.
    With more than 20 views it falls as the square of their number."""
    dropout_until: float = Field(default=0.75, ge=0, le=1)
    """The share of the run after which dropout ends."""
    ssim_weight: float = Field(default=0.2, ge=0, le=1)
    """The share of 1 − SSIM in the loss. The rest is the absolute error."""
    squared_weight: NonNegativeFloat = 5.0
    """The squared error is added to the absolute one with this weight."""
    normal_weight: NonNegativeFloat = 0.0
    """Weight of the loss that makes the normals agree with the depths, and plain surfaces flat."""
    distortion_weight: NonNegativeFloat = 0.0
    """Weight of the distortion loss, which concentrates a pixel's splats at one depth."""
    opacity_weight: NonNegativeFloat = 0.0
    """Weight of the mean opacity. Splats that no photo needs then fade, and are pruned."""
    sketch_steps: PositiveInt = 400
    """Without depths, the first splats are put on the surfaces that a small grid finds in this many steps."""
    rates: Rates = Rates()
    """The learning rates of a splat's parameters, as multiples of `lr`."""
    original: OriginalSpec = OriginalSpec()
    """The paper's own rules."""


class Spec(SceneSpec):
    model_keys = (*SceneSpec.model_keys, "splats.degree")
    lasting_keys = (*SceneSpec.lasting_keys, "steps")
    usual_video_size = 1920, 1080

    steps: PositiveInt | None = None
    """Length of the run in steps. By default 2,000; up to 5,000 for small photos, whose steps are cheap."""
    splats: SplatSpec = SplatSpec()
    """The splats, their densification and their loss."""
    batch_size: PositiveInt = 1
    """Views in the whole batch, however many processes share it."""
    random_background: bool = False
    """Train against a random colour for each view, so that nothing solid can be left to the background."""
    fit_exposure: bool = True
    """Fit each photo's exposure and white balance."""
    depth_weight: NonNegativeFloat = 0.3
    """Weight of the error against measured depths, or else those that stereo gives."""
    lr: Schedule = Schedule(initial=5e-4)
    """Adam's learning rate: a number or a schedule."""
    video_frames: int = Field(default=300, ge=0, le=100_000)
    """predict: frames of the fly-through, at 30 a second; 0 for no video."""

    @model_validator(mode="after")
    def _one_view(self) -> Self:
        if self.splats.original.enabled and self.batch_size > 1:
            raise ValueError("splats.original measures each view's gradient, so batch_size must be 1")
        return self


def most_splats(spec: Spec, views: TrainingViews) -> int:
    by_pixels = len(views.pixels) / len(views.names) ** 0.5 / spec.splats.pixels_per_splat
    return max(16, int(min(spec.splats.budget, by_pixels)))


def usual_steps(views: TrainingViews) -> int:
    return int(np.clip(round(TRAINED_PIXELS * len(views.names) / len(views.pixels), -2), 2000, 5000))


def new_model(spec: Spec, views: TrainingViews, original: Original | None) -> Splats:
    """As many splats as the checkpoint that training starts from has, or else the first ones, within the budget."""
    if views.source is None and original:
        return Splats(views.scene, original.first_splats(views.points, views.scene, spec.splats.degree))
    if views.source is None:
        first = views.first_splats(most_splats(spec, views), spec.splats.degree, spec.splats.sketch_steps)
        return Splats(views.scene, first)
    splats = Splats.like(views.scene, views.source.model)
    if len(splats) > spec.splats.budget:
        raise UserError(f"{views.source.path} has {len(splats):,} splats. Raise splats.budget to that or more.")
    return splats


def new_optimizer(spec: Spec, splats: Splats, views: TrainingViews, original: Original | None) -> torch.optim.Optimizer:
    """Adam, with a group for each part of a splat. It learns at `scale` times the spec's learning rate."""
    scales = spec.splats.rates.model_dump()
    size = min(max(splats.scene.half_sides), 0.6 * views.typical_depth)  # In a room, a view shows but a part.
    scales["positions"] *= original.extent if original else size
    groups = [{"params": [parameter], "scale": scales[name]} for name, parameter in splats.named_parameters()]
    return torch.optim.Adam(groups, betas=(0.9, 0.999 if original else 0.99), eps=1e-15, fused=True)


def color_losses(spec: Spec, image: Tensor, photo: Tensor) -> dict[str, Tensor]:
    """For a render and its photo, both [3, H, W]."""
    error = (image - photo).abs()
    return {
        "color": (1 - spec.splats.ssim_weight) * (error + spec.splats.squared_weight * error.square()).mean(),
        "ssim_loss": spec.splats.ssim_weight * (1 - ssim(image, photo)),
    }


def depth_loss(surface: Surface, views: TrainingViews, view: int) -> Tensor:
    """The mean error of the depth where that is known, as a fraction of it."""
    assert views.depth_maps
    known = views.depth_maps.depth(view, surface.rays.shape[1:])  # [H, W], 0 where unknown
    return robust((surface.inverse_depth * known - 1) * (known > 0), 0.05).mean()


def surface_losses(
    spec: Spec, surface: Surface, photo: Tensor, views: TrainingViews, view: int, progress: float
) -> dict[str, Tensor]:
    terms = {}
    if views.depth_maps:  # They are coarser than what the splats learn in the end, so the weight falls.
        terms["depth"] = spec.depth_weight * 0.1**progress * depth_loss(surface, views, view)
    if spec.splats.normal_weight and progress >= THINNING_FROM:
        terms["normals"] = spec.splats.normal_weight * surface.normal_loss(photo)
    if spec.splats.distortion_weight and progress >= THINNING_FROM:
        terms["distortion"] = spec.splats.distortion_weight * surface.distortion_loss()
    return terms


def dropout(spec: Spec, splats: Splats, random: np.random.Generator, num_views: int, progress: float) -> Tensor:
    """[N] factors of the opacities for one training view (Park et al. 2025)."""
    share = spec.splats.dropout * min(1, FEW_VIEWS / num_views) ** 2 * (progress < spec.splats.dropout_until)
    kept = random.random(len(splats), np.float32) >= share
    return torch.from_numpy(kept / np.float32(1 - share)).to(splats.positions, non_blocking=True)


@retry_on_out_of_memory
def forward_backward(
    spec: Spec,
    model: nn.Module,
    splats: Splats,
    views: TrainingViews,
    exposures: Exposures | None,
    original: Original | None,
    state: TrainState,
    micro_batches: MicroBatches,
) -> dict[str, float]:
    """Leave the next batch's gradient on the `splats`, of which `model` is the prepared form. Returns the losses."""
    accelerator = micro_batches.accelerator
    progress = state.step / state.last_step
    halvings = sum(progress < share for share in spec.splats.coarse_until)
    factor = max(1, min(2**halvings, max(splats.scene.image_size) // COARSEST_SIDE))
    pixel_center = 0.5 + (spec.pixel_center - 0.5) / factor
    options = {
        "degree": max(0, spec.splats.degree - sum(progress < share for share in spec.splats.degrees_from)),
        "planes": bool(views.depth_maps or spec.splats.normal_weight or spec.splats.distortion_weight),
        "rough": progress < spec.splats.rough_until,
    }
    probe = torch.zeros_like(splats.positions, requires_grad=True)  # Gets the screen-space gradients.
    camera_probes = views.refinement.probes(accelerator.device)
    is_refining = spec.splats.rates.cameras and progress >= REFINING_FROM
    indices = state.next_batch()
    measured = []

    for batch in micro_batches(indices, leaves=[probe, camera_probes]):  # One view each, under no_sync.
        (position,) = range(len(indices))[batch.span]
        view = int(indices[position])
        random = draws.generator(spec.seed, "splats", state.step, position)
        given, rgba, mask = views.pixels.reduced(view, factor)  # [4, H, W], [1, H, W]
        camera = views.refined(view, given)
        fade = dropout(spec, splats, random, len(views.names), progress)
        raster = model(camera, pixel_center, fade, probe, camera_probes[view] if is_refining else None, **options)
        background = torch.tensor(random.random((3, 1, 1)) if spec.random_background else spec.background_level)
        background = background.float().to(rgba.device, non_blocking=True)
        photo = torch.lerp(background, rgba[:3], rgba[3:])
        if exposures:
            measured.append(exposures.measure_image(view, raster.color, rgba, mask))
            image = raster.exposed(exposures.gains[view], exposures.offsets[view]).on(background)
            image = Exposures.clipped_like(image, photo)
        else:
            image = raster.on(background)
        terms = color_losses(spec, torch.lerp(photo, image, mask), photo)  # What the mask hides has no error.
        priors = {}
        if options["planes"]:
            priors = surface_losses(spec, Surface.of(raster, camera, given), photo, views, view, progress)
        if spec.splats.opacity_weight:
            priors["opacity"] = spec.splats.opacity_weight * splats.opacities.sigmoid().mean()
        doubt = ((terms["color"] + terms["ssim_loss"]).detach() / USUAL_LOSS).clamp(max=1)
        terms |= {name: doubt * prior for name, prior in priors.items()}
        loss = sum(terms.values())
        accelerator.backward(loss * batch.weight)
        batch.record(loss=loss, **terms)

    loss_scale = accelerator.scaler.get_scale() if accelerator.scaler else 1
    if probe.grad is not None:  # fp16 may overflow it. It is taken per pixel of the photos at their full size.
        gradients = probe.grad.nan_to_num(0, 0, 0) / (factor * loss_scale)
        splats.screen_gradients.add_(gradients[0])
        if original:
            original.record(splats, views.pixels.cameras[int(indices)], gradients[1:])
    if camera_probes.grad is not None:
        views.refinement.step(camera_probes.grad / loss_scale, spec.splats.rates.cameras * spec.lr.rate(state))
    if exposures:
        exposures.update(accelerator.reduce(sum(measured, torch.zeros_like(exposures.sums)), "sum"))
    return micro_batches.means | {"splats": len(splats)}


def planned_count(spec: Spec, count: int, most: int, state: TrainState) -> int:
    """How many splats this round is to end with. The rounds that grow all multiply them alike."""
    rounds = 1 + int(GROWING_SHARE * spec.splats.grow_until * state.last_step - state.step) // spec.splats.grow_every
    return min(spec.splats.budget, round(count * max(1, most / count) ** (1 / max(1, rounds))))


@torch.no_grad()
def densify(splats: Splats, optimizer: torch.optim.Optimizer, target: int) -> None:
    """One round, which ends with `target` splats if it can: prune, then split by the screen-space gradient."""
    opacities = splats.opacities[0]
    kept = largest(opacities, min(target, max(1, int((opacities.sigmoid() > MIN_OPACITY).sum()))))
    scores = splats.screen_gradients[kept]
    num_split = min(target - len(kept), 1 + int(MAX_SPLIT_SHARE * len(kept)), int((scores > 0).sum()))
    chosen = largest(scores, num_split)  # [M] among those that are kept

    splats.select(torch.cat([kept, kept[chosen]]), optimizer)
    halves = torch.cat([chosen, torch.arange(len(kept), len(splats), device=chosen.device)])  # [2·M]
    split(splats, halves)
    splats.screen_gradients.mul_(GRADIENT_DECAY).index_fill_(0, halves, 0)


def largest(values: Tensor, count: int) -> Tensor:
    """Their indices in rising order, so that rounding, which may swap two near-equal values, moves no splat."""
    return values.argsort(descending=True, stable=True)[:count].sort().values


def split(splats: Splats, halves: Tensor) -> None:
    """Move the [2·M] copies of M splats apart along their longest axes, so that each pair looks much as one did."""
    longest = splats.scales[:, halves].argmax(dim=0)
    axis = splats.axes(halves)[torch.arange(len(halves), device=halves.device), :, longest].T  # [3, 2·M]
    axis[:, : len(halves) // 2] *= -1
    splats.positions[:, halves] += SPLIT_SHIFT * axis
    splats.scales[:, halves] += torch.full_like(axis, SPLIT_ACROSS).scatter(0, longest[None], SPLIT_ALONG).log()
    splats.opacities[:, halves] = (SPLIT_OPACITY * splats.opacities[:, halves].sigmoid()).logit(1e-6)


def train(run: Run[Spec]) -> None:
    spec = run.spec
    accelerator = run.accelerator
    start = run.starting_point()
    views = TrainingViews(run, start)
    spec.steps = None if spec.epochs else spec.steps or usual_steps(views)
    if spec.depth_weight or not spec.splats.original.enabled:
        views.find_depths(without_points=True)
    if spec.splats.rates.cameras:
        accelerator.register_for_checkpointing(views.refinement)
    exposures = None
    if spec.fit_exposure:
        exposures = Exposures(views.names, accelerator.device)
        accelerator.register_for_checkpointing(exposures)
    original = None
    if spec.splats.original.enabled:
        is_white = spec.background == "white"
        original = Original(spec.splats.original, views.pixels.cameras, spec.splats.budget, spec.seed, is_white)
        accelerator.register_for_checkpointing(original)

    splats = new_model(spec, views, original).to(accelerator.device)
    splats.load_rasteriser()
    model, optimizer = accelerator.prepare(splats, new_optimizer(spec, splats, views, original))
    state = TrainState(spec, len(views.names))
    micro_batches = MicroBatches(accelerator, model, state, 1, "splats.budget or max_image_side")

    with Checkpointer(run, model, optimizer, state, start, views.evaluations, views.notes) as checkpointer:
        while True:
            if checkpointer.should_evaluate:
                views.validate(checkpointer, splats, render)
            if state.finished:
                break
            optimizer.zero_grad()
            losses = forward_backward(spec, model, splats, views, exposures, original, state, micro_batches)
            lr = spec.lr.rate(state)
            for group in optimizer.param_groups:
                group["lr"] = lr * group["scale"]
            if original:  # The first group has the positions.
                optimizer.param_groups[0]["lr"] *= original.spec.position_decay ** (state.step / state.last_step)
            optimizer.step()
            state.advance(losses["loss"])
            growing_steps = spec.splats.grow_until * state.last_step
            if original and state.step < growing_steps:
                original.control(splats, optimizer, state.step, spec.splats.grow_every)
            elif not original and state.every(spec.splats.grow_every) and state.step <= growing_steps:
                densify(splats, optimizer, planned_count(spec, len(splats), most_splats(spec, views), state))
            accelerator.log(losses | {"lr": lr}, step=state.step)
            checkpointer.save_if_due()
    views.finish(state.step, splats, render)


@torch.no_grad()
def render(spec: Spec, splats: Splats, camera: Camera, pixel_center: float | None = None) -> Render:
    """What a camera sees: colours in front of the background, and depths. Both are on the CPU."""
    raster = splats(camera, spec.pixel_center if pixel_center is None else pixel_center)
    color = raster.on(spec.background_level).clamp(0, 1).permute(1, 2, 0)  # [H, W, 3]
    return Render(camera, color.cpu(), raster.depth.cpu())


def restore(spec: Spec, checkpoint: Checkpoint, scene: Scene) -> Splats:
    splats = Splats.like(scene, checkpoint.model)
    checkpoint.load_weights(splats)
    return splats.eval()


def load_run(path: str | Path) -> tuple[Spec, Splats]:
    """For a notebook: the spec and the trained splats, on the CPU, of a run or of one of its checkpoints."""
    spec, checkpoint = cli.open_run(Spec, path)
    return spec, restore(spec, checkpoint, Scene(**checkpoint.state["scene"]))


def render_cameras(spec: Spec, splats: Splats, path: str | Path) -> dict[str, Render]:
    """For a notebook: by name, the render for each camera of a file in `transforms.json` form."""
    return render_file(spec, splats, path, render)


def main(argv: Sequence[str] | None = None) -> None:
    with cli.command_line():
        args, spec = cli.parse(Spec, __file__, __doc__, SPECS / "splats", legacy, argv, (*cli.COMMANDS, "view"))
        with Run(args, spec, Accelerator(**accelerator_options(spec)), legacy.read_checkpoint) as run:
            if args.command == "train":
                train(run)
            else:
                scene_command(run, restore, render)


if __name__ == "__main__":
    main()
