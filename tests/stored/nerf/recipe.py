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
from pathlib import Path
from typing import Literal, Self

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from common import cli, draws
from common.batches import Cut
from common.checkpoints import Checkpoint
from common.clock import Clock
from common.console import log, progress
from common.devices import accelerator_options, compile_if_asked
from common.errors import UserError
from common.logbook import Logbook
from common.metrics import means
from common.profiling import Stopwatch
from common.run import Run
from common.schedules import Schedule
from recipes import SPECS
from recipes.data.meshes import write_ply
from recipes.data.outputs import short_names
from recipes.data.photos.bounds import is_of_another_capture, scene_for, view_depths
from recipes.data.photos.cameras import Camera, Cameras
from recipes.data.photos.captures import PhotoSpec, find_capture, prepare
from recipes.data.photos.flight import fly_through, write_video
from recipes.data.photos.fusion import fuse
from recipes.data.photos.images import Fitted
from recipes.data.photos.pixels import Pixels, blend
from recipes.data.photos.renders import Shot, refuse_to_replace, write_png
from recipes.data.photos.scores import image_scores
from recipes.data.photos.transforms import read_cameras
from recipes.data.photos.views import without_suffix
from recipes.legacy import nerf as legacy
from recipes.models.radiance.classic import ClassicField, ClassicSpec
from recipes.models.radiance.grid import GridField, GridSpec
from recipes.models.radiance.rendering import Draw, Rendering, Scene, distortion
from recipes.models.radiance.spheres import SpheresField, SpheresSpec

Model = GridField | ClassicField | SpheresField

BACKGROUNDS = {"black": 0.0, "white": 1.0}
ACCELERATOR_FACTOR = 128
"""Anything but a CPU renders this many times as many rays at once: for classic NeRF, a million samples."""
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
    """Adam's rate: a number or a schedule."""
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
    """Adam. Each group learns at `scale` times the spec's rate."""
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


def train_step(
    spec: Spec,
    model: Model,
    optimizer: torch.optim.Optimizer,
    pixels: Pixels,
    clock: Clock,
    cut: Cut,
    stopwatch: Stopwatch,
) -> dict[str, float]:
    """One update. Returns the loss, its terms and the rate."""
    accelerator, cropped = cut.accelerator, clock.step < spec.precrop_steps
    if spec.rays_from == "one_view" or cropped:
        ids = pixels.from_one_view(spec.batch_size, spec.precrop_share if cropped else 1, spec.seed, "view", clock.step)
    else:
        ids = clock.next_batch()
    rays, rgba, counted = pixels[ids.to(accelerator.device)]
    shares = counted / counted.sum().clamp(min=1)  # [R], of the whole batch's loss
    stopwatch.lap("data")

    for places in cut.parts(len(ids), list(model.parameters())):

        def draw(count: int, purpose: str, places: Tensor = places) -> Tensor:
            return draws.uniform(places, count, spec.seed, purpose, clock.step)

        with cut.retry_if_out_of_memory():
            with accelerator.autocast():
                rendering = model(rays[places], draw)
            stopwatch.lap("forward")
            losses = ray_losses(spec, model, rendering, rgba[places], draw, clock.step)
            terms = {name: (values * shares[places]).sum() for name, values in losses.items()}
            stopwatch.lap("loss")
            accelerator.backward(sum(terms.values()))
            cut.add(terms)
            stopwatch.lap("backward")
    values = cut.sum()

    rate = spec.lr.rate(clock)
    for group in optimizer.param_groups:
        group["lr"] = rate * group["scale"]
    optimizer.step()
    if isinstance(model, GridField):
        model.keep_up(clock.step + 1, optimizer)
    stopwatch.lap("update")
    return values | {"lr": rate}


def train(run: Run[Spec]) -> None:
    spec, accelerator = run.spec, run.accelerator
    start, capture = run.starting_point(), find_capture(run)
    pixels = Pixels(capture.train, spec, accelerator.device)
    held_out = Pixels(capture.test or capture.val, spec, "cpu") if capture.test or capture.val else None
    watched = Pixels(capture.val, spec, "cpu") if capture.val and capture.test and spec.eval_every else held_out
    # Weights mean something only in the scene that they were learnt in, so it comes along with them.
    source = start or (run.read(spec.init_from) if spec.init_from else None)
    strange = source and is_of_another_capture(source, capture, must_share_views=True)
    if start and strange:
        raise UserError(f"{start.path} learnt from other cameras than those of `data`. Name another --run.")
    scene = scene_for(run, None if strange else source, capture, pixels)
    model = new_model(spec, scene, source).to(accelerator.device)
    compile_if_asked(accelerator, model)
    optimizer = accelerator.prepare(new_optimizer(model))
    clock, split = Clock(spec, len(pixels)), "val" if capture.val else "test"
    log.info(f"{len(capture.train)} training views, with {len(pixels):,} pixels, of {scene}.")

    evaluations = {split: spec.eval_every if watched else None}
    with Logbook(run, model, optimizer, clock, start, evaluations, {"scene": asdict(scene)}) as book:
        max_rays = model.rays_on_a_cpu if accelerator.device.type == "cpu" else None
        samples_key = "grid.resolution" if spec.model == "grid" else f"{spec.model}.samples"
        cut = Cut(accelerator, spec.gradient_accumulation_steps, max_rays, samples_key, book.stop)
        while book.running:
            if book.due and watched:
                with book.scoring():
                    items, pictures = assess(run, model, watched, spec.val_views)
                    scores = {f"{split}/{name}": x for name, x in means(items.values()).items()}
                    book.record_scores(scores, -scores.get(f"{split}/psnr", 0), items, pictures)
            else:
                book.record_step(train_step(spec, model, optimizer, pixels, clock, cut, book.stopwatch))
    evaluate(run, model.eval(), clock.step, held_out)


@torch.no_grad()
def render(spec: Spec, model: Model, camera: Camera, pixel_center: float | None = None) -> Shot:
    """What a camera sees: colours in front of the background, and depths. Both are on the CPU."""
    device, count = next(model.parameters()).device, camera.width * camera.height
    cameras = Cameras([camera], spec.pixel_center if pixel_center is None else pixel_center, device)
    parts, chunk = [], model.rays_on_a_cpu * (1 if device.type == "cpu" else ACCELERATOR_FACTOR)
    for ids in torch.arange(count, device=device).split(chunk):
        rendering = model(cameras.rays(torch.zeros_like(ids), ids))
        parts.append(torch.cat([rendering.on(BACKGROUNDS[spec.background]), rendering.depth[:, None]], dim=1))
    image = torch.cat(parts).view(camera.height, camera.width, 4).cpu()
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
    chosen, items, shown = spread(len(pixels.views), most), {}, {}
    stems = short_names([without_suffix(view.name) for view in pixels.views])
    pictured = [chosen[place] for place in spread(len(chosen), NUM_PICTURES)]
    with progress("Evaluating", len(run.share(chosen)), show=run.is_main and folder is not None) as advance:
        for index in run.share(chosen):
            items[pixels.views[index].name], shot, truth = score(run.spec, model, pixels, index)
            if folder:
                write_png(folder / f"{stems[index]}.png", shot.image)
            if index in pictured:
                shown[f"{stems[index]}: photo, render, depth"] = shot.beside(truth)
            advance(stems[index])
    return dict(sorted(run.gather(items).items(), key=lambda item: item[1].get("psnr", np.inf))), run.gather(shown)


def evaluate(run: Run[Spec], model: Model, step: int, pixels: Pixels | None) -> None:
    """Score every held-out view, save its render, and write the report."""
    items, pictures = assess(run, model, pixels, folder=run.folder / "renders") if pixels else ({}, {})
    run.finish(step, means(items.values()), items, pictures, {"Renders": run.folder / "renders"}, ["predict"])


def shoot(
    run: Run[Spec], model: Model, cameras: list[Camera], title: str, center: float | None = None
) -> Iterator[Shot]:
    """Render cameras in order, each on one process. All processes must take all of the shots."""
    size = run.accelerator.num_processes
    with progress(title, -(-len(cameras) // size), show=run.is_main) as advance:
        for first in range(0, len(cameras), size):
            yield from gather_object(
                [render(run.spec, model, x, center) for x in run.share(cameras[first : first + size])]
            )
            advance()


def predict_views(run: Run[Spec], model: Model, folder: Path) -> None:
    """An image and its depths for each camera of the input files."""
    width, height = model.scene.image_size
    frames = [frame for file in run.args.input for frame in read_cameras(file, (width, height))]
    stems = short_names([name for name, _ in frames])
    refuse_to_replace(folder, stems)
    with progress("Rendering", len(run.share(frames)), show=run.is_main) as advance:
        for index in run.share(range(len(frames))):
            render(run.spec, model, frames[index][1]).write(folder, stems[index])
            advance(stems[index])
    log.info(f"Images and depths: {folder}")


def predict_tour(run: Run[Spec], model: Model, output: Path) -> None:
    """A video along a path through the capture, and a coloured mesh."""
    spec, views = run.spec, find_capture(run).train
    cameras = [Fitted.of(view, spec.downscale, spec.max_image_side).camera for view in views]
    both = output / "fly-through.mp4", output / "nerf-mesh.ply"
    asked = {".mp4": (output, None), ".ply": (None, output)}.get(output.suffix.lower(), both)
    video_file, mesh_file = asked[0] if spec.video_frames else None, asked[1] if spec.resolution else None
    if not (video_file or mesh_file):
        raise UserError(f"There is nothing to write to {output}: video_frames or resolution is 0.")
    if video_file:
        path = fly_through(cameras, view_depths(views)[:, 1], spec.video_frames)
        frames = (shot.image for shot in shoot(run, model, path, "Filming"))
        write_video(video_file if run.is_main else None, frames, path[0].width, path[0].height)
        log.info(f"Video: {video_file}")
    if mesh_file:
        chosen = [cameras[index] for index in spread(len(cameras), MESH_VIEWS)]
        chosen = [x.reduced(max(1, max(x.width, x.height) // (2 * spec.resolution))) for x in chosen]
        shots = list(shoot(run, model, chosen, "Measuring depths", center=0.5))
        if run.is_main:
            vertices, faces, colors = fuse(shots, model.scene, spec.resolution)
            if not len(faces):
                raise UserError("The field has no surface to make a mesh of. Train longer, or set resolution=0.")
            write_ply(mesh_file, vertices, faces, colors=colors)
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
        with Run(args, spec, Accelerator(**accelerator_options()), legacy.read_checkpoint) as run:
            if args.command == "train":
                return train(run)
            if args.command == "prepare":
                return prepare(run)
            checkpoint = run.checkpoint()
            model = restore(spec, checkpoint, scene_for(run, checkpoint)).to(run.accelerator.device)
            if args.command == "evaluate":
                capture = find_capture(run)
                if is_of_another_capture(checkpoint, capture, must_share_views=False):
                    log.warning(f"{checkpoint.path} learnt from other cameras of the same names. Check `data`.")
                if not (capture.test or capture.val):
                    log.warning("No view is held out, so these are scores of all views in `data`.")
                evaluate(run, model, checkpoint.step, Pixels(capture.test or capture.val or capture.train, spec, "cpu"))
            elif args.command == "predict":
                (predict_views if args.input else predict_tour)(run, model, args.output or run.folder / "predictions")
            elif run.is_main:
                file = legacy.write_checkpoint(args.output, checkpoint, spec.model_dump(mode="json"), model.scene)
                log.info(f"Checkpoint: {file}")


if __name__ == "__main__":
    main()
