"""Few-shot tasks: of each shape, a small context to adapt on and queries to be judged by.

Axes: B shapes, P context points, N queries. Rows are x, y, z and signed distance, in the model's frame.
"""

import math
from functools import cache
from typing import Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from common import draws
from common.errors import UserError
from common.spec import Location, Settings
from recipes.data.shapes import ifnet
from recipes.data.shapes.collection import ShapeSpec
from recipes.data.shapes.prepared import Shape
from recipes.data.shapes.sdf_samples import SampleStore
from recipes.models.geometry import RADIUS, Frame
from recipes.models.ifnet import EncoderSpec

Subset = PositiveInt | tuple[NonNegativeInt, ...] | None


class AugmentSpec(Settings):
    rotation: float = Field(default=0.0, ge=0, le=180)
    """Turn each shape about a random axis by up to this many degrees."""
    stretch: float = Field(default=0.0, ge=0, lt=1)
    """Scale each axis by up to this share more or less."""
    mirror: bool = False
    """Negate x in half of the shapes."""


class TaskSpec(ShapeSpec):
    data: Location | None = None
    """A folder of meshes, a prepared one with SdfSamples, or FS-SDF's with split.npz. Nothing is written into it."""
    category: str | None = None
    """FS-SDF's data: use this entry of cat_splits.npz."""
    val_share: float = Field(default=0.05, ge=0, lt=1)
    """The share of the training shapes that choose the best checkpoint, if there is no val_split."""
    train_subset: Subset = None
    """Train only on the shapes at these indices of the split, or on the first so many."""
    val_subset: Subset = None
    """The same for validation."""
    encoder: EncoderSpec = EncoderSpec()
    """What turns the cloud into features."""
    points: int = Field(default=300, ge=4, le=1_000_000)
    """Points in a shape's context."""
    context: Literal["levelset", "dense"] = "levelset"
    """levelset: points on the surface. dense, without an encoder: samples with their distances."""
    queries: PositiveInt = 50_000
    """Samples of each shape that the loss is taken on."""
    noise: NonNegativeFloat = 0.0
    """Standard deviation of the noise on context points, in the model's frame, in training and evaluation."""
    true_frame: bool = False
    """Centre and scale each cloud by its whole shape, as the originals do, not by its own points, as predict must."""
    extent: float = Field(default=1.0, gt=0, le=1)
    """How much of the cube (with an encoder) or the sphere (without) a shape is scaled to fill."""
    augment: AugmentSpec = AugmentSpec()
    """Changes to training shapes."""

    @property
    def bound(self) -> float:
        """Half the side of the cube that the model works in."""
        return 1.0 if self.encoder.kind == "none" else 0.5


def subset_of(shapes: list[Shape], subset: Subset, part: str) -> list[Shape]:
    if not isinstance(subset, tuple):
        return shapes[:subset]
    if subset and max(subset) >= len(shapes):
        raise UserError(
            f"{part}_subset has the index {max(subset)}, and there are {len(shapes)} shapes. They count from 0."
        )
    return [shapes[index] for index in subset]


def placement(spec: TaskSpec, points: Tensor) -> tuple[Tensor, Tensor]:
    """[B, 1, 3] offsets and [B, 1, 1] scales that take [B, P, 3] points into the model's frame."""
    lowest, highest = points.aminmax(dim=1, keepdim=True)
    offset = -(lowest + highest) / 2
    if spec.encoder.kind == "none":
        return offset, spec.extent * RADIUS / (points + offset).norm(dim=2, keepdim=True).amax(dim=1, keepdim=True)
    return offset, spec.extent / (highest - lowest).amax(dim=2, keepdim=True)


def frame_of(spec: TaskSpec, points: np.ndarray) -> Frame:
    """`placement` for one [P, 3] cloud."""
    offset, scale = placement(spec, torch.from_numpy(points)[None].double())
    return Frame(offset.numpy().reshape(3), scale.item())


class Tasks:
    """Draws tasks from a list of shapes. A draw depends only on its labels and its place in the batch."""

    def __init__(self, spec: TaskSpec, shapes: list[Shape], device: torch.device) -> None:
        self.spec = spec
        self.shapes = shapes
        self._by_shape = spec.true_frame or spec.context == "dense"  # Dense samples have no box of their own.
        self._true_frame = cache(self._find_true_frame)
        self._samples = SampleStore(shapes, spec.memory_gb, device, self._read_samples)
        self._clouds = (
            None if spec.context == "dense" else SampleStore(shapes, spec.memory_gb, device, self._read_cloud)
        )
        self._noise = 0.0 if getattr(shapes[0], "cloud_file", "").startswith("noisy") else spec.noise

    def draw(
        self, shape_ids: Tensor, places: Tensor, *labels: int | str, augment: bool = False
    ) -> tuple[Tensor, Tensor]:
        """[B, P, 4] contexts and [B, N, 4] queries."""
        context, queries, _ = self._draw(shape_ids, places, (self.spec.seed, *labels), augment)
        return context, queries

    def test_context(self, index: int) -> tuple[Tensor, Frame]:
        """A shape's [P, 4] context, the same whatever the seed, and the frame from its stored units to the model's."""
        shape = self.shapes[index]
        shape_ids = torch.tensor([index], device=self._samples.device)
        context, _, (offset, scale) = self._draw(shape_ids, shape_ids * 0, ("test", shape.name), augment=False)
        found = Frame(offset.cpu().double().numpy().reshape(3), scale.item())
        return context[0], self._true_frame(shape) if self._by_shape else found

    def _draw(
        self, shape_ids: Tensor, places: Tensor, labels: tuple[int | str, ...], augment: bool
    ) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
        spec = self.spec
        keys = draws.integers(places, max(spec.queries, spec.points if self._clouds is None else 0), *labels, "queries")
        rows = self._samples.draw(shape_ids, keys)
        if self._clouds is None:
            rows = torch.cat([rows[:, : spec.points], rows[:, : spec.queries]], dim=1)
        else:  # Stored points are in random order, so a run of them is a draw without replacement.
            window = draws.integers(places, 1, *labels, "cloud") + torch.arange(spec.points, device=places.device)
            rows = torch.cat([self._clouds.draw(shape_ids, window), rows], dim=1)
        points = rows[..., :3]
        sdf = rows[..., 3:]
        if augment:
            points = points @ _random_maps(spec.augment, draws.uniform(places, 8, *labels, "augment"))
        offset = points.new_zeros(len(points), 1, 3)
        scale = points.new_ones(len(points), 1, 1)
        if not self._by_shape:
            offset, scale = placement(spec, points[:, : spec.points])
        rows = torch.cat([points + offset, sdf], dim=2) * scale
        if self._noise:
            rows[:, : spec.points, :3] += self._noise * draws.normal(places, 3 * spec.points, *labels, "noise").view(
                len(rows), -1, 3
            )
        return rows[:, : spec.points], rows[:, spec.points :], (offset, scale)

    def _find_true_frame(self, shape: Shape) -> Frame:
        """Data that was prepared for this kind of model is used just as it is."""
        native = isinstance(shape, ifnet.IfNetShape) == (self.spec.encoder.kind != "none")
        if not self._by_shape or (native and self.spec.extent == 1):
            return Frame()
        return frame_of(self.spec, shape.cloud())

    def _read_samples(self, shape: Shape) -> list[np.ndarray]:
        return [self._placed(shape, rows) for rows in shape.samples()]

    def _read_cloud(self, shape: Shape) -> list[np.ndarray]:
        return [self._placed(shape, np.pad(shape.cloud(), ((0, 0), (0, 1))))]

    def _placed(self, shape: Shape, rows: np.ndarray) -> np.ndarray:
        frame = self._true_frame(shape)
        return np.column_stack([frame.normalize(rows[:, :3]), rows[:, 3] * frame.scale]).astype(np.float32)


def _random_maps(spec: AugmentSpec, uniform: Tensor) -> Tensor:
    """[B, 3, 3] matrices, to multiply rows of points by, from [B, 8] numbers in (0, 1).

    Stretching keeps every sample's sign, and changes its true distance by no more than that share.
    """
    scales = 1 + spec.stretch * (2 * uniform[:, :3] - 1)
    if spec.mirror:
        scales[:, 0] *= torch.where(uniform[:, 3] < 0.5, -1, 1)
    axes = torch.nn.functional.normalize(draws.to_normal(uniform[:, 4:7]), dim=1)
    angles = math.radians(spec.rotation) * uniform[:, 7, None, None]
    eye = torch.eye(3, device=uniform.device)
    cross = torch.linalg.cross(eye[None], axes[:, None])
    return scales[:, :, None] * (eye + angles.sin() * cross + (1 - angles.cos()) * cross @ cross)  # Rodrigues.
