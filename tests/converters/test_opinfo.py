"""A seeded slice of PyTorch's own samples. `python tests/opinfo.py` runs them all."""

import pytest
import torch

import opinfo
from support import HAS_GPU

MODES = ["nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear", "area"]
POOLS = ["adaptive_avg_pool", "adaptive_max_pool", "max_pool", "max_unpool"]
FUNCTIONAL = [
    *(f"interpolate.{mode}" for mode in MODES),
    *(f"{pool}{rank}d" for pool in POOLS for rank in (1, 2, 3)),
    *(f"max_unpool{rank}d.grad" for rank in (1, 2, 3)),
    *("upsample_nearest", "upsample_bilinear", "pixel_shuffle", "pixel_unshuffle", "grid_sample"),
]
RESIZES_AND_SELECTIONS = [
    *(f"nn.functional.{name}" for name in FUNCTIONAL),
    *("_upsample_bilinear2d_aa", "grid_sampler_2d", "grid_sampler_3d"),
    *("argmax", "argmin", "max.reduction_with_dim", "min.reduction_with_dim", "topk", "sort", "argsort", "msort"),
    *("gather", "index_select", "take_along_dim"),
]
FAMILY_SLICE, SLICE = (4, 2) if HAS_GPU else (8, 2)


def assert_matches(name, *settings):
    if name not in opinfo.op_infos():
        pytest.skip(f"torch {torch.__version__} has no samples for {name}")
    outcome = opinfo.outcome_of(name, *settings)
    assert not outcome.faults, outcome.faults[0]
    if opinfo.is_as_the_page_was_made():  # other versions and devices have other samples
        assert outcome.matched
        assert not outcome.refusals
    return outcome


@pytest.mark.parametrize("name", RESIZES_AND_SELECTIONS)
def test_resizes_and_selections(name, request):
    """With bytes too, and with no tolerance for what only picks values."""
    most = None if request.config.getoption("--all-samples") else FAMILY_SLICE
    tolerance = 1e-5 if any(part in name for part in ("interp", "sampl", "avg")) else 0
    outcome = assert_matches(name, most, (*opinfo.DTYPES, torch.uint8), tolerance)
    assert outcome.matched
    assert not outcome.refusals


@pytest.mark.parametrize("name", [name for name in opinfo.claimed() if name not in RESIZES_AND_SELECTIONS])
def test_the_other_operations(name):
    assert_matches(name, SLICE)
