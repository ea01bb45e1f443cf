"""TensorRT 8 has no int64. Values are narrowed at the edge, and never wrap in silence."""

import pytest
import torch

from cases import CASE_NAMES, CASES
from support import assert_matches_eager, convert, floats, on_device, refusal, runner

pytestmark = pytest.mark.usefixtures("without_int64")
SMALL = torch.tensor([1, 2, 3])


@pytest.mark.rtx
@pytest.mark.parametrize("name", CASE_NAMES)
def test_the_table_with_narrow_integers(name):
    case = CASES[name]
    assert_matches_eager(case.model, *case.inputs, **case.options)


def test_the_whole_of_int32_passes_through():
    assert_matches_eager(lambda n: n.clone(), torch.tensor([-(2**31), 0, 2**31 - 1]))


@pytest.mark.parametrize("value", [2**31, -(2**31) - 1])
def test_an_input_beyond_int32_is_an_error(value):
    with pytest.raises(OverflowError, match=f"input_0 holds {value}"):
        runner(convert(lambda n: n.clone(), SMALL))(on_device(torch.tensor([0, value, 0])))


@pytest.mark.parametrize(
    "model",
    [lambda n: n * n, lambda n: n + n, lambda n: -n - n, lambda n: n.sum(), lambda n: (n.float() * 4).long()],
    ids=["product", "sum", "difference", "reduction", "cast"],
)
def test_a_result_beyond_int32_is_an_error_at_its_line(model):
    converted = assert_matches_eager(model, SMALL)
    with pytest.raises(OverflowError, match=r"test_integers.py line"):
        runner(converted)(on_device(torch.full((3,), 2**30 + 5)))


def test_a_constant_beyond_int32_is_refused():
    assert "does not fit" in refusal(lambda n: n + 2**40, SMALL)


def test_arithmetic_on_indices_needs_no_check():
    converted = assert_matches_eager(lambda x: x.argmax(1) * 256 + x.argmin(1), floats(4, 9))
    assert converted.network.num_outputs == 1
