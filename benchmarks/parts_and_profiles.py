"""ResNet-50 split by `torch.compile`, and ResNet-18 with two profiles or refitted, each beside a plain engine.

Name some of `compile` (with default settings), `compile-half`, `profiles` and `refit` to run only those.
"""

import sys
import time
from statistics import median

import torch
import torchvision
from torch import nn

import torch2trt
from timing import in_a_row, with_a_synchronise

# With no sums widened, both sides can have the same kernels, and later builds reuse the first one's timings.
HALF = {"fp16_mode": True, "plugins": False, "widen_sums": False}


class Unsupported(nn.Module):
    """One cheap kernel, for which there is no converter."""

    def forward(self, x):
        return torch.nextafter(x, x)


def images(batch):
    return torch.randn(batch, 3, 224, 224, device="cuda")


def built(what, function, *arguments, **keywords):
    start = time.perf_counter()
    result = function(*arguments, **keywords)
    print(f"Built {what} in {time.perf_counter() - start:.1f} s.", file=sys.stderr, flush=True)
    return result


def row(name, function, plain, x):
    torch.testing.assert_close(function(x), plain(x), rtol=0, atol=0.02 * float(plain(x).abs().max()))
    pairs = [[median(clock(each, x)) for each in (function, plain)] for clock in (with_a_synchronise, in_a_row)]
    cells = [f"{ours:.0f} | {alone:.0f} | {alone / ours:.0%}" for ours, alone in pairs]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def compiled(**options):
    model, x = torchvision.models.resnet50().cuda().eval(), images(8)
    whole = built("the whole engine", torch2trt.torch2trt, model, [x], **options)
    model.layer2.append(Unsupported())
    torch._dynamo.reset()
    split = torch.compile(model, backend="torch2trt", options=options)
    built("both parts", split, x)
    row(f"ResNet-50 at batch 8 by torch.compile, {'in half' if options else 'by default'}", split, whole, x)
    parts = torch2trt.compile_report().graphs[-1]
    assert [part.runs_in for part in parts] == ["engine", "pytorch", "engine"], torch2trt.compile_report()
    assert not any(part.calls_in_pytorch for part in parts), torch2trt.compile_report()


def profiles():
    model, samples = torchvision.models.resnet18().cuda().eval(), [images(1), images(32)]
    shapes = [[x.shape] for x in samples]
    both = built("two profiles", torch2trt.torch2trt, model, samples[:1], shape_profiles=shapes, **HALF)
    for x in samples:
        alone = built(f"batch {len(x)} alone", torch2trt.torch2trt, model, [x], **HALF)
        row(f"ResNet-18 with two profiles, at batch {len(x)}", both, alone, x)


def refit():
    first, second = (torchvision.models.resnet18().cuda().eval() for _ in range(2))
    x, options = images(1), {**HALF, "build_cache": False}
    converted = built("a refittable engine", torch2trt.torch2trt, first, [x], refittable=True, **options)
    start = time.perf_counter()
    torch2trt.refit(second, converted, [x])
    print(f"Refitted it in {time.perf_counter() - start:.1f} s.", file=sys.stderr, flush=True)
    plain = built("a plain engine", torch2trt.torch2trt, second, [x], **HALF)
    row("ResNet-18 refitted, at batch 1", converted, plain, x)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    print(f"{torch.cuda.get_device_name()}, TensorRT {torch2trt.trt.__version__}, torch {torch.__version__}\n")
    clocks = [f"{clock}, µs | A plain engine's | Share of its speed" for clock in ("With a synchronise", "In a row")]
    print(f"| | {' | '.join(clocks)} |\n{'|---' * 7}|", flush=True)
    benchmarks = {"compile": compiled, "compile-half": lambda: compiled(**HALF), "profiles": profiles, "refit": refit}
    with torch.no_grad():
        for name in sys.argv[1:] or benchmarks:
            benchmarks[name]()
