"""The meshes of held-out shapes that `evaluate` scores: a model's own, or with `--input` another method's."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from torch import nn

from common.resumable import Results
from common.run import TRIAL_STEPS, Run
from recipes.commands.pictured import Pictured
from recipes.data.shapes.others import match_meshes, read_others
from recipes.data.shapes.prepared import Shape
from recipes.data.splits import seeded_share
from recipes.evaluation.panels import Panel
from recipes.evaluation.shapes import ShapeScores
from recipes.models.geometry import Frame
from recipes.outputs.meshes import MeshFiles

if TYPE_CHECKING:
    from trimesh import Trimesh


Scores = TypeVar("Scores")


def pictured_shapes(run: Run, shapes: list[Shape], count: int) -> Pictured:
    return Pictured(seeded_share([shape.name for shape in shapes], count, run.spec.split_seed))


def score_shapes(
    run: Run,
    model: nn.Module,
    step: int,
    shapes: list[Shape],
    assess: Callable[[Shape, MeshFiles], Scores],
) -> tuple[dict[str, Scores], MeshFiles]:
    """`assess` writes a shape's mesh and scores it."""
    by_name = {shape.name: shape for shape in shapes}
    files = MeshFiles(run.folder / "meshes", list(by_name)).check({x.name: x.sources() for x in shapes})
    sources = [file for shape in shapes for file in shape.sources()]
    work = Results[Scores](run, "Evaluating", sorted(by_name), model, sources, [ShapeScores, Panel])
    for name in work.remaining():
        work[name] = assess(by_name[name], files)
    results = work.gather()
    if step >= TRIAL_STEPS:
        run.failed |= files.missing()
    return results, files


def others_meshes(run: Run, shapes: list[Shape]) -> Iterator[tuple[Shape, Path, "Trimesh"]]:
    """This process's shapes, each with the other method's file and mesh."""
    files = match_meshes(run.args.input, shapes)
    for shape in run.share(shapes):
        frame = Frame() if run.spec.normalized else shape.frame() or Frame()
        mesh, is_there = read_others(files[shape.name], shape, frame)
        if not is_there:
            cause = f"it has another size or place than {shape.name}. If it is in the model's frame, set normalized."
            run.failed[str(files[shape.name])] = cause
        yield shape, files[shape.name], mesh
    run.failed = run.gather(run.failed)
