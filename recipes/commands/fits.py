"""From each input to a mesh: the loop of the shape recipes' `predict`, and that command without a model."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from torch import nn

from common.console import progress
from common.errors import UserError
from common.resumable import Results
from common.run import Run
from recipes.data.shapes.scanned import Scan, require_scan
from recipes.evaluation.fits import FIT_CLASSES, Fit
from recipes.io.clouds import GEOMETRY_SUFFIXES
from recipes.io.inputs import list_inputs
from recipes.models.scans.alone import NUM_STAGES, surface_alone
from recipes.outputs.fits import FitFiles
from recipes.outputs.meshes import MeshFiles

if TYPE_CHECKING:
    from trimesh import Trimesh

Seen = TypeVar("Seen")
LONG_JOB = 50_000
"""A scan with more points gets a progress bar of its own."""


def shape_inputs(run: Run) -> list[Path]:
    """The meshes and clouds that `--input` names, each once."""
    return list(dict.fromkeys(list_inputs(run.args.input, GEOMETRY_SUFFIXES)))


def fit_each(
    run: Run,
    model: nn.Module | None,
    inputs: Sequence[Path],
    read: Callable[[Path], Seen],
    fit: Callable[[Seen], tuple["Trimesh", Fit]],
    files: FitFiles,
) -> dict[str, Fit]:
    """Write each input's mesh. All are read before the first is fitted, so that a bad one is refused at once."""
    work = Results[Fit](run, "Fitting", list(map(str, inputs)), model, inputs, FIT_CLASSES)
    seen = {name: read(Path(name)) for name in work.to_do}
    for name in work.remaining():
        work[name] = files.write_mesh(name, *fit(seen.pop(name)))
    return work.gather()


def predict_without_prior(run: Run) -> None:
    """A mesh for each input, from its own points alone."""
    spec = run.spec
    inputs = shape_inputs(run)
    if run.args.command != "predict" or not inputs:
        raise UserError("With prior: false there is no model. Run predict with --input and one or more clouds.")
    meshes = MeshFiles.of_inputs(run.args.output or run.folder / "predictions", inputs)
    files = FitFiles(meshes, inputs, spec, "A sparse scan needs a model trained on shapes like it.")

    def fit(scan: Scan) -> tuple["Trimesh", Fit]:
        with progress("Meshing", NUM_STAGES, show=run.is_main and len(scan.points) > LONG_JOB) as advance:
            origin = scan.frame.normalize(np.zeros(3))
            mesh, noise = surface_alone(scan, scan.sensors, origin, spec.resolution, spec.scan.closed, advance)
        return mesh, Fit(scan.frame).measure(scan, mesh, noise)

    read = partial(require_scan, spec=spec.scan, viewpoint=spec.viewpoint)
    files.finish(fit_each(run, None, inputs, read, fit, files), run.is_main)
