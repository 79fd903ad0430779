"""How well a predicted mesh explains its input, where there is no ground truth."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from recipes.data.shapes.scanned import Scan
from recipes.evaluation.panels import Panel
from recipes.models.geometry import Frame, colours_of
from recipes.models.scans.shape_prior import ShapePrior
from recipes.models.scans.surface import DENSE

if TYPE_CHECKING:
    from trimesh import Trimesh

NUM_POINTS = 5000
NEAR = 0.01
"""An inlier lies within this share of the mesh's longest side, or within three times the scan's noise."""
MAX_DISTANCE, MAX_MODEL_DISTANCE = 0.015, 0.017
"""Shares of the longest side. Unseen shapes of a trained kind lay within 0.012 of their codes', others beyond 0.026."""
MIN_INLIERS = 0.6
MIN_SEEN = 0.2
MAX_UNUSUALNESS = 2.7
MIN_POINTS = 50
MIN_DEPTH = 0.015
MIN_SEEN_OF_WHOLE = (0.65, 0.88)
"""For a sparse scan and for a dense one."""
MANY_FACES = 50_000
GREY = (205, 205, 205)


@dataclass
class Fit:
    """One predicted shape. Its scores are the columns of fits.csv."""

    frame: Frame
    """From the input's own units to the model's."""
    code: Tensor | None = None
    scores: dict[str, float] = field(default_factory=dict)
    doubts: list[str] = field(default_factory=list)
    panels: list[Panel] = field(default_factory=list)
    has_mesh: bool = False

    def towards(self, other: "Fit", share: float) -> tuple[Tensor, Frame]:
        assert self.code is not None
        assert other.code is not None
        return self.code.cpu().lerp(other.code.cpu(), share), self.frame.towards(other.frame, share)

    def measure(
        self, scan: Scan, mesh: "Trimesh", noise: float = 0.0, unrefined: "Trimesh | None" = None, whole: bool = False
    ) -> "Fit":
        """Set a mesh beside its scan, both in the model's frame, and give it the scan's colours.

        `unrefined` is the model's own shape. `whole` says that the method cannot complete a partial scan.
        """
        from matplotlib import colormaps
        from scipy.spatial import cKDTree
        from trimesh.sample import sample_surface

        if not len(mesh.faces):
            return self
        points = scan.points[:NUM_POINTS]
        side = mesh.extents.max()
        distances = distances_to(mesh, points, len(mesh.faces) > MANY_FACES)
        near = max(NEAR * side, 3 * noise)
        inliers = np.mean(distances < near)
        tree = cKDTree(scan.points, balanced_tree=False)
        if scan.colours is not None:
            mesh.visual.vertex_colors = scan.colours[tree.query(mesh.vertices, eps=0.2)[1]]
        gaps = tree.query(sample_surface(mesh, 2000, seed=0)[0])[0]
        spacings = tree.query(points, 4)[0][:, 3]
        # A thin shell around an open scan is all near the points, but has twice the area that they stand for.
        area = len(scan.points) * np.pi / 3 * np.mean(np.minimum(spacings, 0.3 * side) ** 2)
        seen = min(np.mean(gaps < max(0.05 * side, np.median(spacings))), area / mesh.area)
        self.scores |= {
            "distance": distances.mean() / self.frame.scale,
            "distance_percent": 100 * distances.mean() / side,
            "inlier_share": inliers * (1 - scan.num_outliers / max(1, scan.num_read)),
            "points_left_out": scan.num_outliers,
            "seen_share": seen,
            "noise_percent": 100 * noise / side,
        }
        if inliers < MIN_INLIERS or distances.mean() > MAX_DISTANCE * side + noise:
            self.doubts.append(f"its points lie {distances.mean() / side:.1%} of its size from the mesh")
        spreads = np.linalg.svd(points - points.mean(axis=0), compute_uv=False)
        if len(points) < MIN_POINTS:
            self.doubts.append(f"it has only {len(points)} points")
        elif spreads[2] < MIN_DEPTH * spreads[0] and (whole or self.code is not None):
            self.doubts.append("its points lie nearly in one plane")
        if scan.num_outliers > 0.3 * scan.num_read:
            self.doubts.append(f"{scan.num_outliers / scan.num_read:.0%} of its points were left out as outliers")
        if seen < (MIN_SEEN_OF_WHOLE[len(scan.points) >= DENSE] if whole else MIN_SEEN):
            self.doubts.append(f"its points cover only {seen:.0%} of the mesh")
        if unrefined is not None and len(unrefined.faces):
            off = distances_to(unrefined, points).mean() / np.ptp(points, axis=0).max()
            self.scores["model_distance_percent"] = 100 * off
            if np.sqrt(max(0, off**2 - (distances.mean() / side) ** 2)) > MAX_MODEL_DISTANCE:
                self.doubts.append(f"the model's own shape lies {off:.1%} of the scan's size from it")
        view = Frame.around(np.vstack([mesh.vertices, points]))
        colours = colormaps["turbo"](distances / (2 * near))
        panel = Panel.of_mesh("mesh", GREY, view.normalize(mesh.vertices), mesh.faces, colours_of(mesh))
        dotted = replace(panel, vertex_colours=None).with_dots(view.normalize(points), 255 * colours[:, :3])
        self.panels = [dotted, panel]
        dotted.label = f"input by error: red is {200 * near / side:.0f} %"
        return self

    def rate_code(self, prior: ShapePrior, judged: bool = False) -> "Fit":
        """Only a code that was fitted under the `prior` can be `judged` by it."""
        assert self.code is not None
        unusualness = prior.unusualness(self.code)
        self.scores |= {"code_norm": self.code.norm().item(), "code_unusualness": unusualness}
        if judged and unusualness > MAX_UNUSUALNESS:
            self.doubts.append(f"its code is {unusualness:.1f} standard deviations from the training shapes' mean")
        return self


FIT_CLASSES = (Fit, Frame, Panel)


def distances_to(mesh: "Trimesh", points: np.ndarray, quick: bool = False) -> np.ndarray:
    """[N] exact distances to the triangles. A `quick` search takes only those at the points' nearest vertices."""
    import igl
    from scipy.spatial import cKDTree

    vertices = np.array(mesh.vertices, np.float64)
    faces = np.array(mesh.faces, np.int64)
    if quick:
        near = np.zeros(len(vertices), bool)
        near[cKDTree(vertices, balanced_tree=False).query(points, 3)[1]] = True
        faces = faces[near[faces].any(axis=1)]
    return np.sqrt(igl.point_mesh_squared_distance(np.array(points, np.float64), vertices, faces)[0])
