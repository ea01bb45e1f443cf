"""Finds the submodules to keep in float32 so that TensorRT 8's half sums leave a model near eager half's error.

The sums are simulated, which needs no GPU. With one, the engines with and without those submodules are measured too.
"""

import argparse
import math
import statistics
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import torch2trt
import zoo
from timing import on_the_gpu
from torch2trt._capture.locations import Locator
from torch2trt._trees import leaves
from torch2trt._verify.eager import _Unfused
from zoo_models import MODELS

aten = torch.ops.aten
TERMS_PER_STEP = 16  # a tensor core adds these exactly, and then rounds its total
GOAL = 1.5  # times eager half's RMS error. The bound of 2 is on the largest error, which varies more
SWITCH_COST = 0.002  # a guess at what changing precision around one more submodule costs, as a share of all products
MISSING_THE_BOUND = ["alexnet", "resnet18", "vgg11", "vit_b_32", "Mask R-CNN's backbone, swapped in"]


def rounded(x):
    return x.half().float()


def product_in_half(a, b):
    a, b, total = rounded(a), rounded(b), a.new_zeros(len(a), b.shape[1])
    for rows, columns in zip(a.split(TERMS_PER_STEP, 1), b.split(TERMS_PER_STEP)):
        total = rounded(torch.addmm(total, rows, columns))
    return total


def convolution_in_half(x, weight, stride, padding, dilation):
    """Each pixel's channels are added before the next pixel's, as channels-last kernels do."""
    windows = F.unfold(x, weight.shape[2:], dilation, padding, stride).unflatten(1, (x.shape[1], -1))
    rows = windows.permute(0, 3, 2, 1).flatten(2).flatten(0, 1)
    total = product_in_half(rows, weight.permute(2, 3, 1, 0).flatten(0, 2))
    return total.unflatten(0, (len(x), -1)).transpose(1, 2)


class HalfSums(TorchDispatchMode):
    """Linear layers and plain 2-D convolutions add in half, in the submodules for which `is_half` is true."""

    def __init__(self, model, is_half):
        super().__init__()
        self.locator, self.is_half, self.products = Locator(model), is_half, Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        exact = op(*args, **kwargs or {})
        is_convolution = op is aten.convolution.default and args[0].ndim == 4 and not args[6] and args[8] == 1
        if not is_convolution and (op not in (aten.mm.default, aten.addmm.default) or kwargs):
            return exact
        submodule = self.locator.here().submodule
        self.products[submodule] += exact.numel() * (args[1][0].numel() if is_convolution else len(args[-1]))
        if not self.is_half(submodule):
            return exact
        if is_convolution:
            total = convolution_in_half(*args[:2], *args[3:6]).reshape(exact.shape)
            bias = None if args[2] is None else args[2][:, None, None]
        else:
            total, bias = product_in_half(*args[-2:]), args[0] if op is aten.addmm.default else None
        return exact.copy_(total if bias is None else rounded(total + rounded(bias)))


def simulated(trial, is_half):
    """The results, and the number of multiplications in each submodule."""
    mode = HalfSums(trial.model, is_half)

    def model(*inputs, **named):
        with _Unfused(), mode:
            return trial.model(*inputs, **named)

    return zoo.results(model, trial), mode.products


def variance(got, want):
    pairs = zip(leaves(torch.Tensor, got), leaves(torch.Tensor, want))
    return sum(float(((a - b) / (b.max() - b.min())).square().mean()) for a, b in pairs if b.is_floating_point())


def submodules_to_keep(trial):
    """Errors from different layers add as variances. So those go first that remove the most for their products."""
    want, products = simulated(trial, lambda _: False)
    parts = {name: variance(simulated(trial, name.__eq__)[0], want) for name in products}
    switch, allowed = SWITCH_COST * sum(products.values()), GOAL**2 * variance(zoo.eager_half(trial), want)
    kept = []
    while math.fsum(parts.values()) > allowed:
        kept.append(max(parts, key=lambda name: parts[name] / (products[name] + switch)))
        del parts[kept[-1]]
    return kept, sum(products[name] for name in kept) / sum(products.values())


def on_an_engine(trial, kept):
    """The results, and microseconds for the first input."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = bool(kept)
    converted = torch2trt.torch2trt(trial.model, trial.sample, fp16_mode=True, keep_float32=kept, **trial.shapes)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    return zoo.results(converted, trial), statistics.median(on_the_gpu(converted, *trial.inputs[0]))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=MISSING_THE_BOUND, help="image models from docs/models.md")
    names = parser.parse_args().names
    if unknown := [name for name in names if name not in MODELS]:
        parser.error(f"docs/models.md has no {unknown[0]!r}")
    torch.backends.cudnn.allow_tf32 = False  # eager is the oracle
    for name in names:
        torch.manual_seed(0)
        trial = MODELS[name]()
        kept, share = submodules_to_keep(replace(trial, inputs=trial.inputs[:1]))
        print(f"{name}: keep_float32={kept}, which has {share:.0%} of the multiplications")
        want = zoo.results(trial.model, trial)
        eagers = zoo.error(zoo.eager_half(trial), want)
        for label, chosen in (("fp16_mode", []), ("with those kept", kept)):
            results, _ = simulated(trial, lambda submodule, chosen=chosen: submodule not in chosen)
            line = f"  {label}: {zoo.error(results, want) / eagers:.1f} times eager half's error when simulated"
            if zoo.HAS_GPU:
                results, microseconds = on_an_engine(trial, chosen)
                line += f", and {zoo.error(results, want) / eagers:.1f} on an engine that takes {microseconds:.0f} us"
            print(line, flush=True)


if __name__ == "__main__":
    main()
