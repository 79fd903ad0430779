"""New views of a scene from its photos: Gaussian splats (Kerbl et al. 2023), a fast grid, NeRF and FoV-NeRF.

    accelerate launch recipes/nerf.py --spec demo
    accelerate launch recipes/nerf.py --spec splats --set data=PHOTOS
    accelerate launch recipes/nerf.py predict --run runs/nerf/splats
    python recipes/nerf.py view --run runs/nerf/splats
    accelerate launch recipes/nerf.py --config configs/lego.txt

A field gives a density and a colour at each point. Adding up the light along a pixel's ray gives that pixel's colour,
and the field is trained until those match the photos. Splats are drawn a whole view at a time instead.
"""

# Axes: R rays, S samples along a ray, H rows and W columns of an image.

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Literal, Self

import common.threads  # noqa: F401  Before torch: keeps its threads from spinning on a busy machine.

# isort: split
import numpy as np
import torch
from accelerate import Accelerator
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

from common import cli, draws
from common.batches import MicroBatches, retry_on_out_of_memory
from common.checkpointer import Checkpointer
from common.checkpoints import Checkpoint
from common.console import log
from common.devices import accelerator_options, compile_if_asked
from common.errors import UserError
from common.files import names_a_file
from common.memory import Chunks
from common.metrics import means
from common.ownership import require_writable
from common.resumable import Results
from common.run import TRIAL_STEPS, Run
from common.schedules import Schedule
from common.state import TrainState
from recipes import SPECS
from recipes.commands.novel_views import Studio, view_in_browser
from recipes.commands.places import restore_place
from recipes.commands.renders import evaluate_renders
from recipes.data.photos.bounds import choose_scene, is_of_another_capture
from recipes.data.photos.captures import PhotoSpec, prepare_capture, read_capture
from recipes.data.photos.depths import DepthMaps, kept_depths
from recipes.data.photos.inherited import inherit_poses
from recipes.data.photos.pixels import Pixels
from recipes.data.photos.placement import view_depths
from recipes.data.photos.quality import capture_faults
from recipes.data.photos.split import split_views
from recipes.data.photos.transforms import read_cameras
from recipes.evaluation.images import image_scores
from recipes.evaluation.scene_check import unexplained
from recipes.legacy import nerf as legacy
from recipes.models.cameras import Camera, Cameras, spread
from recipes.models.exposure import Exposures, clipped_like
from recipes.models.radiance.classic import ClassicField, ClassicSpec
from recipes.models.radiance.grid import GridField, GridSpec
from recipes.models.radiance.rendering import Draw, Rendering, Scene, blend, distortion
from recipes.models.radiance.spheres import SpheresField, SpheresSpec
from recipes.models.splats import growth
from recipes.models.splats.initialisation import first_splats
from recipes.models.splats.model import Splats, SplatSpec
from recipes.models.splats.similarity import ssim
from recipes.outputs.capture_map import describe_capture
from recipes.outputs.images import Shot, render_paths, write_png
from recipes.outputs.tours import MESH_VIEWS, tour_note

Model = GridField | ClassicField | SpheresField | Splats

BACKGROUNDS = {"black": 0.0, "white": 1.0}
ACCELERATOR_FACTOR = 32
"""Anything but a CPU renders this many times as many rays at once, or fewer if its memory runs out."""
NUM_PICTURES = 8
DEPTH_WEIGHTS = {"splats": 0.3, "grid": 0.01}


class Spec(PhotoSpec):
    model_keys = (
        *("model", "pixel_center", "spherify", "splats.degree"),
        *(f"grid.{key}" for key in GridSpec.architecture),
        *(f"nerf.{key}" for key in ClassicSpec.architecture),
        *(f"spheres.{key}" for key in SpheresSpec.architecture),
    )
    input_keys = ("nerf.sampling", "background")
    inference_keys = ("val_views", "video_frames", "resolution", "test_every")
    scores_others = True

    model: Literal["splats", "grid", "nerf", "spheres"] = "grid"
    """Gaussian splats, the fast grid, classic NeRF or FoV-NeRF's spheres. Each has the group of keys of its name."""
    splats: SplatSpec = SplatSpec()
    """Gaussian splats."""
    grid: GridSpec = GridSpec()
    """The fast field."""
    nerf: ClassicSpec = ClassicSpec()
    """Classic NeRF."""
    spheres: SpheresSpec = SpheresSpec()
    """FoV-NeRF."""
    batch_size: PositiveInt = 1024
    """Rays in the whole batch, or views for splats, however many processes share it. An epoch has every pixel once."""
    rays_from: Literal["all", "one_view"] = "all"
    """Whether a batch is from a shuffle of all pixels, or from one random view."""
    precrop_steps: NonNegativeInt = 0
    """In this many first steps, a batch is from the middle of one view. That keeps a ReLU density from dying."""
    precrop_share: float = Field(default=0.5, gt=0, le=1)
    """That middle, as a share of each side."""
    background: Literal["black", "white"] = "white"
    """What shows where a ray meets nothing, and through an image's alpha."""
    random_background: bool = False
    """Train against a random colour for each ray, so that nothing solid can be left to the background."""
    loss: tuple[Literal["Color_L2", "CoarseColor_L2", "Density_Reg"], ...] = Field(default=("Color_L2",), min_length=1)
    """Squared error of the final colour, and of classic NeRF's coarse one; a Cauchy penalty on raw densities."""
    distortion_weight: NonNegativeFloat = 0.0
    """Weight of a loss that draws each ray's weights together, against floating clouds."""
    fade_in_steps: NonNegativeInt = 0
    """The random background and that loss set in over this many steps. At once, they harden the first fog in place."""
    roughness_weight: NonNegativeFloat = 0.0
    """Weight of the squared differences between the grid's neighbouring nodes."""
    fit_exposure: bool | None = None
    """Fit each photo's exposure and white balance. By default splats do, and a grid that has COLMAP's points."""
    depth_weight: NonNegativeFloat | None = None
    """Weight of the error against the depths that COLMAP's points and stereo give. By default it suits the model."""
    lr: Schedule = Schedule(initial=5e-4)
    """Adam's learning rate: a number or a schedule."""
    val_views: PositiveInt | None = 4
    """At most this many views are scored at eval_every."""
    video_frames: int = Field(default=120, ge=0, le=100_000)
    """predict: frames of the fly-through; 0 for no video."""
    resolution: int = Field(default=160, ge=0, le=512)
    """predict: nodes along the longest side of the mesh's grid; 0 for no mesh."""

    @model_validator(mode="after")
    def _fits_the_model(self) -> Self:
        if "CoarseColor_L2" in self.loss and not (self.model == "nerf" and self.nerf.fine_samples):
            raise ValueError("loss has CoarseColor_L2, which needs model: nerf with fine samples")
        if "Density_Reg" in self.loss and self.model in ("grid", "splats"):
            raise ValueError("loss has Density_Reg, which needs model: nerf or spheres")
        if 0 < self.resolution < 8:
            raise ValueError("resolution must be 8 or more, or 0 for no mesh")
        of_rays = self.distortion_weight or self.precrop_steps or self.rays_from != "all"
        if self.model == "splats" and (of_rays or self.batch_size > 256):
            raise ValueError("model: splats learns from a few whole views, not from rays. Start from --spec splats")
        if self.roughness_weight and self.model != "grid":
            raise ValueError("roughness_weight needs model: grid")
        return self


def new_model(spec: Spec, scene: Scene, like: Checkpoint | None = None) -> Model:
    """A model with its first weights. A grid is as far grown as that in `like`, and splats are as many."""
    torch.manual_seed(spec.seed)
    if spec.model == "splats":
        return Splats.like(spec.splats, scene, like.model if like else {})
    if spec.model == "grid":
        return GridField(spec.grid, scene, like.model["lines"].shape[1] if like and "lines" in like.model else None)
    return ClassicField(spec.nerf, scene) if spec.model == "nerf" else SpheresField(spec.spheres, scene)


def new_optimizer(model: Model) -> torch.optim.Optimizer:
    """Adam. Each group learns at `scale` times the spec's learning rate."""
    if isinstance(model, Splats):
        return torch.optim.Adam(model.parameter_groups(), betas=(0.9, 0.99), eps=1e-15, fused=True)
    if not isinstance(model, GridField):
        return torch.optim.Adam([{"params": model.parameters(), "scale": 1.0}], fused=True)
    network = [x for layer in model.children() for x in layer.parameters()]
    groups = [{"params": network, "scale": 1.0}, {"params": [model.planes, model.lines], "scale": model.spec.lr_scale}]
    return torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-10, fused=True)  # A node's gradient is tiny.


def ray_losses(
    spec: Spec, model: Model, rendering: Rendering, rgba: Tensor, draw: Draw, step: int
) -> dict[str, Tensor]:
    """[R] values of each term of the loss, for rendered rays and the [R, 4] pixels that they came from."""
    terms = {}
    strength, plain = min(1.0, (step + 1) / max(1, spec.fade_in_steps)) ** 2, BACKGROUNDS[spec.background]
    background = plain + strength * (draw(3, "background") - plain) if spec.random_background else plain
    truth = blend(rgba, background)
    if "Color_L2" in spec.loss:
        terms["Color_L2"] = (rendering.on(background) - truth).square().mean(dim=1)
    if "CoarseColor_L2" in spec.loss and rendering.coarse:
        terms["CoarseColor_L2"] = (rendering.coarse.on(background) - truth).square().mean(dim=1)
    if "Density_Reg" in spec.loss and rendering.raw_density is not None:
        terms["Density_Reg"] = 1e-4 * torch.log1p(0.5e4 * rendering.raw_density.square()).mean(dim=1)
    if spec.distortion_weight:
        terms["distortion"] = strength * spec.distortion_weight * distortion(rendering.weights, rendering.spacing)
    if spec.roughness_weight and isinstance(model, GridField):
        terms["roughness"] = spec.roughness_weight * model.roughness(draw)
    return terms


@retry_on_out_of_memory
def forward_backward(
    spec: Spec,
    model: nn.Module,
    field: Model,
    pixels: Pixels,
    state: TrainState,
    micro_batches: MicroBatches,
    exposures: Exposures | None = None,
    depths: DepthMaps | None = None,
) -> dict[str, float]:
    """Leave the next batch's gradient on the `field`, of which `model` is the prepared form. Returns the losses."""
    accelerator, cropped = micro_batches.accelerator, state.step < spec.precrop_steps
    if spec.rays_from == "one_view" or cropped:
        ids = pixels.from_one_view(spec.batch_size, spec.precrop_share if cropped else 1, spec.seed, "view", state.step)
    else:
        ids = state.next_batch()
    rays, rgba, counted = pixels[ids.to(accelerator.device)]
    counted = counted * len(ids) / counted.sum().clamp(min=1)  # [R] with a mean of 1; a masked pixel has 0.
    measured = []

    for batch in micro_batches(ids):  # All but the last run under no_sync.
        with accelerator.autocast():
            rendering = model(rays[batch.span], batch.uniform)
        photo = rgba[batch.span]
        if exposures:
            views = pixels.view_of(batch.indices)
            measured.append(exposures.measure(views, rendering.on(0.5), photo, counted[batch.span]))
            rendering = rendering.exposed(exposures.gains[views], exposures.offsets[views])
            rendering = replace(rendering, color=clipped_like(rendering.color, photo[:, :3]))
        losses = ray_losses(spec, field, rendering, photo, batch.uniform, state.step)
        if depths:
            losses["depth"] = depths.weight(state) * depths.error_of_rays(batch.indices, rendering)
        terms = {name: (values * counted[batch.span]).mean() for name, values in losses.items()}
        loss = sum(terms.values())
        accelerator.backward(loss * batch.weight)
        batch.record(loss=loss, **terms)
    if exposures:
        exposures.update(accelerator.reduce(sum(measured, torch.zeros_like(exposures.sums)), "sum"))
    return micro_batches.means


@retry_on_out_of_memory
def splats_forward_backward(
    spec: Spec,
    model: nn.Module,
    splats: Splats,
    pixels: Pixels,
    state: TrainState,
    micro_batches: MicroBatches,
    exposures: Exposures | None = None,
    depths: DepthMaps | None = None,
) -> dict[str, float]:
    """The same for splats. A micro-batch is one view, which is reduced while the run is young."""
    accelerator, own, measured = micro_batches.accelerator, spec.splats, []
    pull = torch.zeros_like(splats.pull)[None].requires_grad_()  # Its gradient tells where to split.
    factor = own.coarseness(progress := state.step / state.last_step, max(splats.scene.image_size))

    for batch in micro_batches(state.next_batch(), leaves=[pull]):
        view, random = int(batch.indices), draws.generator(spec.seed, "splats", state.step, int(batch.positions))
        camera, rgba, counted = pixels.reduced(view, factor)
        center = 0.5 + (spec.pixel_center - 0.5) / factor
        raster = model(splats.viewpoint(camera, center), splats.dropout(random, len(pixels.views), progress), pull)
        behind = random.random((3, 1, 1)) if spec.random_background else BACKGROUNDS[spec.background]
        background = rgba.new_tensor(behind)
        if exposures:
            measured.append(exposures.measure_image(view, raster.color, rgba, counted))
            raster = raster.exposed(exposures.gains[view], exposures.offsets[view])
        truth = torch.lerp(background, rgba[:3], rgba[3:])
        image = torch.lerp(truth, clipped_like(raster.on(background), truth), counted)
        error = (image - truth).abs()
        terms = {"color": (1 - own.ssim_weight) * (error + own.squared_weight * error.square()).mean()}
        terms["SSIM"] = own.ssim_weight * (1 - ssim(image, truth))
        if depths:
            terms["depth"] = depths.weight(state) * depths.error_of_image(view, raster.nearness)
        loss = sum(terms.values())
        accelerator.backward(loss * batch.weight)
        batch.record(loss=loss, **terms)
    if pull.grad is not None and (scaled := pull.grad[0] / factor).sum().isfinite():  # fp16's scale may overflow it.
        splats.pull += scaled / (accelerator.scaler.get_scale() if accelerator.scaler else 1)
    if exposures:
        exposures.update(accelerator.reduce(sum(measured, torch.zeros_like(exposures.sums)), "sum"))
    return micro_batches.means | {"splats": len(splats)}


def train(run: Run[Spec]) -> None:
    spec, accelerator = run.spec, run.accelerator
    start = run.starting_point()
    capture = read_capture(spec, run.folder, keep_poses=bool(run.checkpoints.steps()))
    # Weights mean something only in the scene that they were learnt in, so it comes along with them.
    sources = run.lineage(start)
    for source in sources:
        restore_place(source, capture)
    spec.camera_axes = spec.camera_axes or capture.camera_axes
    past = [x for x in sources if not is_of_another_capture(x, capture, must_share_views=True)]
    if start and not past:
        raise UserError(f"{start.path} learnt from other cameras than those of `data`. Name another --run.")
    split = split_views(spec, capture, past, training=True)
    require_writable(*render_paths(run.folder / "renders", split.held_out))
    is_validated = bool(capture.val and capture.test and spec.eval_every)
    pixels = Pixels(split.train, spec, accelerator.device)
    held_out = Pixels(split.held_out, spec, "cpu") if split.held_out else None
    watched = Pixels(capture.val, spec, "cpu") if is_validated else held_out
    scene = choose_scene(spec, past[0].state if past else {}, lambda: capture, pixels)
    log.info(f"{len(split.train)} training views, with {len(pixels):,} pixels, of {scene}.")
    run.show_data(*describe_capture(capture, split.held_out))
    run.failed |= capture_faults(capture)

    # A run keeps the defaults that it began with.
    aided = start.state.get("aided") if start else spec.model == "splats" or (spec.model == "grid" and capture.points)
    exposures = depths = None
    if aided if spec.fit_exposure is None else spec.fit_exposure:
        accelerator.register_for_checkpointing(exposures := Exposures([x.name for x in split.train], pixels.device))
    weight = DEPTH_WEIGHTS.get(spec.model, 0) * bool(aided) if spec.depth_weight is None else spec.depth_weight
    if capture.points and (weight or spec.model == "splats"):
        depths = kept_depths(pixels, capture.points, scene.origin, weight, run.made_once)

    field = new_model(spec, scene, *sources)
    if isinstance(field, Splats):
        if not sources:
            seeds = first_splats(spec.splats, scene, pixels, capture.points, depths, spec.seed)
            field = Splats(spec.splats, scene, seeds)
        elif len(field) > spec.splats.budget:
            raise UserError(f"{sources[0].path} has {len(field):,} splats. Raise splats.budget to that or more.")
        num_items, size_key = len(split.train), "splats.budget or max_image_side"
        max_items: int | None = 1
    else:
        compile_if_asked(accelerator, field)
        num_items, size_key = len(pixels), "grid.resolution" if spec.model == "grid" else f"{spec.model}.samples"
        max_items = field.rays_on_a_cpu if accelerator.device.type == "cpu" else None
    model, optimizer = accelerator.prepare(field.to(accelerator.device), new_optimizer(field))
    state = TrainState(spec, num_items)
    micro_batches = MicroBatches(accelerator, model, state, max_items, size_key)
    learn: Callable[..., dict[str, float]] = splats_forward_backward if isinstance(field, Splats) else forward_backward
    part = "val" if capture.val else "test"
    evaluations, toured = {part: spec.eval_every if watched else None}, spread(len(split.train), MESH_VIEWS)
    tour = tour_note([pixels.cameras[index] for index in toured], view_depths(split.train)[toured, 1])
    notes = {"scene": asdict(scene), "split": split.note, "tour": tour, "aided": bool(aided)}
    if is_validated:
        notes["val_split"] = {"held_out": {view.name: "" for view in capture.val}}

    with Checkpointer(run, model, optimizer, state, start, evaluations, notes) as checkpointer:
        while True:
            if checkpointer.should_evaluate and watched:
                with checkpointer.evaluating():
                    items, pictures = assess(run, field, watched, spec.val_views)
                    scores = means(items.values())
                    accelerator.log({f"{part}/{name}": x for name, x in scores.items()}, step=state.step)
                    checkpointer.record_evaluation(-scores.get("psnr", 0) if is_validated else None, items, pictures)
            if state.finished:
                break
            optimizer.zero_grad()
            losses = learn(spec, model, field, pixels, state, micro_batches, exposures, depths)
            lr = spec.lr.rate(state)
            for group in optimizer.param_groups:
                group["lr"] = lr * group.get("scale", 1)
            optimizer.step()
            state.advance(losses["loss"])
            if isinstance(field, GridField):
                field.keep_up(state.step, optimizer)  # Grows the grid, and updates the maps of empty space.
            elif isinstance(field, Splats):
                most = spec.splats.most_splats(len(pixels), num_items)
                growth.keep_up(field, optimizer, state.step, state.last_step, most)  # Prunes and splits.
            accelerator.log(losses | {"lr": lr}, step=state.step)
            checkpointer.save_if_due()
    field.eval()
    if state.step >= TRIAL_STEPS and (
        cause := unexplained(
            lambda x: render(spec, field, x, 0.5).color, pixels, held_out, BACKGROUNDS[spec.background]
        )
    ):
        run.reject_model(cause)
    evaluate(run, field, state.step, held_out, split.is_held_out)


@torch.no_grad()
def render(spec: Spec, model: Model, camera: Camera, pixel_center: float | None = None) -> Shot:
    """What a camera sees: colours in front of the background, and depths. Both are on the CPU."""
    device, count = next(model.parameters()).device, camera.width * camera.height
    pixel_center = spec.pixel_center if pixel_center is None else pixel_center
    if isinstance(model, Splats):
        raster = model(model.viewpoint(camera, pixel_center))
        color = raster.on(BACKGROUNDS[spec.background]).clamp(0, 1).permute(1, 2, 0)
        return Shot(camera, color.cpu(), raster.depth.cpu())
    cameras = Cameras([camera], pixel_center, device)

    def colors_and_depths(part: slice) -> Tensor:
        ids = torch.arange(part.start, part.stop, device=device)
        rendering = model(cameras.rays(torch.zeros_like(ids), ids))
        return torch.cat([rendering.on(BACKGROUNDS[spec.background]), rendering.depth[:, None]], dim=1).cpu()

    chunks = Chunks(model.rays_on_a_cpu * (1 if device.type == "cpu" else ACCELERATOR_FACTOR))
    image = torch.cat(chunks.map(colors_and_depths, count)).view(camera.height, camera.width, 4)
    return Shot(camera, image[..., :3], image[..., 3])


def render_cameras(spec: Spec, model: Model, path: str | Path) -> dict[str, Shot]:
    """For a notebook: what each camera of a file in `transforms.json` form sees."""
    width, height = model.scene.image_size
    return {
        name: render(spec, model, camera)
        for name, camera in read_cameras(Path(path), (width, height), spec.camera_axes)
    }


def score(spec: Spec, model: Model, pixels: Pixels, index: int) -> tuple[dict[str, float], Shot, Tensor]:
    """A view's PSNR and SSIM, with its render and its [H, W, 3] truth. A view that is all masked has no scores."""
    shot, (rgba, counted) = render(spec, model, pixels.cameras[index]), pixels.image(index)
    truth = blend(rgba, BACKGROUNDS[spec.background])
    return image_scores(shot.color.numpy(), truth.numpy(), counted.numpy()) if counted.any() else {}, shot, truth


def assess(
    run: Run[Spec], model: Model, pixels: Pixels, most: int | None = None, folder: Path | None = None
) -> tuple[dict[str, dict[str, float]], dict[str, np.ndarray]]:
    """The scores of at `most` so many views, worst first, and pictures of a few. Renders are saved in `folder`."""
    paths, chosen = render_paths(folder or Path(), pixels.views), spread(len(pixels.views), most)
    indices = {pixels.views[index].name: index for index in chosen}
    pictured = [chosen[place] for place in spread(len(chosen), NUM_PICTURES)]
    for path, view in zip(paths if folder else [], pixels.views, strict=False):
        require_writable(path, made_from=[view.image])
    work = Results[tuple[dict[str, float], np.ndarray | None]](
        run, "Evaluating", sorted(indices), model, [view.image for view in pixels.views], lasting=folder is not None
    )
    for name in work.remaining():
        scores, shot, photo = score(run.spec, model, pixels, indices[name])
        if folder:
            write_png(paths[indices[name]], shot.image)
        work[name] = scores, shot.beside(photo) if indices[name] in pictured else None
    results = work.gather()
    items = {name: results[name][0] for name in sorted(results, key=lambda x: results[x][0].get("psnr", np.inf))}
    captions = {name: f"{paths[index].stem}: photo, render, depth" for name, index in indices.items()}
    return items, {captions[name]: picture for name, (_, picture) in results.items() if picture is not None}


def evaluate(run: Run[Spec], model: Model, step: int, pixels: Pixels | None, held_out: bool = True) -> None:
    """Score every held-out view, save its render, and write the report."""
    items, pictures = assess(run, model, pixels, folder=run.folder / "renders") if pixels else ({}, {})
    run.finish(step, means(items.values()), items, pictures, {"Renders": run.folder / "renders"}, ["predict"], held_out)


def restore(spec: Spec, checkpoint: Checkpoint, scene: Scene) -> Model:
    model = new_model(spec, scene, checkpoint)
    checkpoint.load_weights(model)
    return model.eval()


def load_run(path: str | Path) -> tuple[Spec, Model]:
    """For a notebook: the spec and the trained field, on the CPU, of a run or of one of its checkpoints."""
    spec, checkpoint = cli.open_run(Spec, path)
    return spec, restore(spec, checkpoint, Scene(**checkpoint.state["scene"]))


def main(argv: Sequence[str] | None = None) -> None:
    with cli.command_line():
        args, spec = cli.parse(Spec, __file__, __doc__, SPECS / "nerf", legacy, argv, (*cli.COMMANDS, "view"))
        with Run(args, spec, Accelerator(**accelerator_options(spec)), legacy.read_checkpoint) as run:
            inherit_poses(run.resume or spec.init_from, run.folder)
            if args.command == "train":
                return train(run)
            capture_of = partial(read_capture, spec, run.folder, keep_poses=bool(run.checkpoints.steps()))
            if args.command == "prepare":
                if args.output:
                    names_a_file(args.output, [".json"])
                return prepare_capture(capture_of(), args.output if run.is_main else None)
            if args.command == "evaluate" and args.input:
                return evaluate_renders(run, capture_of(), BACKGROUNDS[spec.background])

            def load() -> tuple[Checkpoint, Model]:
                checkpoint = run.checkpoint()
                if "shared" in checkpoint.state and spec.data and spec.data.exists():
                    restore_place(checkpoint, capture_of())
                scene = choose_scene(spec, checkpoint.state, capture_of, cameras_given=bool(args.input))
                return checkpoint, restore(spec, checkpoint, scene).to(run.accelerator.device)

            if args.command == "view":
                return view_in_browser(run, load, partial(render, spec), capture_of, BACKGROUNDS[spec.background])
            checkpoint, model = load()
            if args.command == "evaluate":
                if is_of_another_capture(checkpoint, capture := capture_of(), must_share_views=False):
                    raise UserError(
                        f"The cameras of {spec.data} are not where {checkpoint.path} learnt that they are, so they "
                        "are in another frame. Set `data` to the capture that it was trained on."
                    )
                split = split_views(spec, capture, [checkpoint], training=False)
                run.show_data(*describe_capture(capture, split.held_out))
                evaluate(run, model, checkpoint.step, Pixels(split.held_out, spec, "cpu"), split.is_held_out)
            elif args.command == "predict":
                Studio(run, model, partial(render, spec, model)).predict(args.output or run.folder / "predictions")
            elif run.is_main:
                file = legacy.write_checkpoint(args.output, checkpoint, spec.model_dump(mode="json"), model.scene)
                log.info(f"Checkpoint: {file}")


if __name__ == "__main__":
    main()
