"""DeepSDF written the obvious way: the baseline of the benchmarks and the oracle of the tests."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from recipes.models.meshing import SignedDistance


class PlainDecoder(nn.Module):
    """The paper's network: weight norm and dropout on each hidden layer, and the input fed in again half way."""

    def __init__(self, code_length: int = 256, width: int = 512, depth: int = 8, dropout_prob: float = 0.2) -> None:
        super().__init__()
        self.skip = depth // 2
        self.dropout_prob = dropout_prob
        inputs = [code_length + 3] + [width] * (depth - 1)
        outputs = [width - (code_length + 3) * (layer + 1 == self.skip) for layer in range(depth)]
        self.hidden = nn.ModuleList(
            nn.utils.parametrizations.weight_norm(nn.Linear(n, m)) for n, m in zip(inputs, outputs, strict=True)
        )
        self.last = nn.Linear(width, 1)

    def forward(self, inputs: Tensor) -> Tensor:
        """[N] distances for [N, L + 3] rows of code and position."""
        x = inputs
        for index, layer in enumerate(self.hidden):
            x = layer(torch.cat([x, inputs], dim=1) if index == self.skip else x)
            x = F.dropout(x.relu_(), self.dropout_prob, self.training)
        return self.last(x).tanh().squeeze(1)

    def copy_weights(self, weights: dict[str, Tensor]) -> None:
        """Take the state of one of our decoders of the same size."""
        state = {f"last.{name}": weights[f"layers.{len(self.hidden)}.{name}"] for name in ("weight", "bias")}
        names = {
            "bias": "bias",
            "gain": "parametrizations.weight.original0",
            "weight": "parametrizations.weight.original1",
        }
        for index in range(len(self.hidden)):
            state |= {f"hidden.{index}.{theirs}": weights[f"layers.{index}.{ours}"] for ours, theirs in names.items()}
        self.load_state_dict(state)


def plain_step(
    decoder: PlainDecoder,
    latents: nn.Embedding,
    optimizer: torch.optim.Optimizer,
    shape_ids: Tensor,
    samples: Tensor,
    code_weight: float,
    batch_split: int = 1,
) -> float:
    """One update on [B, N, 4] samples of [B] shapes. Returns the loss."""
    rows = samples.flatten(0, 1)
    row_ids = shape_ids.repeat_interleave(samples.shape[1])
    optimizer.zero_grad()
    total = 0.0
    for part, ids in zip(rows.chunk(batch_split), row_ids.chunk(batch_split), strict=True):
        codes = latents(ids)
        sdf = decoder(torch.cat([codes, part[:, :3]], dim=1))
        error = (sdf.clamp(-0.1, 0.1) - part[:, 3].clamp(-0.1, 0.1)).abs().sum()
        loss = (error + code_weight * codes.norm(dim=1).sum()) / len(rows)
        loss.backward()
        total += loss.item()
    optimizer.step()
    return total


def plain_fit(decoder: PlainDecoder, code_length: int, outside: Tensor, inside: Tensor) -> Tensor:
    """An unseen shape's code from its [·, 4] samples: 800 Adam steps on 8,000 of them each."""
    torch.manual_seed(0)
    code = (0.01 * torch.randn(code_length, device=outside.device)).requires_grad_()
    optimizer = torch.optim.Adam([code])
    for step in range(800):
        optimizer.param_groups[0]["lr"] = 5e-3 if step < 400 else 5e-4
        rows = torch.cat([half[torch.randint(len(half), (4000,))] for half in (outside, inside)])
        sdf = decoder(torch.cat([code.expand(len(rows), -1), rows[:, :3]], dim=1))
        optimizer.zero_grad()
        (F.l1_loss(sdf.clamp(-0.1, 0.1), rows[:, 3].clamp(-0.1, 0.1)) + 1e-4 * code.square().mean()).backward()
        optimizer.step()
    return code.detach()


@torch.no_grad()
def dense_grid(
    field: SignedDistance, resolution: int, chunk: int = 1 << 18, device: torch.device | str = "cpu"
) -> np.ndarray:
    """The field at every node of a grid over [-1, 1]³."""
    axis = torch.linspace(-1, 1, resolution)
    points = torch.cartesian_prod(axis, axis, axis)
    return torch.cat([field(part.to(device)).cpu() for part in points.split(chunk)]).view((resolution,) * 3).numpy()
