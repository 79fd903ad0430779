"""FS-SDF with the five-level encoder, in float32, beside the plain version."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import cast

import torch
from accelerate import Accelerator
from torch import Tensor

from benchmarks.plain_metasdf import PlainFsSdf
from benchmarks.shapes import toy_shapes
from benchmarks.timing import DEVICE, Row, side_by_side
from common.batches import MicroBatches
from common.schedules import Schedule
from common.state import TrainState
from recipes import metasdf
from recipes.commands.few_shot import TrainingTasks
from recipes.data.shapes.prepared import Shape
from recipes.data.shapes.tasks import Tasks
from recipes.models.ifnet import EncoderSpec
from recipes.models.metasdf import MetaSDF

NUM_SHAPES = 2
PLAIN_CHUNK = 38_000
"""The original asks for its grid in chunks of this many points."""


def trainer(spec: metasdf.Spec, tasks: Tasks, accelerator: Accelerator) -> tuple[MetaSDF, Callable[[], float]]:
    """A model and a function that trains it for one step, as the recipe does, and returns the loss."""
    torch.manual_seed(0)
    training = cast(TrainingTasks, SimpleNamespace(draw=tasks.draw, count=len(tasks.shapes)))  # It needs no run.
    model = metasdf.MetaLearner(spec).to(accelerator.device)
    metasdf.calibrate(model, training, accelerator.device)
    wrapper, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), fused=True))
    state = TrainState(spec, len(tasks.shapes))
    micro_batches = MicroBatches(accelerator, wrapper, state, metasdf.part_size(spec, accelerator.device))

    def step() -> float:
        optimizer.zero_grad()
        loss = metasdf.forward_backward(spec, wrapper, training, state, micro_batches)["loss"]
        if state.reached(spec.pretrain) != model.meta_trained:
            optimizer.state.clear()
            model.meta_trained.logical_not_()
        optimizer.param_groups[0]["lr"] = spec.lr.rate(state)
        optimizer.step()
        state.advance(loss)
        return loss

    return model, step


def training_step(spec: metasdf.Spec, shapes: list[Shape], plain: bool) -> Callable[[], object]:
    tasks = Tasks(spec, shapes, DEVICE)
    places = torch.arange(len(shapes), device=DEVICE)
    model, step = trainer(spec, tasks, Accelerator())
    if not plain:
        return step
    copy = PlainFsSdf(model).to(DEVICE)
    context, queries = tasks.draw(places, places)
    optimizer = torch.optim.Adam(copy.parameters(), lr=1e-4)

    def plain_step() -> None:
        optimizer.zero_grad()
        copy.loss(context[..., :3], queries, spec.inner.divisor).backward()
        optimizer.step()

    return plain_step


def our_mesh(spec: metasdf.Spec, model: MetaSDF, context: Tensor) -> Callable[[], object]:
    return partial(metasdf.reconstruct, spec, model.to(DEVICE), context.to(DEVICE))


def their_chunk(model: MetaSDF, context: Tensor) -> Callable[[], object]:
    plain = PlainFsSdf(model).to(DEVICE).eval()
    clouds = context[None, :, :3].to(DEVICE)
    nodes = 128 * 256**2 + torch.arange(PLAIN_CHUNK, device=DEVICE)
    chunk = torch.stack(torch.unravel_index(nodes, (256,) * 3), dim=1) / 255 - 0.5
    weights = [tensor.detach() for tensor in plain.adapt(clouds, 8)]
    return torch.no_grad()(lambda: plain.decode(plain.features(clouds, chunk[None]), weights))


def mesh(shape: Shape) -> Row:
    rate = Schedule(kind="cosine", initial=3e-4)
    encoder = EncoderSpec(voxels=128)
    spec = metasdf.Spec(steps=60, pretrain=58, batch_size=1, encoder=encoder, points=3000, queries=2048, lr=rate)
    spec.inner = spec.inner.model_copy(update={"lr": 1e-7})
    model, step = trainer(spec, tasks := Tasks(spec, [shape], DEVICE), Accelerator())
    for _ in range(60):  # Enough for a real surface, on which the time depends.
        step()
    model = model.cpu().eval()
    context = tasks.test_context(0)[0].cpu()
    jobs = partial(our_mesh, spec, model, context), partial(their_chunk, model, context)
    ours, chunk = side_by_side(*jobs, rounds=3)
    num_chunks = math.ceil(256**3 / PLAIN_CHUNK)
    plain = replace(chunk, seconds=chunk.seconds * num_chunks)
    return Row("MetaSDF cloud to 256³ mesh, 128³ voxels", ours, plain, f"baseline: {num_chunks} × one chunk")


def rows() -> Iterator[Row]:
    with toy_shapes(NUM_SHAPES) as shapes:
        yield mesh(shapes[0])
        for voxels, points in ((32, 300), (128, 3000)):
            spec = metasdf.Spec(steps=100, encoder=EncoderSpec(voxels=voxels), points=points)
            ours, plain = side_by_side(*(partial(training_step, spec, shapes, x) for x in (False, True)), rounds=3)
            remark = f"{NUM_SHAPES} × {spec.queries:,} queries, {points:,} points"
            yield Row(f"MetaSDF meta-training step, {voxels}³ voxels", ours, plain, remark)
