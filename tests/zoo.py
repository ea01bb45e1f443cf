"""Converts whole models, compares each with eager, and fills in this machine's columns of docs/results/models.md."""

import argparse
import contextlib
import copy
import math
import sys
import time
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
import torch2trt
from support import HAS_GPU, checked_conversions, runner
from support.few_kernels import few_kernels
from torch2trt._base.trees import leaves, map_leaves
from torch2trt._capture.locations import call_model
from zoo_models import FAMILIES, MODELS

PAGE = Path(__file__).resolve().parents[1] / "docs" / "results" / "models.md"
FLOAT32_BOUND, HALF_BOUND = 1e-3, 2
NOT_RUN, PRECISIONS = "not run", ["float32", "half"]


class FastHalfProducts(TorchDispatchMode):
    """The CPU's half kernels add in float32 too, but are a hundred times slower. It has none for NMS."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("convolution", "mm", "bmm", "addmm") and args[0].dtype == torch.float16:
            return op(*map_leaves(torch.Tensor, torch.Tensor.float, args), **kwargs or {}).half()
        if op.overloadpacket.__name__ == "nms":
            return op(args[0].float(), args[1].float(), args[2])
        return op(*args, **kwargs or {})


def results(model, trial, dtype=torch.float32):
    def call(inputs):
        inputs = map_leaves(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, inputs)
        if trial.call:
            return trial.call(model, *inputs)
        return call_model(model, inputs)

    return [call(inputs) for inputs in trial.inputs]


def error(got, want):
    """The largest difference, as a share of its output's range. Integers count as numbers too."""
    if isinstance(want[0], dict) and "boxes" in want[0]:
        return max(map(_detections_error, got, want))
    got, want, shares = leaves(torch.Tensor, got), leaves(torch.Tensor, want), []
    assert len(got) == len(want)
    for a, b in zip(got, want):
        assert a.shape == b.shape, (a.shape, b.shape)
        span = float(b.max() - b.min()) if b.numel() > 9 else max(float(b.abs().max()), 1)
        shares.append(float((a.double() - b.double()).abs().nan_to_num(math.inf).max()) / span)
    return max(shares)


def _detections_error(got, want):
    """The share of detections that the other side lacks. Near-ties may change their order, but not them."""
    rows = [torch.column_stack([d[key] / 100 if key == "boxes" else d[key] for key in want]) for d in (got, want)]
    assert len(rows[1]) >= 5
    is_same = torch.cdist(rows[0].float(), rows[1].float(), math.inf) < 0.02
    return float((~is_same.any(0)).sum() + (~is_same.any(1)).sum()) / (len(rows[0]) + len(rows[1]))


def converted_error(trial, want, **options):
    source = trial.model if trial.saved is None else trial.saved
    converted = torch2trt.torch2trt(source, trial.sample, **trial.shapes, **options)
    return error(results(runner(converted), trial), want)


def float32_error(trial, want):
    return converted_error(trial, want)


def eager_half(trial):
    with contextlib.nullcontext() if HAS_GPU else FastHalfProducts():
        return results(copy.deepcopy(trial.model).half(), trial, torch.float16)


def half_errors(trial, want):
    """Ours under `fp16_mode`, and that of eager in half."""
    return converted_error(trial, want, fp16_mode=True), error(eager_half(trial), want)


@checked_conversions()
def cell_for(trial, want, precision):
    """One beyond its bound is bold."""
    try:
        if precision == "float32":
            ours = float32_error(trial, want)
            text, is_within = f"{ours:.0e}", ours <= FLOAT32_BOUND
        else:
            ours, eagers = half_errors(trial, want)
            text, is_within = f"{ours:.1e} / {eagers:.1e}", ours <= HALF_BOUND * eagers
    except (torch2trt.ConversionError, UserWarning) as refusal:
        print(refusal)
        text, is_within = "refused", False
    return text if is_within else f"**{text}**"


def record(name, precision, cell):
    text, _, table = PAGE.read_text().partition("| Model |")
    header, rule, *lines = f"| Model |{table}".splitlines()
    rows = {row[0]: row[1:] for row in ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)}
    rows = {model: rows.get(model, [NOT_RUN] * 4) for model in MODELS}
    rows[name][len(PRECISIONS) * HAS_GPU + PRECISIONS.index(precision)] = cell
    PAGE.write_text(text + "\n".join([header, rule, *(f"| {' | '.join([m, *row])} |" for m, row in rows.items()), ""]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the models with one of these texts in the name")
    parser.add_argument("--smallest", action="store_true", help="only the smallest of each family")
    parser.add_argument("--precision", choices=PRECISIONS, help="only this one")
    parser.add_argument("--few-kernels", action="store_true", help="build sooner, from a sample of the kernels")
    options, has_failed = parser.parse_args(), False
    if options.few_kernels and not (HAS_GPU and torch2trt.trt.__version__.startswith("8.")):
        parser.error("--few-kernels needs TensorRT 8 and a GPU")
    torch.backends.cudnn.allow_tf32 = False  # eager is the oracle
    torch.set_grad_enabled(False)
    names = [next(iter(members)) for members in FAMILIES.values()] if options.smallest else MODELS
    for name in [name for name in names if any(text in name for text in options.names or [""])]:
        torch.manual_seed(0)
        try:
            trial = MODELS[name]()
        except ModuleNotFoundError as missing:
            if missing.name != "ultralytics":
                raise
            print(name, "is left out, since it needs ultralytics")
            continue
        want = results(trial.model, trial)
        for precision in [options.precision] if options.precision else PRECISIONS:
            with few_kernels() if options.few_kernels else contextlib.nullcontext():
                start, cell = time.perf_counter(), cell_for(trial, want, precision)
            record(name, precision, f"{cell} (few kernels)" if options.few_kernels else cell)
            has_failed |= "**" in cell
            print(name, precision, cell, f"{time.perf_counter() - start:.0f} s", sep="  ", flush=True)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
