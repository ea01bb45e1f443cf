"""A test's id tells whether an engine or the evaluator answered it."""

import pytest
from torch import nn

import support
import torch2trt
from support import as_module, backends, convert, floats, on_device


def by_way_of_a_helper(x):
    return support.runner(convert(nn.ReLU(), x))(on_device(x))


@pytest.fixture
def answer():
    return by_way_of_a_helper(floats(3))


def test_one_that_reaches_a_backend_is_named_after_it(request, answer):
    assert request.node.name.endswith(f"[{backends.NAME}]")


def test_one_that_does_not_is_not(request):
    assert request.node.name == "test_one_that_does_not_is_not"


@pytest.mark.rtx
@pytest.mark.parametrize(
    "use",
    [
        lambda x: by_way_of_a_helper(x),
        lambda x: torch2trt.verify(as_module(nn.ReLU()), convert(nn.ReLU(), x), [x]),
        lambda x: torch2trt.diagnose(as_module(nn.ReLU()), [x]),
    ],
    ids=["runner", "verify", "diagnose"],
)
def test_a_use_that_the_id_does_not_name_fails(use):
    with pytest.raises(pytest.fail.Exception, match=r"pytest\.mark\.backend"):
        use(floats(3))
