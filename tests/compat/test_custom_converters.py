"""`@tensorrt_converter`, on functions that no tracer can see into."""

import operator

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


def stretch(x, rows):
    return through_numpy(lambda array: array.repeat(2, 3) * np.float32(rows / x.shape[1]), x)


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


def test_axes_of_1_are_put_right():
    tensorrt_converter(flatten)(reshaper((0, 1, 60, 1)))
    assert_matches_eager(lambda x: flatten(x), X, **BATCHES)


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


def as_sum(ctx):
    handles = trt_(ctx.network, *ctx.method_args)
    ctx.method_return._trt = ctx.network.add_elementwise(*handles, trt.ElementWiseOperation.SUM).get_output(0)


@pytest.mark.parametrize(
    ("method", "call"),
    [
        ("torch.Tensor.__add__", operator.add),
        (torch.Tensor.__add__, operator.add),
        ("torch.Tensor.__iadd__", operator.iadd),
        (torch.Tensor.add, lambda a, b: a.add(b)),
        (torch.add, lambda a, b: torch.add(a, b)),
    ],
    ids=["operator by name", "operator", "in place", "method", "function"],
)
def test_torchs_own_are_overridden_by_the_last_registration(method, call):
    seen = []

    @tensorrt_converter("torch.tanh", enabled=torch2trt.trt_version() < "7.0")
    @tensorrt_converter(method)
    def convert_add(ctx):
        raise AssertionError("an earlier registration")

    @tensorrt_converter(method, enabled=torch2trt.trt_version() >= "7.0")
    def convert_add_again(ctx):
        seen.append(torch2trt.get_conversion_context() is ctx and ctx.lock)
        as_sum(ctx)

    assert_matches_eager(lambda x: call(torch.tanh(x), 2.0), X)
    assert seen == [True]
    assert "__add__" not in vars(torch.Tensor)
    assert torch2trt.get_conversion_context() is None


def test_a_helper_sets_trt_on_a_weight_only_until_the_converter_returns():
    class Shift(nn.Module):
        def __init__(self):
            super().__init__()
            self.offset = nn.Parameter(floats(1, 1, 4, 5))

        def forward(self, x):
            return through_numpy(lambda array: array + self.offset.detach().cpu().numpy(), x)

    model = Shift()

    @tensorrt_converter(model.forward)
    def convert_shift(ctx):
        module, x = ctx.method_args
        assert torch2trt.check_torch_dtype(x, module.offset, 2) == torch.float32
        assert not hasattr(module.offset, "_trt")
        add_missing_trt_tensors(ctx.network, [module.offset])
        assert tuple(module.offset._trt.shape) == (4, 5)
        layer = ctx.network.add_elementwise(*trt_(ctx.network, x, module.offset), trt.ElementWiseOperation.SUM)
        torch2trt.set_layer_precision(ctx, layer)
        ctx.method_return = torch.empty_like(x)
        ctx.method_return._trt = layer.get_output(0)

    for _ in range(2):
        assert_matches_eager(model, X)
    assert not hasattr(model.offset, "_trt")


def test_sizes_follow_dynamic_axes_through_arithmetic():
    @tensorrt_converter(stretch)
    def convert_stretch(ctx):
        x, rows = ctx.method_args
        with torch2trt.use_shape_wrapping(False):
            assert type(x.shape) is torch.Size
        assert isinstance(x.shape, torch2trt.SizeWrapper) and x.size() == X.shape and type(x + 1) is torch.Tensor
        layer = ctx.network.add_resize(x._trt)
        layer.set_input(1, torch2trt.make_size_wrapper([*x.shape[:2], rows, (8 * x.size(-1) + 5) // 4 - 1])._trt)
        layer.coordinate_transformation = trt.ResizeCoordinateTransformation.ASYMMETRIC
        y = layer.get_output(0)
        for number, operation in ((rows, "PROD"), (x.shape[1], "DIV")):
            operand = trt_(ctx.network, x, number)[1]
            y = ctx.network.add_elementwise(y, operand, getattr(trt.ElementWiseOperation, operation)).get_output(0)
        ctx.method_return._trt = y

    shapes = {"min_shapes": [(1, 3, 2, 2)], "max_shapes": [(4, 3, 8, 8)], "also": [[floats(3, 3, 7, 2)]]}
    assert_matches_eager(lambda x: stretch(x, x.shape[2]), X, **shapes)


def test_an_observer_sees_each_call_once_and_changes_nothing():
    seen = []

    @tensorrt_converter("torch.nn.ReLU.forward", is_real=False)
    @tensorrt_converter("torch.Tensor.neg", is_real=False)
    def observe(ctx):
        seen.append((ctx.method_str, ctx.current_module_name(), ctx.method_return.max().item()))
        ctx.method_return.zero_()

    assert_matches_eager(Net(lambda x, act: act(x).neg(), act=nn.ReLU()), X)
    assert seen == [("torch.nn.ReLU.forward", "act", 1), ("torch.Tensor.neg", "", -1)]


def test_calls_inside_an_observed_function_are_converted():
    tensorrt_converter(scaled_sinh)(convert_scaled_sinh)
    tensorrt_converter(Net.forward, is_real=False)(lambda ctx: None)
    assert_matches_eager(lambda x: scaled_sinh(x), X)


def test_an_observer_that_adds_layers_is_refused():
    tensorrt_converter("torch.add", is_real=False)(as_sum)
    assert "With is_real=False it only observes" in refusal(lambda x: torch.add(x, x), X)


def test_the_table_of_converters_is_the_real_one():
    table = torch2trt.CONVERTERS
    tensorrt_converter(flatten)(reshaper((0, 60)))
    table[scaled_sinh] = {**table[flatten], "converter": convert_scaled_sinh}
    assert table[scaled_sinh]["method_str"] == f"{__name__}.scaled_sinh"
    assert list(table)[-2:] == [flatten, scaled_sinh]
    assert torch2trt.check(lambda x: scaled_sinh(x), [X])
    del table[scaled_sinh]
    assert not torch2trt.check(lambda x: scaled_sinh(x), [X])
    with pytest.raises(KeyError, match="built-in converters are not in CONVERTERS"):
        table["torch.relu"]
