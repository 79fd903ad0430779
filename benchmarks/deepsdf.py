"""DeepSDF with the paper's decoder, in float32, beside the plain version.

python -m benchmarks.deepsdf [--whole-grid]
"""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from accelerate import Accelerator
from scipy.spatial import cKDTree
from torch import Tensor, nn

from benchmarks.plain_deepsdf import PlainDecoder, dense_grid, plain_step
from benchmarks.shapes import toy_shapes
from benchmarks.timing import seconds, show, side_by_side
from common.batches import Cut
from common.clock import Clock
from common.meshing import marching_cubes
from common.profiling import Stopwatch
from common.schedules import Schedule
from recipes import deepsdf
from recipes.data.sdf_samples import SampleStore
from recipes.models.deepsdf import ShapeSpace

NUM_SHAPES = 4
RESOLUTION = 256


def trainer(spec: deepsdf.Spec, store: SampleStore, accelerator: Accelerator) -> tuple[ShapeSpace, Callable[[], float]]:
    """A model and a function that trains it for one step, as the recipe does, and returns the loss."""
    torch.manual_seed(0)
    model = ShapeSpace(spec.decoder, spec.code_length, NUM_SHAPES).to(accelerator.device)
    groups = [{"params": list(model.decoder.parameters())}, {"params": [model.latents]}]
    optimizer = torch.optim.Adam(groups, fused=True)
    clock = Clock(spec, NUM_SHAPES)
    cut = Cut(accelerator, max_items=max(1, deepsdf.chunk_size(spec, accelerator.device) // spec.samples_per_shape))

    def step() -> float:
        loss = deepsdf.train_step(spec, model, optimizer, store, clock, cut, Stopwatch())["loss"]
        clock.advance(loss)
        return loss

    return model, step


def training_step(store: SampleStore, accelerator: Accelerator) -> None:
    spec, device = deepsdf.Spec(steps=100, batch_size=NUM_SHAPES), accelerator.device
    decoder, latents = PlainDecoder().to(device), nn.Embedding(NUM_SHAPES, 256, max_norm=1.0).to(device)
    optimizer = torch.optim.Adam([*decoder.parameters(), *latents.parameters()], lr=5e-4)
    shape_ids = torch.arange(NUM_SHAPES, device=device)
    samples = store.draw(shape_ids, torch.randint(1 << 30, (NUM_SHAPES, spec.samples_per_shape), device=device))
    plain = partial(plain_step, decoder, latents, optimizer, shape_ids, samples, 1e-4)
    times = side_by_side({"ours": trainer(spec, store, accelerator)[1], "plain": plain, "split": partial(plain, 16)})
    job = f"training step, {NUM_SHAPES} × {spec.samples_per_shape} samples"
    show(job, times["ours"], times["plain"])
    show("  the same, plain with --batch_split 16", times["ours"], times["split"])


def mesh(store: SampleStore, accelerator: Accelerator, whole_grid: bool) -> None:
    rate, device = Schedule(kind="cosine", initial=1e-3), accelerator.device
    spec = deepsdf.Spec(steps=400, samples_per_shape=512, clamp_prediction=False, decoder_lr=rate)
    model, step = trainer(spec, store, accelerator)
    for _ in range(400):  # Enough for a real surface, on which the time depends.
        step()
    code, decoder = model.latents.detach()[0], PlainDecoder().to(device).eval()
    decoder.copy_weights(model.decoder.state_dict())

    def field(points: Tensor) -> Tensor:
        return decoder(torch.cat([code.expand(len(points), -1), points], dim=1))

    ours = side_by_side({"ours": lambda: deepsdf.mesh_of(spec, model, code, RESOLUTION)}, rounds=3)["ours"]
    surface, job = deepsdf.mesh_of(spec, model, code, RESOLUTION), f"{RESOLUTION}³ mesh"
    if not whole_grid:
        plain = seconds(lambda: dense_grid(field, RESOLUTION // 4, device=device)) * 4**3
        return show(job, ours, plain, f"{len(surface.faces)} faces; plain timed on a 64th of the grid")
    grids = []
    plain = seconds(lambda: grids.append(dense_grid(field, RESOLUTION, device=device)))
    dense = marching_cubes(grids[0], 1.0)
    gap = max(cKDTree(a.vertices).query(b.vertices)[0].max() for a, b in ((dense, surface), (surface, dense)))
    show(job, ours, plain, f"{len(surface.faces)} and {len(dense.faces)} faces, at most {gap:.1e} apart")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--whole-grid", action="store_true", help="let the plain version finish, and compare surfaces")
    args, accelerator = parser.parse_args(), Accelerator()
    print(f"DeepSDF on {accelerator.device}, {torch.get_num_threads()} threads")
    with toy_shapes(NUM_SHAPES) as shapes:
        store = SampleStore(shapes, 1, accelerator.device)
    training_step(store, accelerator)
    mesh(store, accelerator, args.whole_grid)


if __name__ == "__main__":
    main()
