"""LPIPS with VGG (Zhang et al. 2018). The network is from the Hub, and the channels' weights from `lpips`."""

# Axes: H rows and W columns of an image.

from functools import cache
from importlib.metadata import distribution

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import UserError, needing

REPOSITORY = "timm/vgg16.tv_in1k"
STAGES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
"""The numbers of the convolutions between VGG16's poolings."""
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
LEAST_SIDE = 16


class Lpips(nn.Module):
    def __init__(self, vgg: dict[str, Tensor], channels: dict[str, Tensor]) -> None:
        """Both are state dicts, as they are published."""
        super().__init__()
        self.kernels = nn.ParameterDict({str(k): vgg[f"features.{k}.weight"] for stage in STAGES for k in stage})
        self.biases = nn.ParameterDict({str(k): vgg[f"features.{k}.bias"] for stage in STAGES for k in stage})
        self.channels = nn.ParameterList(channels[f"lin{k}.model.1.weight"] for k in range(len(STAGES)))

    @torch.no_grad()
    def between(self, image: Tensor, truth: Tensor) -> float:
        """For two [H, W, 3] images in [0, 1]."""
        pair = torch.stack([image, truth]).to(self.channels[0])
        features = ((pair - pair.new_tensor(MEAN)) / pair.new_tensor(DEVIATION)).permute(0, 3, 1, 2)
        total = 0.0
        for index, stage in enumerate(STAGES):
            features = F.max_pool2d(features, 2) if index else features
            for k in map(str, stage):
                features = F.conv2d(features, self.kernels[k], self.biases[k], padding=1).relu_()
            errors = F.normalize(features, eps=1e-10).diff(dim=0).square_()
            total += float(F.conv2d(errors, self.channels[index]).mean())
        return total


@cache
def load_lpips() -> Lpips:
    from huggingface_hub import hf_hub_download

    with needing("lpips", "The score LPIPS"):
        file = distribution("lpips").locate_file("lpips/weights/v0.1/vgg.pth")
    try:
        vgg = safetensors.torch.load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    except OSError as error:
        raise UserError(
            f"LPIPS needs {REPOSITORY} from the Hub ({str(error).splitlines()[0]}) Fetch it with `hf download "
            f"{REPOSITORY} model.safetensors` where there is a network, or set lpips=false."
        ) from None
    return Lpips(vgg, torch.load(str(file), "cpu", weights_only=True))
