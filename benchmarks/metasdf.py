"""FS-SDF with the five-level encoder, in float32, beside the plain version.

python -m benchmarks.metasdf
"""

import math
from collections.abc import Callable

import torch
from accelerate import Accelerator

from benchmarks.plain_metasdf import PlainFsSdf
from benchmarks.shapes import toy_shapes
from benchmarks.timing import show, side_by_side
from common.batches import Cut
from common.clock import Clock
from common.profiling import Stopwatch
from common.schedules import Schedule
from recipes import metasdf
from recipes.data.prepared import Shape
from recipes.data.tasks import Tasks
from recipes.models.ifnet import EncoderSpec
from recipes.models.metasdf import MetaSDF

NUM_SHAPES = 2
PLAIN_CHUNK = 38_000
"""The original asks for its grid in chunks of this many points."""


def trainer(spec: metasdf.Spec, tasks: Tasks, accelerator: Accelerator) -> tuple[MetaSDF, Callable[[], float]]:
    """A model and a function that trains it for one step, as the recipe does, and returns the loss."""
    torch.manual_seed(0)
    model = MetaSDF(spec.encoder, spec.decoder, spec.inner).to(accelerator.device)
    metasdf.calibrate(model, tasks, accelerator.device)
    optimizer, clock = torch.optim.Adam(model.parameters(), fused=True), Clock(spec, len(tasks.shapes))
    cut = Cut(accelerator, max_items=metasdf.part_size(spec, accelerator.device))

    def step() -> float:
        loss = metasdf.train_step(spec, model, optimizer, tasks, clock, cut, Stopwatch())["loss"]
        clock.advance(loss)
        return loss

    return model, step


def training_step(shapes: list[Shape], accelerator: Accelerator, voxels: int, points: int) -> None:
    spec = metasdf.Spec(steps=100, encoder=EncoderSpec(voxels=voxels), points=points)
    tasks, places = Tasks(spec, shapes, accelerator.device), torch.arange(NUM_SHAPES, device=accelerator.device)
    model, step = trainer(spec, tasks, accelerator)
    plain = PlainFsSdf(model).to(accelerator.device)
    optimizer, (context, queries) = torch.optim.Adam(plain.parameters(), lr=1e-4), tasks.draw(places, places)

    def plain_step() -> None:
        optimizer.zero_grad()
        plain.loss(context[..., :3], queries, spec.inner.divisor).backward()
        optimizer.step()

    times = side_by_side({"ours": step, "plain": plain_step}, rounds=3)
    show(
        f"meta-training step, {voxels}³, {points} points",
        times["ours"],
        times["plain"],
        f"{NUM_SHAPES} × {spec.queries} queries",
    )


def mesh(shapes: list[Shape], accelerator: Accelerator) -> None:
    rate, device = Schedule(kind="cosine", initial=3e-4), accelerator.device
    spec = metasdf.Spec(
        steps=60, pretrain=58, batch_size=1, encoder=EncoderSpec(voxels=128), points=3000, queries=2048, lr=rate
    )
    spec.inner = spec.inner.model_copy(update={"lr": 1e-7})
    tasks = Tasks(spec, shapes[:1], device)
    model, step = trainer(spec, tasks, accelerator)
    for _ in range(60):  # Enough for a real surface, on which the time depends.
        step()
    context, plain = tasks.test_context(0)[0], PlainFsSdf(model).to(device).eval()
    clouds, nodes = context[None, :, :3], torch.arange(128 * 256**2, 256**3, device=device)[:PLAIN_CHUNK]
    chunk, weights = torch.stack(torch.unravel_index(nodes, (256,) * 3), dim=1) / 255 - 0.5, plain.adapt(clouds, 8)
    times = side_by_side(
        {
            "ours": lambda: metasdf.reconstruct(spec, model, context),
            "adapt": lambda: plain.adapt(clouds, 8),
            "chunk": torch.no_grad()(lambda: plain.decode(plain.features(clouds, chunk[None]), weights)),
        },
        rounds=3,
    )
    num_chunks, num_faces = math.ceil(256**3 / PLAIN_CHUNK), len(metasdf.reconstruct(spec, model, context).faces)
    remark = f"{num_faces} faces; plain timed on 3 of its {num_chunks} chunks"
    show("cloud to 256³ mesh, 128³, 3000 points", times["ours"], times["adapt"] + num_chunks * times["chunk"], remark)


def main() -> None:
    accelerator = Accelerator()
    print(f"FS-SDF on {accelerator.device}, {torch.get_num_threads()} threads")
    with toy_shapes(NUM_SHAPES) as shapes:
        training_step(shapes, accelerator, voxels=32, points=300)
        training_step(shapes, accelerator, voxels=128, points=3000)
        mesh(shapes, accelerator)


if __name__ == "__main__":
    main()
