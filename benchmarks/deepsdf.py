"""DeepSDF in float32, beside the plain version."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from benchmarks.plain_deepsdf import PlainDecoder, dense_grid, plain_fit, plain_step
from benchmarks.shapes import toy_shapes
from benchmarks.timing import DEVICE, Row, side_by_side
from common.batches import MicroBatches
from common.schedules import Schedule
from common.state import TrainState
from recipes import deepsdf
from recipes.data.shapes.observations import Observations
from recipes.data.shapes.prepared import Shape
from recipes.data.shapes.sdf_samples import SampleStore
from recipes.evaluation.shapes import ShapeScores
from recipes.models.deepsdf import Decoder, DecoderSpec, ShapeSpace

BATCH = 4
UNSEEN = 3
RESOLUTION = 256
PLAIN_CHUNK = 1 << 18
"""The original asks for its grid in chunks of this many points."""
PREPARED_SAMPLES = 500_000


def trainer(spec: deepsdf.Spec, store: SampleStore, accelerator: Accelerator) -> tuple[ShapeSpace, Callable[[], float]]:
    """A model and a function that trains it for one step, as the recipe does, and returns the loss."""
    model = deepsdf.new_model(spec, len(store.shapes)).to(accelerator.device)
    groups = [{"params": list(model.decoder.parameters())}, {"params": [model.latents]}]
    decoder, optimizer = accelerator.prepare(model.decoder, torch.optim.Adam(groups, fused=True))
    state = TrainState(spec, len(store.shapes))
    max_shapes = max(1, deepsdf.chunk_size(spec, accelerator.device) // spec.samples_per_shape)
    micro_batches = MicroBatches(accelerator, decoder, state, max_shapes)

    def step() -> float:
        optimizer.zero_grad()
        loss = deepsdf.forward_backward(spec, decoder, model, store, state, micro_batches)["loss"]
        for group, schedule in zip(optimizer.param_groups, (spec.decoder_lr, spec.code_lr), strict=True):
            group["lr"] = schedule.rate(state)
        optimizer.step()
        state.advance(loss)
        return loss

    return model, step


def trained(spec: deepsdf.Spec, shapes: list[Shape]) -> ShapeSpace:
    model, step = trainer(spec, SampleStore(shapes, 1, DEVICE), Accelerator())
    for _ in range(spec.steps or 0):
        step()
    return model.cpu().eval()


def as_plain(model: ShapeSpace) -> PlainDecoder:
    assert isinstance(model.decoder, Decoder)
    decoder = PlainDecoder(model.decoder.code_length, model.decoder.spec.dims[0])
    decoder.copy_weights(model.decoder.state_dict())
    return decoder.to(DEVICE).eval().requires_grad_(False)


def our_step(shapes: list[Shape]) -> Callable[[], object]:
    return trainer(deepsdf.Spec(steps=100, batch_size=BATCH), SampleStore(shapes, 1, DEVICE), Accelerator())[1]


def their_step(shapes: list[Shape], batch_split: int) -> Callable[[], object]:
    decoder = PlainDecoder().to(DEVICE)
    latents = nn.Embedding(BATCH, 256, max_norm=1.0).to(DEVICE)
    optimizer = torch.optim.Adam([*decoder.parameters(), *latents.parameters()], lr=5e-4)
    shape_ids = torch.arange(BATCH, device=DEVICE)
    keys = torch.randint(1 << 30, (BATCH, 16384), device=DEVICE)
    samples = SampleStore(shapes, 1, DEVICE).draw(shape_ids, keys)
    return partial(plain_step, decoder, latents, optimizer, shape_ids, samples, 1e-4, batch_split)


def training_step(shapes: list[Shape]) -> Iterator[Row]:
    jobs = partial(our_step, shapes), partial(their_step, shapes, 1), partial(their_step, shapes, 16)
    ours, whole, split = side_by_side(*jobs, multiplies=True)
    yield Row(f"DeepSDF training step, {BATCH} × 16,384 samples", ours, whole)
    yield Row("the same, beside `--batch_split 16`", ours, split)


def our_mesh(spec: deepsdf.Spec, model: ShapeSpace) -> Callable[[], object]:
    return partial(deepsdf.mesh_of, spec, model.to(DEVICE), model.latents.detach()[0], RESOLUTION)


def their_chunk(model: ShapeSpace, pieces: int) -> Callable[[], object]:
    decoder = as_plain(model)
    code = model.latents.detach()[0].to(DEVICE)

    def field(points: Tensor) -> Tensor:
        return decoder(torch.cat([code.expand(len(points), -1), points], dim=1))

    return partial(dense_grid, field, round(PLAIN_CHUNK ** (1 / 3)), PLAIN_CHUNK // pieces, DEVICE)


def mesh(shapes: list[Shape]) -> Iterator[Row]:
    rate = Schedule(kind="cosine", initial=1e-3)
    spec = deepsdf.Spec(steps=400, samples_per_shape=512, clamp_prediction=False, decoder_lr=rate)
    model = trained(spec, shapes)  # Enough for a real surface, on which the time depends.
    jobs = partial(our_mesh, spec, model), partial(their_chunk, model, 1), partial(their_chunk, model, 64)
    ours, *chunks = side_by_side(*jobs, rounds=3, multiplies=True)
    num_chunks = RESOLUTION**3 // PLAIN_CHUNK
    whole, split = (replace(chunk, seconds=chunk.seconds * num_chunks) for chunk in chunks)
    yield Row(f"DeepSDF {RESOLUTION}³ mesh", ours, whole, f"baseline: {num_chunks} × one chunk")
    yield Row(f"the same, beside chunks of {PLAIN_CHUNK // 64:,} points", ours, split)


def fitter(spec: deepsdf.Spec, model: ShapeSpace, shapes: list[Shape], folder: Path, name: str) -> Callable[[], None]:
    """Each call fits the next shape, and saves its code."""
    model = model.to(DEVICE)
    decoder = as_plain(model)
    numbers = count()

    def fit() -> None:
        samples = shapes[index := next(numbers)].samples()
        if name == "ours":
            code = deepsdf.fit(spec, model, Observations.of_samples(samples, None), spec.fit.steps)[0]
        else:
            code = plain_fit(decoder, spec.code_length, *(torch.from_numpy(x).to(DEVICE) for x in samples))
        np.save(folder / f"{name}-{index}.npy", code.cpu().numpy())

    return fit


def fit(shapes: list[Shape], unseen: list[Shape]) -> Row:
    """The paper's decoder cannot be trained on a CPU until it generalises, so this one is a quarter as wide."""
    rate = Schedule(kind="cosine", initial=2e-3)
    decoder = DecoderSpec(dims=(128,) * 8, dropout=())
    spec = deepsdf.Spec(
        steps=1000, batch_size=16, samples_per_shape=256, code_length=32, code_init_std=0.1, clamp_prediction=False
    ).model_copy(update={"decoder": decoder, "decoder_lr": rate, "code_lr": rate})
    model = trained(spec, shapes)
    chamfers = []
    with tempfile.TemporaryDirectory() as folder:
        jobs = [partial(fitter, spec, model, unseen, Path(folder), name) for name in ("ours", "plain")]
        ours, plain = side_by_side(*jobs, rounds=len(unseen), warm_ups=0)
        for name in ("ours", "plain"):
            codes = (torch.from_numpy(np.load(Path(folder, f"{name}-{k}.npy"))) for k in range(len(unseen)))
            meshes = (deepsdf.mesh_of(spec, model, code, 128) for code in codes)
            verdicts = (ShapeScores.of(mesh, shape, 0.02, []) for mesh, shape in zip(meshes, unseen, strict=True))
            chamfers.append(fmean(verdict.scores["chamfer_x1000"] for verdict in verdicts))
    return Row("DeepSDF fit of an unseen shape", ours, plain, "Chamfer × 1000: {:.3f} and {:.3f}".format(*chamfers))


def our_preparing(shape: Shape) -> Callable[[], object]:
    return partial(shape.prepare, PREPARED_SAMPLES)


def two_queries(shape: Shape) -> Callable[[], object]:
    import igl

    solid = shape.solid()
    points = np.random.default_rng(0).permutation(np.vstack(shape.samples()))[:, :3].astype(float)
    assert solid
    return lambda: (
        igl.point_mesh_squared_distance(points, solid.vertices, solid.boundary),
        igl.fast_winding_number(solid.vertices, solid.shell, points),
    )


def prepare(file: Path) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        (shape := Shape("any/any/any", Path(folder), file)).prepare(PREPARED_SAMPLES)
        ours, queries = side_by_side(partial(our_preparing, shape), partial(two_queries, shape))
    remark = f"{ours.seconds / queries.seconds:.2f} times libigl's two queries alone"
    return Row(f"DeepSDF `prepare`, {PREPARED_SAMPLES:,} samples", ours, queries, remark)


def rows(mesh_file: Path | None) -> Iterator[Row]:
    with toy_shapes(24 + UNSEEN) as shapes:
        yield from training_step(shapes[:BATCH])
        yield from mesh(shapes[:BATCH])
        yield fit(shapes[:-UNSEEN], shapes[-UNSEEN:])
        assert shapes[0].mesh
        yield prepare(mesh_file or shapes[0].mesh)
