"""The helpers that most tests import, gathered under one name."""

# ruff: noqa: F401
from .assertions import (
    assert_matches_eager,
    assert_points_at,
    assert_ranks_like_eager,
    assert_same,
    failure_unless_dense,
    refusal,
    runner,
)
from .checking import checked_conversions
from .machine import DEVICE, HAS_GPU, HAS_HALF, ROUTES, needs_half
from .models import TEST_OPS, Net, as_module, convert, floats, on_device
from .networks import computes_in_half, layer_types
