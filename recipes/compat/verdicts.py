"""`Verdict`, which is now `ShapeScores`."""

from typing import Any

from recipes.evaluation import shapes
from recipes.evaluation.shapes import ShapeScores
from recipes.evaluation.shapes import sdf_error as sdf_error


class Verdict(ShapeScores):
    on: Any = vars(ShapeScores)["of"]


def summarize(verdicts: Any) -> Any:
    return shapes.summarize(verdicts)


def figures(verdicts: Any) -> Any:
    return shapes.figures(verdicts)


def worst_first(verdicts: Any) -> Any:
    return shapes.worst_first(verdicts)


def pictures_of(verdicts: Any, captions: dict[str, str]) -> Any:
    return shapes.pictures_of(verdicts, captions)
