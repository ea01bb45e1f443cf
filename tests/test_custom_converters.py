"""`@tensorrt_converter`, on functions that no tracer can see into."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch2trt
from support import (
    Net,
    assert_matches_eager,
    assert_points_at,
    convert,
    floats,
    layer_types,
    on_device,
    refusal,
    runner,
)
from torch2trt import add_missing_trt_tensors, broadcast_trt_tensors, get_arg, tensorrt_converter, trt, trt_

X = floats(2, 3, 4, 5)
BATCHES = {"max_batch_size": 8, "also": [[floats(1, 3, 4, 5)], [floats(5, 3, 4, 5)], [floats(8, 3, 4, 5)]]}


def through_numpy(function, x):
    return torch.from_numpy(np.ascontiguousarray(function(x.detach().cpu().numpy()))).to(x.device)


def scaled_sinh(x, gain=1.0):
    return through_numpy(lambda array: np.sinh(array) * np.float32(gain), x)


def convert_scaled_sinh(ctx):
    x = ctx.method_args[0]
    handle, gain = trt_(ctx.network, x, get_arg(ctx, "gain", 1, 1.0))
    curve = ctx.network.add_unary(handle, trt.UnaryOperation.SINH).get_output(0)
    ctx.method_return._trt = ctx.network.add_elementwise(curve, gain, trt.ElementWiseOperation.PROD).get_output(0)


def flatten(x):
    return through_numpy(lambda array: array.reshape(len(array), -1), x)


def reshaper(dims):
    def convert_flatten(ctx):
        layer = ctx.network.add_shuffle(ctx.method_args[0]._trt)
        layer.reshape_dims = dims
        ctx.method_return._trt = layer.get_output(0)

    return convert_flatten


def test_without_a_converter_the_function_is_refused():
    message = refusal(lambda x: scaled_sinh(x), X)
    assert_points_at(message, ".numpy()")
    assert "@tensorrt_converter" in message


@pytest.mark.parametrize("method", [scaled_sinh, f"{__name__}.scaled_sinh"], ids=["object", "name"])
def test_a_numpy_function_with_a_dynamic_batch(method):
    tensorrt_converter(method)(convert_scaled_sinh)

    def forward(x, conv):
        y = scaled_sinh(conv(x), gain=0.5) + scaled_sinh(x, 0.25)
        return y, F.interpolate(y, scale_factor=2).view(y.shape[0], -1)

    assert_matches_eager(Net(forward, conv=nn.Conv2d(3, 3, 1)), X, **BATCHES)


def test_the_converter_sees_float32_under_fp16_mode():
    tensorrt_converter(scaled_sinh)(convert_scaled_sinh)
    model = Net(lambda x, conv: conv(scaled_sinh(conv(x), 0.5)), conv=nn.Conv2d(3, 3, 1))
    assert_matches_eager(model, X, fp16_mode=True, tolerance=4e-3)


def test_a_function_that_changes_the_shape():
    tensorrt_converter(flatten)(reshaper((0, 60)))
    model = Net(lambda x, linear: linear(flatten(x)) + x.mean((1, 2, 3))[:, None], linear=nn.Linear(60, 2))
    assert_matches_eager(model, X, **BATCHES)


def test_a_converter_that_bakes_in_the_samples_batch_is_refused():
    tensorrt_converter(flatten)(reshaper((2, 60)))
    assert "fixes axis 0 at 2" in refusal(lambda x: flatten(x), X, max_batch_size=8)


def test_a_converter_that_gives_the_wrong_shape_is_refused():
    tensorrt_converter(flatten)(reshaper((4, 30)))
    assert "made float32[4, 30], where eager gives float32[2, 60]" in refusal(lambda x: flatten(x), X)


def test_a_branch_on_a_length_that_the_converter_makes_is_checked_by_the_engine():
    tensorrt_converter(flatten)(reshaper((0, 60)))

    def forward(x):
        y = flatten(x)
        return y + 1 if y.shape[0] != 3 else y

    converted = assert_matches_eager(forward, X, **BATCHES)
    with pytest.raises((ValueError, RuntimeError), match="the model relies on"):
        runner(converted)(on_device(floats(3, 3, 4, 5)))


def test_a_modules_forward_with_its_weights_and_context():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(floats(1, 3, 1, 1))

        def forward(self, x):
            return through_numpy(lambda array: array * self.weight.detach().cpu().numpy(), x)

    seen = []

    @tensorrt_converter(Scale.forward)
    def convert_scale(ctx):
        module, x = ctx.method_args
        seen.append((ctx.current_module_name(), ctx.current_module() is module, ctx.torch2trt_kwargs["fp16_mode"]))
        handles = broadcast_trt_tensors(ctx.network, add_missing_trt_tensors(ctx.network, [x, module.weight]), 4)
        ctx.method_return._trt = ctx.network.add_elementwise(*handles, trt.ElementWiseOperation.PROD).get_output(0)

    model = nn.Sequential(nn.Tanh(), Scale())
    assert_matches_eager(model, X, **BATCHES)
    assert seen == [("1", True, False)]
    assert not hasattr(model[1].weight, "_trt")


def test_a_built_in_is_overridden_even_when_it_works_in_place():
    @tensorrt_converter("torch.nn.ReLU.forward")
    def convert_relu(ctx):
        handles = trt_(ctx.network, ctx.method_args[1], 0.0)
        ctx.method_return._trt = ctx.network.add_elementwise(*handles, trt.ElementWiseOperation.MAX).get_output(0)

    def forward(x, relu):
        y = x - 1.5
        relu(y)
        return y

    original = nn.ReLU.forward
    assert "ACTIVATION" not in layer_types(assert_matches_eager(Net(forward, relu=nn.ReLU(inplace=True)), X))
    assert nn.ReLU.forward is original


def test_several_results_get_eagers_dtypes():
    @tensorrt_converter("torch.topk")
    def convert_topk(ctx):
        layer = ctx.network.add_topk(ctx.method_args[0]._trt, trt.TopKOperation.MAX, ctx.method_args[1], 1 << 3)
        for index, result in enumerate(ctx.method_return):
            result._trt = layer.get_output(index)

    assert layer_types(assert_matches_eager(lambda x: torch.topk(x, 2), X, **BATCHES)).count("TOPK") == 1


def test_a_converter_that_sets_nothing_is_refused():
    tensorrt_converter(scaled_sinh)(lambda ctx: None)
    message = refusal(lambda x: scaled_sinh(x), X)
    assert "must set ._trt" in message
    assert_points_at(message, "scaled_sinh(x)")


def test_a_converter_that_raises_shows_its_own_line():
    tensorrt_converter(scaled_sinh)(lambda ctx: ctx.method_kwargs["gain"])
    message = refusal(lambda x: scaled_sinh(x), X)
    assert "raised KeyError('gain')" in message
    assert 'ctx.method_kwargs["gain"]' in message


def test_disabled_converters_and_missing_functions_are_skipped():
    tensorrt_converter("torch.tanh", enabled=False)(lambda ctx: None)
    tensorrt_converter("torch.not_in_this_version")(lambda ctx: None)
    assert layer_types(convert(lambda x: torch.tanh(x), X)) == ["ACTIVATION"]


def test_helpers_outside_a_converter_say_so():
    with pytest.raises(RuntimeError, match="only inside a @tensorrt_converter"):
        torch2trt.add_trt_constant(None, X)
