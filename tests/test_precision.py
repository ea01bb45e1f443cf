"""Half precision goes only where it was chosen. TensorRT 8's builder would take it further wherever that is faster."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import Net, assert_matches_eager, convert, floats, needs_half
from torch2trt import _tensorrt, _weak_typing, tensorrt_converter, trt

LARGE = floats(1, 64, 2048) * 1e6


def mask(x, conv):
    scores = conv(x).relu()
    return F.interpolate(conv(scores + conv(scores.mean((2, 3), keepdim=True))), scale_factor=2).argmax(1)


def test_what_follows_a_convolution_stays_in_half():
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1))
    network = assert_matches_eager(model, floats(1, 8, 4, 4), fp16_mode=True, tolerance=4e-3).network
    outputs = [network.get_layer(index).get_output(0) for index in range(network.num_layers)]
    assert [output.dtype for output in outputs] == [trt.float16] * 5 + [trt.float32]


@needs_half
def test_float32_stays_exact_beside_half():
    def forward(x, first, second):
        chosen = torch.where((first > 0) & (second > 0), x, -x)
        return chosen, F.interpolate(chosen, scale_factor=2).argmax(2)

    assert_matches_eager(forward, LARGE, floats(*LARGE.shape).half(), floats(*LARGE.shape).half(), tolerance=0)


@pytest.mark.parametrize("dynamic", [{}, {"max_batch_size": 2}], ids=["fixed", "dynamic"])
def test_the_argmax_of_half_scores_is_not_widened(dynamic):
    converted = convert(Net(mask, conv=nn.Conv2d(8, 8, 1)), floats(1, 8, 4, 4), fp16_mode=True, **dynamic)
    assert not _weak_typing.may_compile_float32(converted.network)


@pytest.mark.parametrize(
    "model", [lambda x: x.argmax(1), lambda x: x.int() + 0.5, lambda x: x @ x], ids=["bools", "integers", "products"]
)
def test_float32_that_the_graph_compiler_may_get_is_found(model):
    assert _weak_typing.may_compile_float32(convert(model, floats(4, 4)).network)


@pytest.mark.gpu
def test_a_custom_converters_layers_are_pinned_too():
    if _tensorrt.is_strongly_typed():
        pytest.skip("only TensorRT 8 needs pins")

    @tensorrt_converter("torch.neg")
    def convert_neg(ctx):
        ctx.method_return._trt = ctx.network.add_unary(ctx.method_args[0]._trt, trt.UnaryOperation.NEG).get_output(0)

    converted = assert_matches_eager(lambda x, y: (torch.neg(x), y), LARGE, floats(2).half(), tolerance=0)
    assert converted.network.get_layer(0).precision_is_set
