"""Measures the error and the time of `fp16_mode` engines, with their sums left in half and with some widened.

With no GPU, the evaluator foresees the error by adding in half too.
"""

import argparse
import statistics
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import torch2trt
import zoo
from support.adding_in_half import adding_in_half
from timing import on_the_gpu
from zoo_models import MODELS

WITH_LONG_SUMS = ["alexnet", "resnet18", "vgg11", "vit_b_32", "Mask R-CNN's backbone, swapped in"]


def measured(trial, want, widen_sums):
    """The error, and where it was found."""
    options = {"fp16_mode": True, "widen_sums": widen_sums, "plugins": False, **trial.shapes}
    converted = torch2trt.torch2trt(trial.model, trial.sample, **options)
    if not zoo.HAS_GPU:
        with adding_in_half():
            return zoo.error(zoo.results(torch2trt.reference(converted), trial), want), "the evaluator"
    microseconds = statistics.median(on_the_gpu(converted, *trial.inputs[0]))
    return zoo.error(zoo.results(converted, trial), want), f"an engine that takes {microseconds:.0f} us for one image"


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=WITH_LONG_SUMS, help="image models from docs/results/models.md")
    names = parser.parse_args().names
    if unknown := [name for name in names if name not in MODELS]:
        parser.error(f"docs/results/models.md has no {unknown[0]!r}")
    torch.backends.cudnn.allow_tf32 = False  # eager is the oracle
    for name in names:
        torch.manual_seed(0)
        trial = MODELS[name]()
        want = zoo.results(trial.model, trial)
        eagers = zoo.error(zoo.eager_half(trial), want)
        for widen_sums in (False, True):
            error, where = measured(trial, want, widen_sums)
            print(f"{name}, {widen_sums=}: {error / eagers:.1f} times eager half's error, on {where}", flush=True)


if __name__ == "__main__":
    main()
