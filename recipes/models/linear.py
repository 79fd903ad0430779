"""`F.linear` by the quickest way that the device has."""

import torch
import torch.nn.functional as F
from torch import Tensor

ON_AMD = torch.backends.mkl.is_available() and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """PyTorch gives matrix products to Intel's MKL, which is slow on AMD's processors, and convolutions to oneDNN,
    which is not. So there, a large product is posed as a 1×1 convolution.
    """
    large = min(weight.shape) >= 128 and x.shape[:-1].numel() >= 512
    if not (ON_AMD and x.is_cpu and large):
        return F.linear(x, weight, bias)
    image = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    return F.conv2d(image, weight[:, :, None, None], bias).permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)
