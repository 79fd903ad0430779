"""Scores of another method's meshes, by the same rules as a model's own: `evaluate --input`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from common.metrics import means
from common.run import Run
from recipes.data.shapes.others import match_meshes, read_others
from recipes.data.shapes.prepared import Shape
from recipes.data.splits import seeded_share
from recipes.evaluation.shapes import ShapeScores, pictures_of, summarize, worst_first
from recipes.evaluation.surfaces import occupancy_scores, panels_beside
from recipes.models.geometry import Frame

if TYPE_CHECKING:
    from trimesh import Trimesh


def evaluate_as_deepsdf(run: Run, shapes: list[Shape], num_pictures: int) -> None:
    files, results = match_meshes(run.args.input, shapes), {}
    for shape, mesh, pictured in _own_meshes(run, shapes, files, num_pictures):
        results[shape.name] = ShapeScores.of(mesh, shape, run.spec.f_score_distance, [], pictured)
    results, captions = run.gather(results), {name: str(file) for name, file in files.items()}
    run.finish(0, summarize(list(results.values())), worst_first(results), pictures_of(results, captions))


def evaluate_as_metasdf(run: Run, shapes: list[Shape], num_pictures: int) -> None:
    files, results = match_meshes(run.args.input, shapes), {}
    for shape, mesh, pictured in _own_meshes(run, shapes, files, num_pictures):
        (scores,) = occupancy_scores(shape, solid := shape.solid(), [mesh], run.spec.f_score_distance)
        results[shape.name] = scores, panels_beside(solid, mesh) if pictured else []
    results = dict(sorted(run.gather(results).items(), key=lambda item: -item[1][0]["chamfer_l1"]))
    items = {name: scores for name, (scores, _) in results.items()}
    run.finish(0, means(items.values()), items, {str(files[name]): x for name, (_, x) in results.items() if x})


def _own_meshes(
    run: Run, shapes: list[Shape], files: dict[str, Path], num_pictures: int
) -> Iterator[tuple[Shape, "Trimesh", bool]]:
    """This process's shapes, each with the other method's mesh and whether the report pictures it."""
    pictured = seeded_share(list(files), num_pictures, run.spec.split_seed)
    for shape in run.share(shapes):
        frame = Frame() if run.spec.normalized else shape.frame() or Frame()
        mesh, is_there = read_others(files[shape.name], shape, frame)
        if not is_there:
            cause = f"it has another size or place than {shape.name}. If it is in the model's frame, set normalized."
            run.failed[str(files[shape.name])] = cause
        yield shape, mesh, shape.name in pictured
    run.failed = run.gather(run.failed)
