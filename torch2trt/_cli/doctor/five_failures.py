"""Five models after public reports of wrong or refused conversions, each with an input."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


class Resize(nn.Module):
    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        self.arguments = arguments

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.interpolate(x, **self.arguments)


class FusedResolutions(nn.Module):
    """HRNet's head in small: coarse branches are upsampled and joined to the finest."""

    def __init__(self) -> None:
        super().__init__()
        self.branches = nn.ModuleList(nn.Conv2d(3, 8, 3, stride, padding=1) for stride in (2, 4, 8))
        self.classifier = nn.Conv2d(24, 5, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        fine, *coarse = (branch(x).relu() for branch in self.branches)
        features = [fine, *(F.interpolate(y, fine.shape[2:], mode="bilinear") for y in coarse)]
        return F.interpolate(self.classifier(torch.cat(features, 1)), x.shape[2:], mode="bilinear")


class AsppMask(nn.Module):
    """A MobileNetV2 block, an ASPP head and argmax, in small."""

    def __init__(self) -> None:
        super().__init__()
        depthwise = nn.Conv2d(16, 16, 3, padding=1, groups=16, bias=False)
        self.block = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU6(), depthwise, nn.ReLU6())
        self.pyramid = nn.ModuleList(nn.Conv2d(16, 8, 3, 1, rate, rate, bias=False) for rate in (1, 2, 4))
        self.classifier = nn.Conv2d(24, 7, 1, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        features = self.block(x)
        scores = self.classifier(torch.cat([branch(features) for branch in self.pyramid], 1))
        return F.interpolate(scores, x.shape[2:], mode="bilinear").argmax(1)


class NearestChannelsLast(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.interpolate(x.permute(0, 3, 1, 2), (256, 24)).permute(0, 2, 3, 1)


def five_failures() -> dict[str, tuple[nn.Module, torch.Tensor]]:
    """Each failure's model and input, by its name."""
    torch.manual_seed(0)
    square = torch.tensor([[[[-0.2651, 0.2095], [0.7789, -1.2223]]]])
    return {
        "shifted masks": (FusedResolutions(), torch.randn(1, 3, 64, 96)),
        "wrong coordinate rule": (Resize(scale_factor=2, mode="bilinear"), square),
        "refused outright": (Resize(size=(128, 128), mode="bilinear", align_corners=True), torch.randn(1, 3, 32, 32)),
        "blank masks": (AsppMask(), torch.randn(1, 3, 32, 48)),
        "nearest between transposes": (NearestChannelsLast(), torch.randn(1, 128, 12, 90)),
    }
