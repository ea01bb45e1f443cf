"""Makes a model with random weights give masks and boxes that are worth comparing."""

import os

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


def new_yolo(config, **options):
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0")  # or importing it uses the network
    from ultralytics.nn.tasks import DetectionModel

    return DetectionModel(config, verbose=False, **options)


def spread_yolo_scores(network):
    """Gives the layers whose biases then set how many boxes pass."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):  # around 0, each SiLU enlarges half's errors until few boxes match
            nn.init.ones_(module.bias)
    scorers = [branch[-1] for branch in network.model[-1].cv3]
    for scorer in scorers:  # as they start, no score comes near the threshold
        nn.init.normal_(scorer.weight, std=0.1).sub_(scorer.weight.mean(1, keepdim=True))
        nn.init.zeros_(scorer.bias)
    return scorers
