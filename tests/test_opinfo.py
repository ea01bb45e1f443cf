"""PyTorch's own samples for the resize and selection families. `--all-samples` runs every one, in place of a slice."""

import functools
import random

import pytest
import torch

from support import DEVICE, HAS_GPU, assert_ranks_like_eager, assert_same, convert, runner
from torch2trt._trees import leaves, replace_leaves

MODES = ["nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear", "area"]
POOLS = ["adaptive_avg_pool", "adaptive_max_pool", "max_pool", "max_unpool"]
FUNCTIONAL = [
    *(f"interpolate.{mode}" for mode in MODES),
    *(f"{pool}{rank}d" for pool in POOLS for rank in (1, 2, 3)),
    *(f"max_unpool{rank}d.grad" for rank in (1, 2, 3)),
    *("upsample_nearest", "upsample_bilinear", "pixel_shuffle", "pixel_unshuffle", "grid_sample"),
]
NAMES = [
    *(f"nn.functional.{name}" for name in FUNCTIONAL),
    *("_upsample_bilinear2d_aa", "grid_sampler_2d", "grid_sampler_3d"),
    *("argmax", "argmin", "max.reduction_with_dim", "min.reduction_with_dim", "topk", "sort", "argsort", "msort"),
    *("gather", "index_select", "take_along_dim"),
]
SLICE = 4 if HAS_GPU else 8
SAMPLES_PER_ENGINE = 8


@functools.lru_cache(maxsize=None)
def op_infos():
    from torch.testing._internal.common_methods_invocations import op_db  # slow, so only where it is needed

    return {".".join(filter(None, (op.name, op.variant_test_name))): op for op in op_db}


def samples_of(op):
    dtypes = [dtype for dtype in (torch.float32, torch.int64, torch.uint8, torch.bool) if dtype in op.dtypesIfCUDA]
    return [(s.input, s.args, s.kwargs) for dtype in dtypes for s in op.sample_inputs(DEVICE, dtype)]


def check(name, sample, got, want):
    x, args, kwargs = sample
    if name not in ("topk", "sort", "argsort") or kwargs.get("stable"):
        return assert_same(got, want, 1e-5 if any(part in name for part in ("interp", "sampl", "avg")) else 0)
    dim = kwargs.get("dim", (*args, -1, -1)[name == "topk"])
    if name == "argsort":
        return assert_ranks_like_eager(x, dim, got, x.gather(dim, want))
    assert_same(got.values, want.values, 0)
    return assert_ranks_like_eager(x, dim, got.indices, want.values)


@pytest.mark.parametrize("name", NAMES)
def test_pytorchs_samples(name, request):
    if name not in op_infos():
        pytest.skip(f"torch {torch.__version__} has no samples for {name}")
    op = op_infos()[name]
    samples = samples_of(op)
    if not request.config.getoption("--all-samples"):
        samples = random.Random(0).sample(samples, min(SLICE, len(samples)))
    for start in range(0, len(samples), SAMPLES_PER_ENGINE):
        batch = samples[start : start + SAMPLES_PER_ENGINE]

        def forward(*tensors, batch=batch):
            return [op.op(x, *args, **kwargs) for x, args, kwargs in replace_leaves(torch.Tensor, tensors, batch)]

        tensors = leaves(torch.Tensor, batch)
        converted = runner(convert(forward, *map(torch.zeros_like, tensors)))
        for sample, got, want in zip(batch, converted(*tensors), forward(*tensors)):
            check(name, sample, got, want)
    print(f"{len(samples)} samples match")
