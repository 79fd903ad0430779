"""A mesh of a scan from its own points, with a surface only where they give evidence."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from recipes.io.records import Surface
from recipes.models.scans.contour import WIDEST_CELL, contour
from recipes.models.scans.fitting import Fitted, follow
from recipes.models.scans.hull import Hull
from recipes.models.scans.orientation import is_one_sided, oriented
from recipes.models.scans.outline import Dipoles, representatives
from recipes.models.scans.patches import Patches
from recipes.models.scans.surface import DENSE, NUM_DIPOLES, bound_around
from recipes.models.scans.thinning import heavy_noise_of
from recipes.models.scans.trimming import Evidence

if TYPE_CHECKING:
    from trimesh import Trimesh

NUM_STAGES = 7
"""How often `advance` is called for a large scan."""
REACH = 0.6
"""A point vouches for the surface within this share of its patch's radius."""
WHOLE, WHOLE_IF_DOUBTFUL = 0.04, 0.1
"""A shape with less than this share unseen was scanned from all sides, and is closed."""
DOUBTFUL, UNSURE, NEARLY_WHOLE = 0.25, 0.15, 0.25
"""The winding number is tried first if the patches are doubtful, and second if unsure ones leave so little unseen."""
MIN_THICKNESS = 0.03
"""What the winding number encloses is a solid if it is thicker than this and the noise. Else it wraps a sheet."""
MARGIN = 0.12
"""Between the points and the box in which the surface ends."""


def surface_alone(
    scan: Surface,
    sensors: np.ndarray | None,
    origin: np.ndarray,
    resolution: int,
    closed: bool,
    advance: Callable[[], object] = lambda: None,
) -> tuple["Trimesh", float]:
    """The mesh and the scan's noise, for points in random order that lie in about the unit sphere.

    `sensors` are the [N, 3] places that the file says they were seen from, and `origin` is that of its coordinates.
    """
    from trimesh import Trimesh

    points = scan.points
    patches = Patches.of_cloud(scan.points)
    advance()
    normals, faces_sensor = oriented(patches, scan.normals, sensors, origin)
    advance()
    widths = patches.cell_widths()
    reach = (REACH * patches.least_radii)[patches.patch_of]
    noise = patches.thickness[patches.patch_of]
    margin = max(MARGIN, 2 * float(np.median(widths)))
    box = np.array([points.min(axis=0) - margin, points.max(axis=0) + margin])

    is_open = is_one_sided(patches, normals)
    hull = Hull(points, normals.sum(axis=0) if is_open else None, 2 * np.median(widths)) if closed else None

    def judged(field: Fitted) -> tuple[Evidence, float]:
        mesh = contour((lambda x: np.maximum(field(x), hull(x))) if hull else field, box, points, widths, resolution)
        advance()
        evidence = Evidence(mesh, points, reach)
        if hull:  # Far from the points a field is too faint to place the cut.
            unseen = evidence.vertices[rows := np.flatnonzero(evidence.gaps > evidence.reach)]
            cut = (field(unseen) < -0.02 * np.median(widths)) & (hull(unseen) > -WIDEST_CELL)
            evidence.vertices[rows[cut]] = hull.projected(unseen[cut])
        return evidence, field.noise

    def solid() -> tuple[Evidence, float] | None:
        """Patches cannot tell the two sides of a part that is thinner than they are. The winding number can."""
        heavy = heavy_noise_of(points)
        dipoles = Dipoles.of_cloud(representatives(points, NUM_DIPOLES, heavy), None, heavy)
        base = dipoles.enclosed(bound_around(points))
        found = judged(follow(points, dipoles.normals_at(points), widths, noise.clip(max=max(heavy, 0.01)), base))
        mesh = Trimesh(found[0].vertices, found[0].faces, process=False)
        is_solid = len(mesh.faces) and 2 * mesh.volume > max(MIN_THICKNESS, 1.5 * found[1]) * mesh.area
        return found if is_solid and found[0].unseen_share < whole else None

    doubt = patches.doubt.mean() if scan.normals is None else 0
    may_be_whole = not faces_sensor and (not is_open or (doubt > DOUBTFUL and len(points) < DENSE))
    whole = WHOLE_IF_DOUBTFUL if doubt > DOUBTFUL else WHOLE
    if not (may_be_whole and doubt > DOUBTFUL and (found := solid())):
        found = judged(follow(points, normals, widths, noise, advance=advance))
        if may_be_whole and UNSURE < doubt <= DOUBTFUL and WHOLE <= found[0].unseen_share < NEARLY_WHOLE:
            found = solid() or found
    evidence, usual_noise = found
    if closed or (may_be_whole and evidence.unseen_share < whole):
        mesh = Trimesh(evidence.vertices, evidence.faces, process=False)
        if may_be_whole and mesh.volume < 0:  # The file's normals face inward.
            mesh.invert()
    else:
        mesh = Trimesh(*evidence.trimmed(), process=False)
    mesh.remove_unreferenced_vertices()
    advance()
    return mesh, usual_noise
