"""A ResNet block with a deformable 3x3 convolution, as in a detector, beside eager in each precision."""

import copy
from statistics import median

import torch
import torchvision
from torch import nn

import torch2trt
from timing import with_a_synchronise


class Steered(nn.Module):
    """A modulated deformable convolution, with the plain one that gives its offsets and mask."""

    def __init__(self, channels):
        super().__init__()
        self.steer = nn.Conv2d(channels, 27, 3, padding=1)
        self.deform = torchvision.ops.DeformConv2d(channels, channels, 3, padding=1, bias=False)

    def forward(self, x):
        offsets, mask = self.steer(x).split([18, 9], 1)
        return self.deform(x, offsets, mask.sigmoid())


def row(block, x, dtype):
    converted = torch2trt.torch2trt(block, [x], fp16_mode=dtype == torch.half)
    torch.testing.assert_close(converted(x), block(x), rtol=0, atol=0.02)
    ours = median(with_a_synchronise(converted, x))
    eager = median(with_a_synchronise(copy.deepcopy(block).to(dtype), x.to(dtype)))
    print(f"| {dtype} | {ours:.0f} | {eager:.0f} | {eager / ours:.2f} |", flush=True)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    print(f"{torch.cuda.get_device_name()}, TensorRT {torch2trt.trt.__version__}, torch {torch.__version__}\n")
    print("| 1x512x100x128 | Microseconds | Eager's | Times as fast |\n|---|---|---|---|")
    block = torchvision.models.resnet.Bottleneck(512, 128)
    block.conv2 = Steered(128)
    with torch.no_grad():
        for dtype in (torch.float32, torch.half):
            row(block.cuda().eval(), torch.randn(1, 512, 100, 128, device="cuda").relu(), dtype)
