"""Makes a model with random weights give masks that are worth comparing."""

import torch
import torch.nn.functional as F
from torch import nn


def scenes(count, height, width):
    """Random images with both broad regions and fine detail."""
    regions = F.interpolate(torch.randn(count, 3, 6, 6), (height, width), mode="bilinear")
    return regions + 0.3 * torch.randn(count, 3, height, width)


def settle_norms(model, images):
    """With their initial statistics, the norms let activations fade or blow up, and one class wins everywhere."""
    model.eval()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().momentum = 1.0
    with torch.no_grad():
        model(images)
    return model.eval()
