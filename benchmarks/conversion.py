"""What a conversion costs outside TensorRT's builder, in CPU time and memory. It needs Linux, and no GPU."""

import contextlib
import multiprocessing
import os
import re
import time
from pathlib import Path
from unittest import mock

import torch
import torchvision
from torch import nn

import torch2trt
from torch2trt._driver import pipeline
from torch2trt._driver.opening import opened
from torch2trt._driver.precautions import with_precautions


class Block(nn.Module):
    """Five nodes."""

    def __init__(self):
        super().__init__()
        self.convolution, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)

    def forward(self, x):
        return (x + self.norm(self.convolution(x)).relu_()).tanh()


def chain(nodes):
    return nn.Sequential(*(Block() for _ in range(nodes // 5)))


def deeplab():
    return torchvision.models.get_model("deeplabv3_resnet50", weights_backbone=None)


ROWS = {
    "500 nodes": (lambda: chain(500), (1, 8, 16, 16), {}),
    "5,000 nodes": (lambda: chain(5000), (1, 8, 16, 16), {}),
    "500 nodes, dynamic batch": (lambda: chain(500), (2, 8, 16, 16), {"max_batch_size": 8}),
    "5,000 nodes, dynamic batch": (lambda: chain(5000), (2, 8, 16, 16), {"max_batch_size": 8}),
    "ResNet-50, 224x224": (torchvision.models.resnet50, (1, 3, 224, 224), {}),
    "DeepLabV3-ResNet50, 224x224": (deeplab, (1, 3, 224, 224), {}),
    "The same under `fp16_mode`": (deeplab, (1, 3, 224, 224), {"fp16_mode": True}),
    "The same, choosing sums to widen": (deeplab, (1, 3, 224, 224), {"fp16_mode": True, "widen_sums": True}),
}


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


@contextlib.contextmanager
def opened_with_precautions(*arguments, **keywords):
    """`check` leaves out the safeguards and the choice of sums, which a conversion makes."""
    with opened(*arguments, **keywords) as request:
        yield with_precautions(request)


@mock.patch.object(pipeline, "opened", opened_with_precautions)
def measure(name):
    make, shape, options = ROWS[name]
    torch.set_num_threads(1)
    assert torch2trt.check(chain(5).eval(), [torch.zeros(2, 8, 4, 4)], max_batch_size=3)  # loads the libraries
    model, x = make().eval(), torch.randn(shape)
    with torch.no_grad():
        model(x)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = megabytes("VmRSS"), time.process_time()
    verdict = torch2trt.check(model, [x], **options)
    seconds, peak = time.process_time() - start, megabytes("VmHWM") - before
    assert verdict, verdict
    return f"| {name} | {seconds:.1f} | {peak:.0f} | {sum(p.nbytes for p in model.parameters()) / 1e6:.0f} |"


if __name__ == "__main__":
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that what is freed leaves the process
    print("| Model | Seconds | Peak MB, beyond the model | Its weights, MB |\n|---|---|---|---|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for row in pool.imap(measure, ROWS):
            print(row, flush=True)
