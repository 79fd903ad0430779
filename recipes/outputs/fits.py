"""What `predict` leaves beside its meshes: the table `fits.csv`, and a page that names each fit which failed."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from common.console import log
from common.errors import FailedChecks
from common.files import write_bytes
from common.markup import spreadsheet
from common.ownership import is_own, require_writable
from common.report.page import write_page
from common.spec import Settings
from recipes.data.shapes.codes import POSE_COLUMNS
from recipes.evaluation.fits import Fit
from recipes.io.inputs import FITS_TABLE
from recipes.outputs.meshes import NO_SURFACE, MeshFiles, decimated

if TYPE_CHECKING:
    from trimesh import Trimesh

NUM_PICTURES = 24
COLUMNS = ("name", "distance", "inlier_share")


class FitFiles:
    def __init__(self, meshes: MeshFiles, inputs: Sequence[Path], settings: Settings, advice: str) -> None:
        """Refuses now what could not be written later. `advice` follows the cause of each poor fit."""
        self.settings = settings.model_dump(mode="json")
        self.advice = advice
        self.meshes = meshes.check({str(path): [path] for path in inputs})
        self.table = meshes.folder / FITS_TABLE
        self.page = meshes.folder / ("fits.html" if (meshes.folder / "spec.json").exists() else "report.html")
        require_writable(self.table, self.page, made_from=())

    def write_mesh(self, name: str, mesh: "Trimesh", fit: Fit) -> Fit:
        fit.has_mesh = self.meshes.write(name, decimated(mesh, self.settings["scan"]["faces"]), fit.frame)
        return fit

    def finish(self, fits: dict[str, Fit], write: bool) -> None:
        """Only one process is to `write`. Raises `FailedChecks` if a mesh is missing, or is a poor fit."""
        by_stem = {self.meshes.stems[name]: fit for name, fit in fits.items()}
        failed = {stem: f"{'; '.join(fit.doubts)}. {self.advice}" for stem, fit in by_stem.items() if fit.doubts}
        failed |= {stem: NO_SURFACE for stem, fit in by_stem.items() if not fit.has_mesh}
        if write:
            self._write_table({stem: fit for stem, fit in by_stem.items() if fit.has_mesh})
            self._report({stem: fit for stem, fit in by_stem.items() if fit.panels}, failed)
        self.meshes.announce({name: True for name, fit in fits.items() if fit.has_mesh})
        if failed:
            raise FailedChecks(failed)

    def _write_table(self, fits: dict[str, Fit]) -> None:
        rows = self._earlier_rows(fits) + [_row(name, fit) for name, fit in fits.items()]
        columns = sorted(dict.fromkeys([*COLUMNS, *(key for row in rows for key in row)]), key=_place)
        writer = csv.DictWriter(content := io.StringIO(), columns, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        content.write(",".join(columns) + "\n")
        writer.writerows(rows)
        write_bytes(self.table, content.getvalue().encode(errors="backslashreplace"))

    def _report(self, fits: dict[str, Fit], failed: dict[str, str]) -> None:
        worst = sorted(fits, key=lambda x: (x not in failed, -fits[x].scores["distance_percent"]))
        for name in list(fits)[:NUM_PICTURES]:
            log.info(f"{name}: {_summary(fits[name].scores)}")
        log.info(f"Table: {self.table}")
        if fits or failed:
            items = {x: fits[x].scores for x in worst}
            pictures = {x: fits[x].panels for x in worst[:NUM_PICTURES]}
            write_page(self.page, "Fits", self.settings, items, pictures, failed, ranked_by="distance_percent")
            log.info(f"Report: {self.page}")

    def _earlier_rows(self, fits: dict[str, Fit]) -> list[dict[str, Any]]:
        """Those of meshes that an earlier command left in the folder."""
        if not is_own(self.table):
            return []
        header, *lines = self.table.read_text(encoding="utf-8").splitlines(keepends=True)
        rows = csv.DictReader(lines, header.strip().split(","), quoting=csv.QUOTE_NONNUMERIC)
        there = {spreadsheet(path.stem) for path in self.table.parent.iterdir()} - set(map(spreadsheet, fits))
        return [row for row in rows if row["name"] in there]


def _row(name: str, fit: Fit) -> dict[str, Any]:
    frame = fit.frame
    pose: Sequence[float] = [frame.scale, *np.broadcast_to(frame.offset, 3), *frame.turn(np.eye(3)).T.ravel()]
    row = {"name": spreadsheet(name), **{key: float(f"{value:.6g}") for key, value in fit.scores.items()}}
    row |= {"warning": "; ".join(fit.doubts)} | dict(zip(POSE_COLUMNS, map(float, pose), strict=True))
    return row | {f"code_{k}": float(f"{x:.9g}") for k, x in enumerate([] if fit.code is None else fit.code.tolist())}


def _place(column: str) -> int:
    return 3 if column.removeprefix("code_").isdecimal() else 2 if column in POSE_COLUMNS else column == "warning"


def _summary(scores: dict[str, float]) -> str:
    parts = [f"distance {scores['distance']:.3g} ({scores['distance_percent']:.2f} % of its size)"]
    parts += [f"inliers {scores['inlier_share']:.1%}"]
    parts += [f"code {scores['code_unusualness']:.2f} deviations from the mean"] if "code_unusualness" in scores else []
    return ", ".join(parts)
