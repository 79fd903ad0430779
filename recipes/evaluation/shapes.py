"""Scores in DeepSDF's convention, for one shape and over many."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch

from common.metrics import means
from common.report.pictures import new_figure
from recipes.data.shapes.prepared import SURFACE_POINTS, Shape
from recipes.evaluation.panels import Panel
from recipes.evaluation.surfaces import gaps_to, overlap_with
from recipes.models.geometry import Frame
from recipes.models.meshing import SignedDistance

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from trimesh import Trimesh


@dataclass
class ShapeScores:
    scores: dict[str, float]
    """As many as the shape's files allow."""
    distances: np.ndarray
    """From some points of each surface to the other surface."""
    fit_losses: list[float]
    panels: list[Panel] = field(default_factory=list)
    """For the report, if the shape is pictured."""

    @classmethod
    def of(cls, mesh: "Trimesh", shape: Shape, near: float, fit_losses: list[float]) -> "ShapeScores":
        """`mesh` is in the unit sphere, and `near` is the F-score's distance there."""
        scores = {}
        distances = np.empty(0)
        if surface := shape.surface():
            gaps = gaps_to(surface, mesh, SURFACE_POINTS)
            distances = np.concatenate([gaps.accuracy[::30], gaps.completeness[::30]])
            scores["chamfer_x1000"] = 1000 * gaps.chamfer()
            scores["chamfer_x1000_own_units"] = 1000 * gaps.chamfer() / (shape.frame() or Frame()).scale ** 2
            scores["f_score"] = gaps.f_score(near)
            if gaps.normal_consistency is not None:
                scores["normal_consistency"] = gaps.normal_consistency
        if solid := shape.solid():
            scores["iou"] = overlap_with(solid, mesh)
        return cls(scores, distances, fit_losses)

    @property
    def error(self) -> float:
        """That by which shapes are ranked."""
        return self.scores.get("chamfer_x1000", self.scores.get("sdf_error", 0))


@torch.no_grad()
def sdf_error(sdf: SignedDistance, samples: tuple[np.ndarray, np.ndarray], band: float, device: torch.device) -> float:
    """The mean clamped error on some of a shape's samples, half of them inside."""
    rows = np.vstack([half[np.linspace(0, len(half) - 1, 4096).astype(int)] for half in samples])
    points, true_sdf = torch.from_numpy(rows).to(device).split(3, dim=1)
    return (sdf(points).clamp(-band, band) - true_sdf[:, 0].clamp(-band, band)).abs().mean().item()


def summarize(results: list[ShapeScores]) -> dict[str, float]:
    """Means, the spread of Chamfer distances over shapes, and that of distances over points."""
    summary = means(result.scores for result in results)
    if chamfers := [result.scores["chamfer_x1000"] for result in results if len(result.distances)]:
        distances = np.concatenate([result.distances for result in results])
        summary["chamfer_x1000_median"] = float(np.median(chamfers))
        for name, values in (("chamfer_x1000", np.array(chamfers)), ("point_distance", distances)):
            summary |= {f"{name}_p{percent}": float(np.percentile(values, percent)) for percent in (75, 90, 99)}
    return summary


def figures(results: list[ShapeScores]) -> dict[str, "Figure"]:
    drawn = {}
    if len(distances := np.concatenate([result.distances for result in results])):
        drawn["point_distances"] = _violin(distances, "distance to the other surface")
    if curves := [np.array(result.fit_losses) for result in results if result.fit_losses]:
        drawn["fits"] = _curves(curves, "step of the fit", "loss")
    return drawn


def worst_first(results: dict[str, ShapeScores]) -> dict[str, dict[str, float]]:
    """Each shape's scores, for the report."""
    return {name: results[name].scores for name in sorted(results, key=lambda name: -results[name].error)}


def _violin(values: np.ndarray, label: str) -> "Figure":
    """The spread of `values`, with marks at the 50th, 75th, 90th and 99th percentile."""
    figure = new_figure(3.2)
    axes = figure.subplots()
    axes.violinplot(np.quantile(values, np.linspace(0, 1, 2001)), quantiles=[0.5, 0.75, 0.9, 0.99])
    axes.set(ylabel=label, xticks=[])
    return figure


def _curves(lines: list[np.ndarray], x_label: str, y_label: str) -> "Figure":
    figure = new_figure()
    axes = figure.subplots()
    for line in lines:
        axes.semilogy(line, linewidth=1)
    axes.set(xlabel=x_label, ylabel=y_label)
    return figure
