"""A seeded slice of PyTorch's own samples. `python tests/opinfo.py` runs them all."""

import re

import pytest
import torch

import opinfo
from support import HAS_GPU

SELECTING = r"max_(un)?pool\dd(?!_)|pixel_|_with_dim|^(arg(max|min|sort)|topk|m?sort|gather|index_select|take_along.*)$"
RESIZING = r"interpolate|upsample_(nearest|bilinear)|adaptive_avg_pool|grid_sample"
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


@pytest.mark.parametrize("name", [name for name in opinfo.claimed() if re.search(f"{SELECTING}|{RESIZING}", name)])
def test_resizes_and_selections(name, request):
    """With bytes too, and with no tolerance for what only picks values."""
    most = None if request.config.getoption("--all-samples") else FAMILY_SLICE
    outcome = assert_matches(name, most, (*opinfo.DTYPES, torch.uint8), 1e-5 if re.search(RESIZING, name) else 0)
    assert outcome.matched
    assert not outcome.refusals


@pytest.mark.parametrize("name", [name for name in opinfo.claimed() if not re.search(f"{SELECTING}|{RESIZING}", name)])
def test_the_other_operations(name):
    assert_matches(name, SLICE)
