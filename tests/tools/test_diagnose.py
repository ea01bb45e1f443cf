"""Faults are planted in a deep model, and `diagnose` must find each: in engines on a GPU, or else in the evaluator."""

import linecache

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch2trt
from support import (
    HAS_GPU,
    Net,
    as_module,
    assert_points_at,
    assert_same,
    computes_in_half,
    convert,
    floats,
    needs_half,
    on_device,
    runner,
)
from torch2trt import aten_converter, tensorrt_converter, trt
from torch2trt._build import building
from torch2trt._driver import precautions
from torch2trt._lower import Lowering
from torch2trt._tools.diagnose import inspection
from torch2trt._trt.weak_typing import UnsafeInHalf

aten = torch.ops.aten
SHAPE = (1, 8, 8, 8)


class Block(nn.Module):
    """It keeps its input's scale, times `gain`. There is one shape of convolution, since each takes seconds to time."""

    def __init__(self, gain=1.0):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 1, bias=False)
        self.conv.weight.data = (torch.eye(8) + 0.05 * torch.randn(8, 8)).view(8, 8, 1, 1) * gain

    def forward(self, x):
        return self.conv(x).relu()


def deep(*middle, depth=5):
    return nn.Sequential(*(Block() for _ in range(depth)), *middle, *(Block() for _ in range(depth)))


def diagnose(model, *inputs, **options):
    return torch2trt.diagnose(as_module(model), on_device(list(inputs or [floats(*SHAPE)])), plugins=False, **options)


def assert_blames(found, kind, submodule, source):
    assert (found.kind, found.submodule) == (kind, submodule), found
    assert not found
    assert source in linecache.getline(found.file, found.line)
    assert_points_at(str(found), source)


def negated_in(submodule):
    return lambda net, y: net.mul(y, -1.0) if net.node.location.submodule == submodule else y


def enlarge(x):
    return F.interpolate(x, scale_factor=2, mode="bilinear")[..., 4:12, 4:12]


def resize_converter(coordinates, scale=2):
    @tensorrt_converter("torch.nn.functional.interpolate")
    def convert_interpolate(ctx):
        layer = ctx.network.add_resize(ctx.method_args[0]._trt)
        layer.scales, layer.resize_mode = [1, 1, scale, scale], trt.InterpolationMode.LINEAR
        layer.coordinate_transformation = getattr(trt.ResizeCoordinateTransformation, coordinates)
        ctx.method_return._trt = layer.get_output(0)


@pytest.mark.parametrize("fp16_mode", [False, True], ids=["float32", "half"])
def test_asymmetric_coordinates(fp16_mode):
    resize_converter("ASYMMETRIC")
    found = diagnose(deep(Net(enlarge)), fp16_mode=fp16_mode)
    assert_blames(found, "faulty layer", "5", "F.interpolate")
    assert found.operation == "torch.nn.functional.interpolate(float32[1, 8, 8, 8])"
    assert "RESIZE" in found.layers.values()
    assert (found.builds, found.hidden_by_marking, found.keep_float32) == (2, False, [])
    assert "@tensorrt_converter" in str(found)


def test_a_correct_model_has_nothing_found():
    resize_converter("HALF_PIXEL")
    found = diagnose(deep(Net(enlarge)))
    assert found
    assert (found.kind, found.builds, found.ran_on) == (None, 2, "engine" if HAS_GPU else "evaluator")
    assert str(found).startswith("Nothing found in Sequential.")
    assert ("No engine was run" in str(found)) != HAS_GPU


def ranked(x):
    return x.gather(1, torch.topk(x, 8, dim=1).indices)


def topk_converters(decorator, axis):
    def layer(network, x, k):
        made = network.add_topk(x, trt.TopKOperation.MAX, k, 1 << axis)
        return made.get_output(0), made.get_output(1)

    def for_the_op(net, x, k, dim=-1, largest=True, sorted=True):
        return [net.from_trt(y) for y in layer(net.network, net.to_trt(x), k)]

    def for_the_function(ctx):
        values, indices = ctx.method_return
        values._trt, indices._trt = layer(ctx.network, ctx.method_args[0]._trt, ctx.method_args[1])

    if decorator == "aten":
        aten_converter(aten.topk.default)(for_the_op)
    else:
        tensorrt_converter("torch.topk")(for_the_function)


@pytest.mark.parametrize("decorator", ["aten", "tensorrt"])
def test_a_wrong_topk_axis_among_ties(decorator):
    """All axes are equally long, so only the values tell. ReLU makes ties, for which the right axis is not blamed."""
    model = deep(Net(ranked))
    topk_converters(decorator, axis=2)
    found = diagnose(model)
    assert_blames(found, "faulty layer", "5", "torch.topk")
    assert "TOPK" in found.layers.values()
    assert f"@{decorator}_converter" in str(found)
    topk_converters(decorator, axis=1)
    assert diagnose(model)


def test_a_wrong_shape():
    topk_converters("aten", axis=2)
    found = diagnose(nn.Sequential(Block(), Net(lambda x: torch.topk(x, 3, dim=1).values)))
    assert_blames(found, "faulty layer", "1", "torch.topk")
    assert "made float32[1, 8, 3, 8], where eager gives float32[1, 3, 8, 8]" in str(found)
    assert "TOPK" in found.layers.values()


def test_a_wrong_dynamic_shape_that_fails_later():
    @aten_converter(aten.neg.default)
    def twice(net, x):
        return net.cat([x, x])

    def forward(x):
        y = -x.relu()
        return torch.cat([x, y], 1).relu()

    found = diagnose(forward, floats(2, 4), max_batch_size=3)
    assert_blames(found, "faulty layer", "", "-x.relu()")
    assert "is float32[4, 4], where eager gives float32[2, 4]" in str(found)


def test_indices_that_a_later_line_rejects(plant):
    def forward(x):
        best = x.argmax(1, keepdim=True)
        return x.gather(1, best * 1)

    plant(aten.argmax.default, lambda net, y: net.add(y, 100))
    found = diagnose(forward, floats(3, 4))
    assert_blames(found, "faulty layer", "", "x.argmax")
    assert "One of its indices is out of range" in str(found)


@pytest.fixture
def unguarded(monkeypatch):
    """As for an overflow that a conversion cannot foresee, such as one inside a user's layers."""
    monkeypatch.setattr(precautions, "with_safeguards", lambda request: request)


def test_an_overflow_that_the_conversion_avoids_is_no_fault():
    assert diagnose(nn.Sequential(Block(1e3), Block(1e3), Block(1e-3), Block(1e-3)), fp16_mode=True)


def test_an_overflow_and_its_cure(unguarded):
    """The large values pass through a block that does not make them, and are scaled down in a third."""
    model, x = as_module(deep(Block(1e3), Block(1e3), Block(), Block(1e-3), Block(1e-3))), on_device(floats(*SHAPE))
    found = diagnose(model, x, fp16_mode=True)
    assert_blames(found, "overflow", "6.conv", "self.conv(x)")
    assert (found.keep_float32, found.builds) == (["6.conv", "7.conv", "8.conv"], 2)
    assert f"keep_float32={found.keep_float32}" in str(found)
    cured = convert(model, x, fp16_mode=True, keep_float32=found.keep_float32)
    assert_same(runner(cured)(x), model(x).detach(), 2e-2)
    partly = diagnose(model, x, fp16_mode=True, keep_float32=["6.conv", "7.conv"])
    assert (partly.submodule, partly.keep_float32) == ("8.conv", found.keep_float32)


def test_an_overflow_in_the_models_own_line_is_cured_by_its_source(unguarded):
    def forward(x, first, last):
        y = first(x)
        return last(y * y)

    model, x = as_module(Net(forward, first=Block(500.0), last=Block(1e-3))), on_device(floats(*SHAPE))
    found = diagnose(model, x, fp16_mode=True)
    assert_blames(found, "overflow", "", "y * y")
    assert found.keep_float32 == ["first", "last.conv"]
    assert diagnose(model, x, fp16_mode=True, keep_float32=found.keep_float32)


@pytest.mark.rtx
def test_the_cure_covers_each_quantised_reader(unguarded):
    members = {"first": nn.Sequential(Block(1e3), Block(1e3)), "left": Block(1e-3), "right": Block(1e-3)}
    model = Net(lambda x, first, left, right: (lambda y: left(y) + right(y))(first(x)), **members)
    found = diagnose(model, fp16_mode=True, int8_mode=True)
    assert (found.kind, found.keep_float32) == ("overflow", ["first.1.conv", "left.conv", "right.conv"])


def test_an_overflow_that_does_no_harm_is_only_noted(unguarded):
    found = diagnose(nn.Sequential(Block(5e4), nn.Hardtanh(-1e-3, 1e-3)), floats(*SHAPE).abs() + 2, fp16_mode=True)
    assert found
    assert HAS_GPU or "does no harm" in str(found)  # a real builder may keep the sum in float32


def test_error_that_builds_up(plant):
    plant(aten.relu.default, lambda net, y: net.mul(y, 1.0006))
    found = diagnose(deep())
    assert_blames(found, "built-up error", "1", "relu()")
    assert found.builds == 2


def test_a_fault_in_tiny_values_is_not_laid_on_what_scales_them_up(plant):
    plant(aten.relu.default, negated_in("1"))
    assert_blames(diagnose(nn.Sequential(Block(1e-4), Block(1e-4), Block(1e8))), "faulty layer", "1", "relu()")


def test_an_underflow_is_no_faulty_layer(unguarded):
    found = diagnose(nn.Sequential(Block(1e-4), Block(1e-4), Block(1e4), Block(1e4)), fp16_mode=True)
    assert_blames(found, "built-up error", "1.conv", "self.conv(x)")
    assert "too small for half precision" in str(found)


@pytest.mark.rtx
def test_int8_does_not_excuse_a_layer_that_is_not_quantised(tmp_path):
    model, x, cache = deep(Net(enlarge), depth=2), floats(*SHAPE), tmp_path / "ranges"
    convert(model, x, int8_mode=True, int8_calib_cache=cache)
    saved = cache.read_bytes()
    assert diagnose(model, x, int8_mode=True, int8_calib_cache=cache)
    assert cache.read_bytes() == saved
    resize_converter("ASYMMETRIC")
    assert_blames(diagnose(model, x, int8_mode=True), "faulty layer", "2", "F.interpolate")


def test_a_fault_that_marking_hides(plant, monkeypatch):
    """As a wrong fusion would be, it is there only while one tensor is no output."""
    outputs, add_nodes = [], Lowering.add_nodes

    def noting_outputs(lowering, graph, *args, **kwargs):
        outputs[:] = graph.outputs
        add_nodes(lowering, graph, *args, **kwargs)

    monkeypatch.setattr(Lowering, "add_nodes", noting_outputs)
    plant(
        aten.convolution.default, lambda net, y: y if net.node.outputs[0] in outputs else negated_in("3.conv")(net, y)
    )
    found = diagnose(deep(depth=4))
    assert_blames(found, "faulty layer", "3.conv", "self.conv(x)")
    assert found.hidden_by_marking
    assert "Marking intermediate outputs hid this fault" in str(found)
    assert {"CONVOLUTION", "ACTIVATION"} <= set(found.layers.values())
    assert found.builds <= 2 + 4  # for 16 values


def test_a_large_model_is_marked_a_part_at_a_time(plant, monkeypatch):
    most, counts, build = 6 * 4 * torch.Size(SHAPE).numel(), [], building.build
    monkeypatch.setattr(inspection.Inspection, "_most_bytes", lambda _: most)
    monkeypatch.setattr(building, "build", lambda *given: counts.append(given[1].num_outputs) or build(*given))
    plant(aten.relu.default, negated_in("4"))
    assert_blames(diagnose(deep()), "faulty layer", "4", "relu()")
    assert counts == [1, 6, 7]


def test_a_value_that_tensorrt_will_not_return_is_tested_with_its_reader(plant, monkeypatch):
    build = building.build

    def refusing_bools(builder, network, *rest):
        if any(network.get_output(index).dtype == trt.bool for index in range(network.num_outputs)):
            raise torch2trt.BuildError("no bools")
        return build(builder, network, *rest)

    monkeypatch.setattr(building, "build", refusing_bools)
    plant(aten.where.self, lambda net, y: net.mul(y, -1.0))
    found = diagnose(lambda x: torch.where(x > 0, x, x.relu()), floats(6))
    assert_blames(found, "faulty layer", "", "torch.where")
    assert "no bools" in str(found)


def test_near_ties_are_no_fault(plant):
    def forward(x, table):
        scores = torch.stack([x.abs(), F.leaky_relu(x.abs())])
        return table[scores.argmax(0)], scores.topk(1, 0).indices

    plant(aten.leaky_relu.default, lambda net, y: net.mul(y, 1 + 2.0**-21))
    assert diagnose(Net(forward, table=floats(2)), floats(30))


@pytest.mark.rtx
@pytest.mark.parametrize("is_plain_refused", [False, True])
def test_marked_engines_have_the_plain_ones_precision(is_plain_refused, monkeypatch, recwarn, unguarded):
    """TensorRT 8 offers a group of layers with many results only in half precision."""

    def build(builder, network, *rest):
        has_half = computes_in_half(network)
        if has_half and (is_plain_refused or network.num_outputs > 3):
            raise UnsafeInHalf("only in half precision")
        halves.append(has_half)
        return true_build(builder, network, *rest)

    true_build, halves = building.build, []
    monkeypatch.setattr(building, "build", build)
    found = diagnose(nn.Sequential(Block(1e3), Block(1e3)), fp16_mode=True)
    assert found.kind == (None if is_plain_refused else "overflow"), found
    assert set(halves) == {not is_plain_refused}
    assert sum("without fp16_mode" in str(caution.message) for caution in recwarn) == is_plain_refused


@needs_half
def test_a_half_scalar_can_be_marked():
    assert diagnose(lambda x: x.max().half().float(), floats(5, 3))


def test_values_of_every_kind_can_be_marked():
    def forward(pair, *, limit):
        x, labels = pair["x"], pair["labels"]
        chosen = x[x[:, 0] > limit].relu()
        places = torch.arange(x.shape[0], device=x.device) + labels
        labels.add_(1)
        return {"x": x, "same": x.clone(), "chosen": chosen, "rest": (places > 2, x.max(), places.byte())}

    inputs = on_device({"pair": {"x": floats(5, 3), "labels": torch.arange(5)}, "limit": torch.tensor(-1.0)})
    shapes = {"pair": {"x": (8, 3), "labels": (8,)}, "limit": ()}
    found = torch2trt.diagnose(forward, inputs, max_shapes=shapes, plugins=False)
    assert found, found
    assert found.builds == 2
    assert inputs["pair"]["labels"].tolist() == list(range(5))


def test_a_fault_among_masked_rows(plant):
    plant(aten.relu.default, negated_in(""))
    found = diagnose(lambda x: x[x[:, 0] > 0].relu().sum(0), floats(8, 3))
    assert_blames(found, "faulty layer", "", "relu()")
    assert found.operation.startswith("aten.relu")


def test_a_batch_norm_stays_folded():
    """Unfolded, the convolution's result would overflow."""
    norm = nn.BatchNorm2d(8)
    norm.running_var.fill_(1e10)
    found = diagnose(nn.Sequential(Block(5e4).conv, norm, Block()), fp16_mode=True)
    assert found
    assert "overflows" not in str(found)


def test_what_cannot_be_converted_is_raised():
    with pytest.raises(torch2trt.UnsupportedOpError, match="lgamma"):
        diagnose(torch.lgamma, floats(3))
    with pytest.raises(ValueError, match="Diagnose without use_onnx"):
        diagnose(torch.relu, floats(3), use_onnx=True)
