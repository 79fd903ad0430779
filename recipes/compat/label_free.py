"""What the solver of release 0.1 offered, and today's has no use for."""

import torch
from torch import Tensor

from recipes.models.flow.alignment import Aligned as Aligned
from recipes.models.flow.rigid import local_planes, thin
from recipes.models.flow.things import MIN_POINTS as MIN_POINTS
from recipes.models.flow.things import PROBES as PROBES

NORMALS_CELL = 0.25
SEARCH_STEP = 0.25


def normals_of(points: Tensor) -> Tensor:
    cloud = points.cpu().numpy()
    normals = torch.from_numpy(local_planes(cloud, thin(cloud, NORMALS_CELL)[0])[0])
    return normals.to(points.dtype).to(points.device)  # In that order, as MPS has no float64.
