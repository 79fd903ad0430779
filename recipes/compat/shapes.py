"""Finding shapes by a `Run`, where `ShapeSet` and `load_parts` now take a spec and a folder."""

from pathlib import Path
from typing import Any

from common.console import log
from common.errors import some
from common.run import Run
from recipes.compat.runs import past_of
from recipes.data.shapes.collection import ShapeSet, example_file, require_same_shapes, shapes_of_codes
from recipes.data.shapes.prepared import Shape
from recipes.data.shapes.tasks import Parts, load_parts, prepare_shapes


class Shapes(ShapeSet):
    def __init__(self, run: Run) -> None:
        super().__init__(run.spec, run.folder, run.args.output if run.args.command == "prepare" else None, past_of(run))
        self.run = run

    def for_training(self, note: dict[str, Any] | None = None) -> tuple[list[Shape], list[Shape]]:
        split = self.training_split()
        require_same_shapes(split.train, note)
        return split.train, split.held_out

    def for_evaluation(self) -> list[Shape]:
        return self.scoring_split().held_out

    @staticmethod
    def trained_on(run: Run, note: dict[str, Any] | None, count: int) -> list[Shape]:
        return shapes_of_codes(run.spec, run.folder, note, count)


def warn_of_leaks(test: list[Shape], note: dict[str, Any] | None) -> None:
    trained = {name.rpartition("/")[2] for name in (note or {}).get("train", [])}
    held_out = set((note or {}).get("test", []))
    if leaks := [s.name for s in test if s.name.rpartition("/")[2] in trained and s.name not in held_out]:
        log.warning(f"The checkpoint was trained on {some(leaks, 3)}, so these scores are not of unseen shapes.")


def example_input(shapes: list[Shape]) -> Path:
    return example_file(shapes) or Path("YOUR_CLOUD.ply")


def find_shapes(run: Run, training: bool) -> Parts:
    return load_parts(run.spec, run.folder, past_of(run), training)


def prepare(run: Run) -> None:
    prepare_shapes(run.spec, run.folder, run.args.output)
