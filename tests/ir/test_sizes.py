"""Searches of a shape range, which stay small however wide it is."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from support import assert_matches_eager, floats, on_device, runner
from torch2trt._base.errors import Refused
from torch2trt._capture.tracing import counterexamples
from torch2trt._ir.sizes import AxisRanges, Size, evaluate

N, LONGEST = Size.axis("n"), 2**31 - 1
WIDE = AxisRanges({"n": (1, LONGEST)})


def test_a_wide_axis_is_sampled_at_its_ends_and_where_the_size_turns():
    grid, is_exhaustive = WIDE.grid(N)
    assert len(grid["n"]) < 10_000 and not is_exhaustive
    assert WIDE.extremes(N // 2 + 3) == (3, LONGEST // 2 + 3)
    assert WIDE.extremes(Size("%", (N, 1000))) == (0, 999)
    assert counterexamples(Size("!=", (N, 123_456_789)), WIDE) == ([{"n": 123_456_789}], False)


def test_many_axes_do_not_need_every_corner():
    ranges = AxisRanges({f"n{number}": (1, 9) for number in range(60)})
    axes = list(map(Size.axis, ranges.bounds))
    difference = sum(axes[::2]) - sum(axes[1::2])
    assert len(ranges.grid(difference)[0]["n0"]) < 10_000
    assert ranges.extremes(difference) == (-240, 240)
    assert ranges.extremes(sum(axes)) == (60, 540)


def test_too_many_values_to_look_at_are_refused():
    with pytest.raises(Refused, match="at most 16,777,216 lengths"):
        WIDE.values(N)


@pytest.mark.filterwarnings("error")
def test_a_divisor_of_zero_does_not_warn():
    lengths = {"n": np.arange(3)}
    assert evaluate(6 // N, lengths).tolist() == [0, 6, 3]
    assert evaluate(Size("%", (5, N)), lengths).tolist() == [0, 0, 1]
    assert evaluate(Size("floor", (Size("/", (6, N)),)), lengths).tolist() == [0, 6, 3]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_dividing_by_a_count_does_not_warn():
    assert_matches_eager(lambda x: x * (20 // x[x > 0].shape[0]), floats(7))


@pytest.mark.rtx
def test_a_long_recording_converts_and_keeps_its_condition():
    def forward(x):
        return F.avg_pool1d(x, 2) if x.shape[2] != 5_000_001 else x

    shapes = {"min_shapes": [(1, 1, 2)], "max_shapes": [(1, 1, 10**8)]}
    converted = assert_matches_eager(forward, floats(1, 1, 16), also=[[floats(1, 1, 101)]], **shapes)
    with pytest.raises(ValueError, match="5000001"):
        runner(converted)(on_device(torch.zeros(1, 1, 5_000_001)))
