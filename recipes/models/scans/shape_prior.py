"""The shape of a learnt space that best explains a scan: its pose, its code, and a smooth deformation beyond the code.

All three have Gaussian priors, and are found together by Gauss-Newton steps. Each step is the posterior mean of a
Gaussian process on the scan's points, whose evidence then says which of many starts to believe.

Axes: K candidates, N rows, L code length. A scan comes in the unit sphere around its own points, as rows of x, y, z
and the lowest and highest distance there. Only the decoder runs on its device; the rest is small, and on the CPU.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import UserError
from common.memory import Chunks
from recipes.io.records import Surface
from recipes.models.deepsdf import NUM_BENDS, bent
from recipes.models.meshing import extract_mesh
from recipes.models.scans.registration import Poses, Templates, distinct, random_starts, search
from recipes.models.scans.splines import SplineField

NUM_TEMPLATES = 8
STAGES = ((32, 160, 10), (5, 400, 9), (1, 1200, 9))
"""Candidates, rows and steps."""
DEFORMATIONS = ((0.3, 0.022), (0.07, 0.005))
"""The width and the size of each part of the deformation."""
POSE_STEP = 0.1
FIRST_NOISE = 0.006
NOISES = (1e-3, 0.05)
TAILS = 4.0
"""Errors follow Student's t with this many degrees of freedom."""
CODE_FLOOR, BEND_SHARE = 0.1, 0.2
"""Variance added to the codes' own: this share of their mean one, and this share of that of `warp` in training."""
MAX_SYMMETRY = 0.9
TURN_COST, UNSEEN_COST = 0.15, 0.5
"""Per row: the evidence that a turned scan needs over an upright one, and the weight of −log(share seen)."""


@dataclass
class Candidates:
    poses: Poses
    templates: Tensor
    """[K] the template that each began from."""
    deviations: Tensor
    """[K, L] codes, as standard deviations from the mean."""
    noise: Tensor
    """[K] standard deviations of the scan's errors."""
    coefficients: Tensor
    """[K, N, 3]: the deformation is a sum of kernels at the rows, with these weights."""
    anchoring: Poses
    """Where the scan lay when those kernels were set up."""

    def __getitem__(self, index: Tensor | list[int]) -> "Candidates":
        return Candidates(*(getattr(self, field.name)[index] for field in fields(self)))


def kernel(points: Tensor, others: Tensor, exact: bool = True) -> Tensor:
    """[..., N, M] covariances of each coordinate of the deformation: a sum of Matérn kernels."""
    mode = "donot_use_mm_for_euclid_dist" if exact else "use_mm_for_euclid_dist"
    gaps = torch.cdist(points, others, compute_mode=mode) * 3**0.5
    return torch.stack([size**2 * (1 + gaps / width) * (-gaps / width).exp() for width, size in DEFORMATIONS]).sum(0)


class ShapePrior:
    """A decoder, and a Gaussian over its codes."""

    def __init__(self, decoder: nn.Module, codes: Tensor, warp: float, band: float) -> None:
        """`codes` are the [S, L] trained ones, and `band` is the distance up to which the decoder was trained."""
        self.decoder = decoder
        self.warp = warp
        self.band = band
        self.device = codes.device
        self.codes = codes.detach().cpu()
        self.mean = self.codes.mean(dim=0)
        self.covariance = (self.codes - self.mean).double().T @ (self.codes - self.mean).double() / len(codes)
        self._chunks = Chunks(2048 if self.device.type == "cpu" else 1 << 16)

    @cached_property
    def _modes(self) -> Tensor:
        """[L, L] directions in which the training codes vary, widest first, each one standard deviation long."""
        variances, directions = torch.linalg.eigh(self.covariance)
        directions = directions * directions.gather(0, directions.abs().argmax(dim=0, keepdim=True)).sign()
        return (directions * variances.clamp(min=0).sqrt()).T.flip(0).float()

    def along_mode(self, index: int, deviations: float) -> Tensor:
        return self.mean + deviations * self._modes[index]

    def sample(self, random: np.random.Generator) -> Tensor:
        return self.mean + torch.from_numpy(random.normal(size=len(self.mean))).float() @ self._modes

    def unusualness(self, code: Tensor) -> float:
        """The root mean square of a code's deviations from the mean, in standard deviations."""
        return self._deviations_of(code.cpu()[None]).square().mean().sqrt().item()

    @torch.no_grad()
    def distances(self, code: Tensor, points: Tensor) -> Tensor:
        """[N] for an [L] code and [N, 3] points."""
        code = code.to(self.device)[None]
        points = points.to(self.device)[None]
        parts = self._chunks.map(lambda part: self.decoder(code, points[:, part])[0].cpu(), points.shape[1])
        return torch.cat([torch.empty(0), *parts])

    @cached_property
    def typical(self) -> tuple[Tensor, list[Surface]]:
        """A few training codes that stand for all, and their surfaces. Those that have none are left out."""
        from scipy.cluster.hierarchy import fcluster, ward

        codes = self.codes[:: -(-len(self.codes) // 2000)]
        if len(codes) > NUM_TEMPLATES:
            groups = torch.from_numpy(fcluster(ward(codes.numpy()), NUM_TEMPLATES, "maxclust"))
            members = [codes[groups == group] for group in groups.unique()]
            codes = torch.stack([x[(x - x.mean(dim=0)).norm(dim=1).argmin()] for x in members])
        meshes = [extract_mesh(partial(self.distances, code), 33, trusted=self.band) for code in codes]
        surfaces = []
        for mesh in (mesh.subdivide() for mesh in meshes if len(mesh.faces)):
            surfaces.append(Surface(np.array(mesh.triangles_center), np.array(mesh.face_normals)))
        return codes[[len(mesh.faces) > 0 for mesh in meshes]], surfaces

    @cached_property
    def _templates(self) -> Templates:
        return Templates(self.typical[1])

    @cached_property
    def _mirror(self) -> tuple[Tensor, float]:
        """The [3] signs of the axis along which the shapes are most alike to their mirror images, and how alike:
        from 0, where a mirror image differs as much as another shape does, to MAX_SYMMETRY."""
        if len(self.typical[1]) < 2:
            return torch.ones(3), 0.0
        marks = self._templates.marks
        which = torch.arange(len(self.typical[1]))
        mirrors = 1 - 2 * torch.eye(3)
        between = self._templates.distances(which.roll(1), marks)[0].square().mean()
        lopsided = torch.stack([self._templates.distances(which, marks * x)[0].square().mean() for x in mirrors])
        return mirrors[lopsided.argmin()], (1 - 2 * lopsided.min() / between).nan_to_num().clamp(0, MAX_SYMMETRY).item()

    @cached_property
    def _root(self) -> Tensor:
        """[L, L]: a code is the mean plus this times its deviations."""
        variances = torch.full_like(self.mean, max(1e-6, CODE_FLOOR * self.covariance.diagonal().mean().item()))
        if self.warp:
            mirror, symmetry = self._mirror
            bends = torch.eye(NUM_BENDS)
            probe = torch.tensor([0.3, 0.5, 0.7]).expand(NUM_BENDS, 1, 3)
            lopsided = (bent(probe * mirror, bends) * mirror - bent(probe, bends)).norm(dim=(1, 2)) > 1e-6
            variances[-NUM_BENDS:] += BEND_SHARE * self.warp**2 / 3 * (1 - symmetry * lopsided)
        return torch.linalg.cholesky(self.covariance + variances.diag()).float()

    def _deviations_of(self, codes: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self._root, (codes - self.mean).T, upper=False).T

    def code_of(self, found: Candidates) -> Tensor:
        return self.mean + found.deviations @ self._root.T

    def fit(self, rows: Tensor, free: Tensor, num_starts: int, deform: bool, random: np.random.Generator) -> Candidates:
        """The best candidate for [N, 5] rows in random order. `free` says which parts of the pose are sought."""
        if not self.typical[1]:
            raise UserError("No surface was found for the training shapes themselves. Train longer.")
        points = rows[rows[:, 3:].eq(0).all(dim=1), :3]
        poses, which = search(self._templates, random_starts(num_starts, free, 0.3, random), points, free, STAGES[0][0])
        noise = torch.full((len(poses),), FIRST_NOISE)
        coefficients = torch.zeros(len(poses), 0, 3)
        found = Candidates(poses, which, self._deviations_of(self.typical[0])[which], noise, coefficients, poses)
        for stage, (count, num_rows, num_steps) in enumerate(STAGES):
            found = found[distinct(found.poses, points, count, 0.05)] if stage else found
            found, costs = self._descend(found, rows[:num_rows], free, num_steps, deform, fit_noise=stage > 0)
            turned = found.poses.rotation.diagonal(dim1=1, dim2=2).sum(dim=1) < 2.7  # By over 32°.
            seen = self._templates.seen_shares(found.templates, found.poses, points)
            costs += len(rows[:num_rows]) * (TURN_COST * turned - UNSEEN_COST * seen.log())
            found = found[costs.argsort(stable=True)]
        return found[[0]]

    def code_alone(self, found: Candidates, rows: Tensor) -> Tensor:
        """The [L] code that comes nearest to the rows at the same pose, with no deformation to help it."""
        start = replace(found, coefficients=found.coefficients[:, :0], noise=torch.full((1,), FIRST_NOISE))
        return self.code_of(self._descend(start, rows[:600], torch.zeros(7), 8, False, False)[0])[0]

    def _linearized(self, codes: Tensor, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[K, N] distances of [K, N, 3] points, and their derivatives by the points and by the [K, L] codes."""
        # Each point has a copy of the code, so one backward pass gives the whole Jacobian.
        inputs = torch.cat([points, codes[:, None].expand(-1, points.shape[1], -1)], dim=2).flatten(0, 1)

        @torch.enable_grad()
        def of_part(part: slice) -> Tensor:
            rows = inputs[part].to(self.device).requires_grad_()
            values = self.decoder(rows[:, 3:], rows[:, None, :3])
            return torch.cat([values.detach(), torch.autograd.grad(values.sum(), rows)[0]], dim=1).cpu()

        found = torch.cat(self._chunks.map(of_part, len(inputs))).unflatten(0, points.shape[:2])
        found = found / found[..., 1:4].norm(dim=-1, keepdim=True).clamp(min=0.5)  # Or a flat field would fit anything.
        return found[..., 0], found[..., 1:4], found[..., 4:]

    def _descend(
        self, found: Candidates, rows: Tensor, free: Tensor, num_steps: int, deform: bool, fit_noise: bool
    ) -> tuple[Candidates, Tensor]:
        """The candidates after Gauss-Newton steps, and the [K] negative logarithms of their evidence."""
        mirror, symmetry = self._mirror
        points = rows[:, :3]
        lowest = rows[:, 3]
        highest = rows[:, 4]
        poses = found.poses
        deviations = found.deviations
        noise = found.noise[:, None]
        coefficients = F.pad(found.coefficients, (0, 0, 0, len(rows) - found.coefficients.shape[1]))
        anchors = poses.place(points)
        # What one side of a symmetric shape shows is likely to hold for the other.
        direct = deform * kernel(anchors, anchors)
        mirrored = deform * symmetry * kernel(anchors, anchors * mirror)
        for step in range(num_steps + 1):
            moves = direct @ coefficients + mirrored @ coefficients * mirror
            placed = poses.place(points)
            scale = poses.scale[:, None]
            values, slopes, by_code = self._linearized(self.mean + deviations @ self._root.T, placed + moves)
            errors = values / scale - (values / scale).clamp(lowest, highest)  # [K, N], at the scan's scale.
            binding = (errors != 0) | (lowest == highest)
            by_pose = poses.jacobian(placed, errors * scale, slopes) * (POSE_STEP * free)
            jacobian = torch.cat([by_pose, by_code @ self._root], dim=2) * (binding / scale)[..., None]
            by_move = slopes * (binding / scale)[..., None]
            variances = (TAILS * noise**2 + errors**2) / (TAILS + 1)
            bending = direct * (by_move @ by_move.mT) + mirrored * (by_move * mirror @ by_move.mT)
            # The last term outweighs the rounding of `bending`, which could leave the sum without a root.
            diagonal = variances + 1e-4 * bending.diagonal(dim1=1, dim2=2)
            root = torch.linalg.cholesky(jacobian.double() @ jacobian.double().mT + bending + diagonal.diag_embed())
            if step == num_steps:
                break
            explained = (jacobian[..., 7:] @ deviations[..., None])[..., 0] + (by_move * moves).sum(dim=-1)
            weights = torch.cholesky_solve((explained - errors).double()[..., None], root).float()  # [K, N, 1]
            unknowns = (jacobian.mT @ weights)[..., 0]
            share = 0.8 if step < num_steps - 3 else 0.5
            poses = poses.moved(share * POSE_STEP * free * unknowns[:, :7])
            deviations = deviations.lerp(unknowns[:, 7:], share)
            coefficients = coefficients.lerp(deform * weights * by_move, share)
            if fit_noise and step % 3 == 2:  # MacKay's update: the errors' squares over the degrees of freedom left.
                left = variances * torch.cholesky_inverse(root).diagonal(dim1=1, dim2=2).float() * binding
                ratio = (variances * weights[..., 0] ** 2).sum(dim=1, keepdim=True) / left.sum(dim=1, keepdim=True)
                noise = (noise * ratio.sqrt()).clamp(*NOISES)
        misfit = (TAILS + 1) / 2 * (errors**2 / (TAILS * noise**2)).log1p() + noise.log() - variances.log() / 2
        costs = misfit.sum(dim=1) + root.diagonal(dim1=1, dim2=2).log().sum(dim=1).float()
        costs += (deviations.square().sum(dim=1) + (coefficients * moves).sum(dim=(1, 2))) / 2
        return Candidates(poses, found.templates, deviations, noise[:, 0], coefficients, found.poses), costs

    def field_of(self, found: Candidates, rows: Tensor, bound: float) -> SplineField:
        """The deformed shape's field, in the decoder's frame."""
        mirror, symmetry = self._mirror
        code = self.code_of(found)[0]
        coefficients = found.coefficients[0]
        anchors = found.anchoring.place(rows[: len(coefficients), :3])[0]
        anchors = torch.cat([anchors, anchors * mirror])
        coefficients = torch.cat([coefficients, symmetry * coefficients * mirror])

        def plain(points: np.ndarray) -> np.ndarray:
            values = self.distances(code, torch.from_numpy(points).float())
            return values.clamp(-1.5 * self.band, 1.5 * self.band).numpy()

        def deformed(points: np.ndarray) -> np.ndarray:
            places = found.anchoring.place(found.poses.taken_back(torch.from_numpy(points).float()))[0]
            return plain(
                points
                + torch.cat([kernel(part, anchors, exact=False) @ coefficients for part in places.split(64)]).numpy()
            )

        field = SplineField.through(plain, 16, bound).finer(deformed, lambda _, x: np.abs(x) < 1.4 * self.band)
        return field.finer(deformed, lambda _, x: np.abs(x) < min(0.05, self.band))
