"""Matrix products by the quickest way that the device has.

PyTorch gives them to Intel's MKL, which runs at half speed on AMD's processors with AVX-512, and convolutions to
oneDNN, which does not. So there, a large product is posed as a 1×1 convolution. With AVX2 alone, MKL is at full speed,
and oneDNN's gradient of the weights at a third of it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_weight

ON_AMD = torch.backends.mkl.is_available() and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _convolves(x, weight):
        return F.linear(x, weight, bias)
    rows = F.conv2d(_image(x), weight[:, :, None, None], bias).permute(0, 2, 3, 1).flatten(0, 2)
    count = x.shape[:-1].numel()
    return (rows[:count] if count < len(rows) else rows).unflatten(0, x.shape[:-1])


def add_weight_gradient(total: Tensor, x: Tensor, gradient: Tensor) -> None:
    """Add to the [C′, C] `total` that of `linear` on [N, C] rows, given the [N, C′] gradient of its result."""
    if _convolves(x, total):
        total += conv2d_weight(_image(x), (*total.shape, 1, 1), _image(gradient))[:, :, 0, 0]
    else:
        total.addmm_(gradient.T, x)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def _convolves(x: Tensor, weight: Tensor) -> bool:
    return ON_AMD and HAS_AVX512 and x.is_cpu and min(weight.shape) >= 128 and x.shape[:-1].numel() >= 512


def _image(x: Tensor) -> Tensor:
    """oneDNN builds and keeps a kernel for each size, so rows of zeros bring sizes to a multiple of 64.

    On one thread, PyTorch gives it a 1×1 convolution only for a batch of 16 or more images.
    """
    rows = x.flatten(0, -2)
    rows = F.pad(rows, (0, 0, 0, -len(rows) % 64)) if len(rows) % 64 else rows
    return rows.reshape(16 if torch.get_num_threads() == 1 else 1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
