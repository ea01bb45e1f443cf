"""ResNet-50 in half precision: split by `torch.compile`, and with two shape profiles, each beside a plain engine.

Name `compile` or `profiles` to run only that one.
"""

import copy
import sys
from statistics import median

import torch
import torchvision
from torch import nn

import torch2trt
from timing import with_a_synchronise

OPTIONS = {"fp16_mode": True, "plugins": False}


class Unsupported(nn.Module):
    """One cheap kernel, for which there is no converter."""

    def forward(self, x):
        return torch.nextafter(x, x)


def images(batch):
    return torch.randn(batch, 3, 224, 224, device="cuda")


def row(name, function, plain, x):
    torch.testing.assert_close(function(x), plain(x), rtol=0, atol=0.02 * float(plain(x).abs().max()))
    ours, alone = (median(with_a_synchronise(each, x)) for each in (function, plain))
    print(f"| {name} | {ours:.0f} | {alone:.0f} | {alone / ours:.0%} |", flush=True)


def compiled(model):
    x, interrupted = images(8), copy.deepcopy(model)
    interrupted.layer2.append(Unsupported())
    whole = torch2trt.torch2trt(model, [x], **OPTIONS)
    for compares in (True, False):
        torch._dynamo.reset()
        split = torch.compile(interrupted, backend="torch2trt", options={**OPTIONS, "compare_weights": compares})
        split(x)
        parts = torch2trt.compile_report().graphs[-1]
        assert [part.runs_in for part in parts] == ["engine", "pytorch", "engine"], torch2trt.compile_report()
        row(f"torch.compile at batch 8, compare_weights={compares}", split, whole, x)


def profiles(model):
    samples = [images(1), images(32)]
    both = torch2trt.torch2trt(model, samples[:1], shape_profiles=[[x.shape] for x in samples], **OPTIONS)
    for x in samples:
        row(f"Two profiles, at batch {len(x)}", both, torch2trt.torch2trt(model, [x], **OPTIONS), x)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    print(f"{torch.cuda.get_device_name()}, TensorRT {torch2trt.trt.__version__}, torch {torch.__version__}\n")
    print("| ResNet-50 | Microseconds | A plain engine's | Share of its speed |\n|---|---|---|---|")
    benchmarks = {"compile": compiled, "profiles": profiles}
    with torch.no_grad():
        for name in sys.argv[1:] or benchmarks:
            benchmarks[name](torchvision.models.resnet50().cuda().eval())
