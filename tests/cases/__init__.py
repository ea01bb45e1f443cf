"""The table of small modules. Between them they use every converter; one with several results costs one build."""

import pytest

from support import needs_half

from . import layers, movement, numbers, others, resize, selection, sequences, sorted_and_solved  # noqa: F401 (they fill the table)
from .table import AWKWARD_ROWS, CASES, FLOAT_MAX, HALF_TOLERANCE

__all__ = ["AWKWARD_ROWS", "CASES", "CASE_NAMES", "FLOAT_MAX", "HALF_TOLERANCE"]

IN_EAGER_HALF = {
    "infinite_constants_in_half",
    "resize_half_beyond_2048",
    "topk_ranks_nan_above_infinity",
    "half_model",
    "gathered_resizes_in_half",
    "selections_in_half",
    "labels_of_a_dynamic_upsampling",
}
CASE_NAMES = [pytest.param(name, marks=[needs_half] if name in IN_EAGER_HALF else []) for name in CASES]
