"""Times a detector under `fp16_mode` with and without the plugins, and in float32 without them."""

import statistics
import time
from dataclasses import replace

import torch
import torchvision
from torch import nn

import models
from contenders import converted
from timing import with_a_synchronise

SIDE, STRIDE, CLASSES = 640, 16, 80
TURNS = 10
WAYS = {
    "fp16_mode, plugins=False": {"fp16_mode": True, "plugins": False},
    "float32, plugins=False": {"plugins": False},
    "fp16_mode": {"fp16_mode": True},
}


class Detector(nn.Module):
    """ResNet-18's first three stages, and a box with its scores for each of their pixels."""

    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(*list(torchvision.models.resnet18().children())[:7])
        self.head = nn.Conv2d(256, 4 + CLASSES, 1)
        places = torch.arange(0.0, SIDE, STRIDE)
        self.register_buffer("centres", torch.cartesian_prod(places, places).t().contiguous())

    def forward(self, images):
        rows = self.head(self.trunk(images)).flatten(2).sigmoid()
        return torch.cat([self.centres + STRIDE * rows[:, :2], 8 * STRIDE * rows[:, 2:4], rows[:, 4:]], 1)


def detector():
    network, images = Detector().to(models.DEVICE), models.scenes(4, SIDE, SIDE).to(models.DEVICE)
    models.settle_norms(network, images)
    network.head.bias[4:] -= models.excess_of_scores(network(images[-1:]))
    model = models.Model(network, models.candidates, models.suppressed)
    return models.whole(model, [[image[None].clone()] for image in images], models.unmatched_detections)


def print_times(functions, inputs):
    """In turns, since the host's speed drifts and these calls depend on it."""
    times = {name: [] for name in functions}
    for _ in range(TURNS):
        for name, function in functions.items():
            times[name] += with_a_synchronise(function, *inputs)
    for name, own in times.items():
        print(f"{name}: {statistics.median(own):.0f} us a call")


@torch.no_grad()
def main():
    torch.manual_seed(0)
    instance, functions = detector(), {}
    for name, options in WAYS.items():
        start = time.perf_counter()
        functions[name] = converted(replace(instance, options=options), build_cache=False)
        seconds = time.perf_counter() - start
        check = instance.check(name, [functions[name](*inputs) for inputs in instance.examples])["check"]
        print(f"{name}: {seconds:.0f} s to convert, {check}", flush=True)
    print_times(functions, instance.examples[-1])


if __name__ == "__main__":
    main()
