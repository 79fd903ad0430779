"""NeRF (Mildenhall et al. 2020), FoV-NeRF (Deng et al. 2022) and a fast grid: new views of a scene from its photos.

    accelerate launch recipes/nerf.py --spec demo
    accelerate launch recipes/nerf.py --spec fast --set data=PHOTOS
    accelerate launch recipes/nerf.py predict --run runs/nerf/fast
    accelerate launch recipes/nerf.py --config configs/lego.txt

A field gives a density and a colour at each point. Adding up the light along a pixel's ray gives that pixel's colour,
and the field is trained until those match the photos.
"""

# Axes: R rays, S samples along a ray, H rows and W columns of an image.

from collections.abc import Iterator, Sequence
from dataclasses import asdict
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

from common import cli
from common.batches import MicroBatches, retry_on_out_of_memory
from common.checkpointer import Checkpointer
from common.checkpoints import Checkpoint
from common.console import log
from common.devices import accelerator_options, compile_if_asked
from common.errors import UserError
from common.files import require_writable
from common.memory import Chunks
from common.metrics import means
from common.resumable import Results
from common.run import Run
from common.schedules import Schedule
from common.state import TrainState
from recipes import SPECS
from recipes.data.listing import list_inputs
from recipes.data.naming import short_names
from recipes.data.photos.bounds import choose_scene, is_of_another_capture
from recipes.data.photos.cameras import Camera, Cameras
from recipes.data.photos.captures import PhotoSpec, prepare_capture, read_capture
from recipes.data.photos.flight import fly_through, read_tour, tour_note
from recipes.data.photos.images import Fitted
from recipes.data.photos.pixels import Pixels, blend
from recipes.data.photos.placement import view_depths
from recipes.data.photos.split import split_views
from recipes.data.photos.transforms import photos_named_in, read_cameras
from recipes.evaluation.images import image_scores
from recipes.legacy import nerf as legacy
from recipes.models.radiance.classic import ClassicField, ClassicSpec
from recipes.models.radiance.grid import GridField, GridSpec
from recipes.models.radiance.rendering import Draw, Rendering, Scene, distortion
from recipes.models.radiance.spheres import SpheresField, SpheresSpec
from recipes.outputs.fusion import fuse
from recipes.outputs.images import Shot, from_png, render_paths, to_png, write_png
from recipes.outputs.meshes import names_a_mesh, write_mesh
from recipes.outputs.video import write_video

Model = GridField | ClassicField | SpheresField

BACKGROUNDS = {"black": 0.0, "white": 1.0}
ACCELERATOR_FACTOR = 32
"""Anything but a CPU renders this many times as many rays at once, or fewer if its memory runs out."""
NUM_PICTURES = 8
MESH_VIEWS = 48


class Spec(PhotoSpec):
    model_keys = (
        *("model", "pixel_center", "spherify"),
        *(f"grid.{key}" for key in GridSpec.architecture),
        *(f"nerf.{key}" for key in ClassicSpec.architecture),
        *(f"spheres.{key}" for key in SpheresSpec.architecture),
    )
    input_keys = ("nerf.sampling", "background")
    inference_keys = ("val_views", "video_frames", "resolution", "test_every")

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
        if "Density_Reg" in self.loss and self.model == "grid":
            raise ValueError("loss has Density_Reg, which needs model: nerf or spheres")
        if 0 < self.resolution < 8:
            raise ValueError("resolution must be 8 or more, or 0 for no mesh")
        if self.roughness_weight and self.model != "grid":
            raise ValueError("roughness_weight needs model: grid")
        return self


def new_model(spec: Spec, scene: Scene, like: Checkpoint | None = None) -> Model:
    """A field with its first weights. A grid is as far grown as that in `like`."""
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
    spec: Spec, model: nn.Module, field: Model, pixels: Pixels, state: TrainState, micro_batches: MicroBatches
) -> dict[str, float]:
    """Leave the next batch's gradient on the `field`, of which `model` is the prepared form. Returns the losses."""
    accelerator, cropped = micro_batches.accelerator, state.step < spec.precrop_steps
    if spec.rays_from == "one_view" or cropped:
        ids = pixels.from_one_view(spec.batch_size, spec.precrop_share if cropped else 1, spec.seed, "view", state.step)
    else:
        ids = state.next_batch()
    rays, rgba, counted = pixels[ids.to(accelerator.device)]
    counted = counted * len(ids) / counted.sum().clamp(min=1)  # [R] with a mean of 1; a masked pixel has 0.

    for batch in micro_batches(ids):  # All but the last run under no_sync.
        with accelerator.autocast():
            rendering = model(rays[batch.positions], batch.uniform)
        losses = ray_losses(spec, field, rendering, rgba[batch.positions], batch.uniform, state.step)
        terms = {name: (values * counted[batch.positions]).mean() for name, values in losses.items()}
        loss = sum(terms.values())
        accelerator.backward(loss * batch.weight)
        batch.record(loss=loss, **terms)
    return micro_batches.means


def train(run: Run[Spec]) -> None:
    spec, accelerator = run.spec, run.accelerator
    start = run.starting_point()
    capture = read_capture(spec, run.folder, keep_poses=bool(run.checkpoints.steps()))
    # Weights mean something only in the scene that they were learnt in, so it comes along with them.
    sources = run.lineage(start)
    past = [x for x in sources if not is_of_another_capture(x, capture, must_share_views=True)]
    if start and not past:
        raise UserError(f"{start.path} learnt from other cameras than those of `data`. Name another --run.")
    split = split_views(spec, capture, past, training=True)
    require_writable(*render_paths(run.folder / "renders", split.held_out))
    pixels = Pixels(split.train, spec, accelerator.device)
    held_out = Pixels(split.held_out, spec, "cpu") if split.held_out else None
    watched = Pixels(capture.val, spec, "cpu") if capture.val and capture.test and spec.eval_every else held_out
    scene = choose_scene(spec, past[0].state if past else {}, lambda: capture, pixels)
    log.info(f"{len(split.train)} training views, with {len(pixels):,} pixels, of {scene}.")

    field = new_model(spec, scene, *sources).to(accelerator.device)
    compile_if_asked(accelerator, field)
    model, optimizer = accelerator.prepare(field, new_optimizer(field))
    state, max_rays = TrainState(spec, len(pixels)), field.rays_on_a_cpu if accelerator.device.type == "cpu" else None
    samples_key = "grid.resolution" if spec.model == "grid" else f"{spec.model}.samples"
    micro_batches = MicroBatches(accelerator, model, state, max_rays, samples_key)
    part = "val" if capture.val else "test"
    evaluations, toured = {part: spec.eval_every if watched else None}, spread(len(split.train), MESH_VIEWS)
    tour = tour_note([pixels.cameras[index] for index in toured], view_depths(split.train)[toured, 1])
    notes = {"scene": asdict(scene), "split": split.note, "tour": tour}

    with Checkpointer(run, model, optimizer, state, start, evaluations, notes) as checkpointer:
        while True:
            if checkpointer.should_evaluate and watched:
                with checkpointer.evaluating():
                    items, pictures = assess(run, field, watched, spec.val_views)
                    scores = means(items.values())
                    accelerator.log({f"{part}/{name}": x for name, x in scores.items()}, step=state.step)
                    checkpointer.record_evaluation(-scores.get("psnr", 0), items, pictures)
            if state.finished:
                break
            optimizer.zero_grad()
            losses = forward_backward(spec, model, field, pixels, state, micro_batches)
            lr = spec.lr.rate(state)
            for group in optimizer.param_groups:
                group["lr"] = lr * group.get("scale", 1)
            optimizer.step()
            state.advance(losses["loss"])
            if isinstance(field, GridField):
                field.keep_up(state.step, optimizer)  # Grows the grid, and updates the maps of empty space.
            accelerator.log(losses | {"lr": lr}, step=state.step)
            checkpointer.save_if_due()
    evaluate(run, field.eval(), state.step, held_out, split.is_held_out)


@torch.no_grad()
def render(spec: Spec, model: Model, camera: Camera, pixel_center: float | None = None) -> Shot:
    """What a camera sees: colours in front of the background, and depths. Both are on the CPU."""
    device, count = next(model.parameters()).device, camera.width * camera.height
    cameras = Cameras([camera], spec.pixel_center if pixel_center is None else pixel_center, device)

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
    return {name: render(spec, model, camera) for name, camera in read_cameras(Path(path), (width, height))}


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
    require_writable(*paths if folder else [])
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


def shoot(
    run: Run[Spec], model: Model, cameras: list[Camera], title: str, center: float | None = None, depths: bool = True
) -> Iterator[Shot]:
    """Render cameras, each on one process. The shots wait on disk, with colours in 8 bits, and come in order."""
    named = {f"view {k} from {x.position.round(3).tolist()}": x for k, x in enumerate(cameras)}
    work = Results[tuple[np.ndarray, Tensor]](run, title, list(named), model)
    for name in work.remaining():
        shot = render(run.spec, model, named[name], center)
        work[name] = to_png(shot.image), shot.depth if depths else torch.empty(0)
    return (Shot(x, from_png(png), depth) for x, (png, depth) in zip(cameras, work.in_order(), strict=True))


def predict_views(run: Run[Spec], model: Model, folder: Path) -> None:
    """An image and its depths for each camera of the input files."""
    if folder.suffix.lower() == ".mp4" or names_a_mesh(folder):
        raise UserError(f"--output {folder}: with --input, each camera gives an image. Name a folder, or drop --input.")
    (width, height), files = model.scene.image_size, list_inputs(run.args.input, (".json",))
    frames = [frame for file in files for frame in read_cameras(file, (width, height))]
    cameras = dict(zip(short_names([name for name, _ in frames]), (camera for _, camera in frames), strict=True))
    # Renders are named like the photos that their cameras took, so a careless --output would replace those.
    require_writable(*(path for stem in cameras for path in Shot.paths(folder, stem)), labels=photos_named_in(files))
    work = Results[None](run, "Rendering", list(cameras), model, files)
    for stem in work.remaining():
        render(run.spec, model, cameras[stem]).write(folder, stem)
        work[stem] = None
    log.info(f"Images and depths: {folder}")


def predict_tour(run: Run[Spec], model: Model, output: Path) -> None:
    """A video along a path through the capture, and a coloured mesh."""
    spec, is_video, is_mesh = run.spec, output.suffix.lower() == ".mp4", names_a_mesh(output)
    video_file = (output if is_video else output / "fly-through.mp4") if spec.video_frames and not is_mesh else None
    mesh_file = (output if is_mesh else output / "nerf-mesh.ply") if spec.resolution and not is_video else None
    if not (video_file or mesh_file):
        raise UserError(f"There is nothing to write to {output}: video_frames or resolution is 0.")
    require_writable(*filter(None, (video_file, mesh_file)))
    state = run.checkpoint_in_use.state if run.checkpoint_in_use else {}
    if state.keys() >= {"shared", "tour"} and spec.data and str(spec.data) == state["spec"]["data"]:
        cameras, depths = read_tour(state["tour"])  # A shared model comes without its photos.
    else:
        views = read_capture(spec, run.folder, keep_poses=bool(run.checkpoints.steps())).train
        cameras = [Fitted.of(view, spec.downscale, spec.max_image_side).camera for view in views]
        depths = view_depths(views)[:, 1]
    if video_file:
        path = fly_through(cameras, depths, spec.video_frames)
        frames = (shot.image for shot in shoot(run, model, path, "Filming", depths=False))
        if run.is_main:
            write_video(video_file, frames, path[0].width, path[0].height)
        log.info(f"Video: {video_file}")
    if mesh_file:
        chosen = [cameras[index] for index in spread(len(cameras), MESH_VIEWS)]
        chosen = [x.reduced(max(1, max(x.width, x.height) // (2 * spec.resolution))) for x in chosen]
        shots = shoot(run, model, chosen, "Measuring depths", center=0.5)
        if run.is_main:
            vertices, faces, colors = fuse(list(shots), model.scene, spec.resolution)
            if not len(faces):
                raise UserError("The field has no surface to make a mesh of. Train longer, or set resolution=0.")
            write_mesh(mesh_file, vertices, faces, colors)
            log.info(f"Mesh: {mesh_file}")


def spread(count: int, most: int | None) -> list[int]:
    """At most `most` of `range(count)`, evenly spaced."""
    return np.linspace(0, count - 1, min(count, most or count)).round().astype(int).tolist()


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
        args, spec = cli.parse(Spec, __file__, __doc__, SPECS / "nerf", legacy, argv)
        with Run(args, spec, Accelerator(**accelerator_options(spec)), legacy.read_checkpoint) as run:
            if args.command == "train":
                return train(run)
            capture_of = partial(read_capture, spec, run.folder, keep_poses=bool(run.checkpoints.steps()))
            if args.command == "prepare":
                return prepare_capture(capture_of(), args.output if run.is_main else None)
            checkpoint = run.checkpoint()
            scene = choose_scene(spec, checkpoint.state, capture_of, cameras_given=bool(args.input))
            model = restore(spec, checkpoint, scene).to(run.accelerator.device)
            if args.command == "evaluate":
                if is_of_another_capture(checkpoint, capture := capture_of(), must_share_views=False):
                    log.warning(f"{checkpoint.path} learnt from other cameras of the same names. Check `data`.")
                split = split_views(spec, capture, [checkpoint], training=False)
                evaluate(run, model, checkpoint.step, Pixels(split.held_out, spec, "cpu"), split.is_held_out)
            elif args.command == "predict":
                (predict_views if args.input else predict_tour)(run, model, args.output or run.folder / "predictions")
            elif run.is_main:
                file = legacy.write_checkpoint(args.output, checkpoint, spec.model_dump(mode="json"), model.scene)
                log.info(f"Checkpoint: {file}")


if __name__ == "__main__":
    main()
