"""Where Q/DQ layers go, how weights are rounded for them, and what is left in floats."""

import json
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import Net, as_module, assert_same, convert, floats, layer_types, needs_half, on_device, runner
from support.qdq import in_int8, sources, steps
from torch2trt import _trt, trt
from torch2trt._build import definition
from torch2trt._build.int8 import placement, ranges, sensitivity
from torch2trt._capture import capture, run_graph
from torch2trt._ir.ports import Input
from torch2trt._ir.quantization import Range, Ranges
from torch2trt._ir.structure import Structure
from torch2trt._lower import layers
from torch2trt._rewrite import as_computed
from torch2trt._rewrite.int8 import balance, choice, weights
from torch2trt._trt import weak_typing

IMAGES = floats(8, 16, 8, 8)


def error(converted, model, x):
    with torch.no_grad():
        got, want = runner(converted)(on_device(x)), model(on_device(x))
    return float((got - want).norm() / want.norm())


def residual(x, stem, norm, a, b, shortcut, c, head):
    x = F.max_pool2d(norm(stem(x)).relu(), 2)
    x = (a(x) + x).relu()
    x = (b(x) + shortcut(x)).relu()
    x = torch.cat([c(x).relu(), F.max_pool2d(x, 3, 1, 1)], 1)
    return head(F.adaptive_avg_pool2d(x, 1).flatten(1))


@pytest.fixture
def resnet(monkeypatch):
    monkeypatch.setattr(placement, "_DEFAULT_TOLERANCE", 1)
    torch.manual_seed(0)
    convolutions = {name: nn.Conv2d(16, 16, 3, padding=1) for name in ("stem", "a", "b", "shortcut", "c")}
    return as_module(Net(residual, **convolutions, norm=nn.BatchNorm2d(16), head=nn.Linear(32, 8)))


@pytest.mark.parametrize("fp16_mode", [False, pytest.param(True, marks=needs_half)])
def test_sums_and_pools_read_int8_at_the_scale_of_the_products(resnet, fp16_mode):
    options = {"int8_mode": True, "int8_calib_dataset": IMAGES, "fp16_mode": fp16_mode, "max_batch_size": 8}
    converted = convert(resnet, IMAGES[:1], **options)
    assert all(in_int8(converted))
    assert [sorted(kinds) for kinds in sources(converted, "ELEMENTWISE")[:2]] == [["CONVOLUTION", "DEQUANTIZE"]] * 2
    assert sources(converted, "POOLING") == [["ACTIVATION"], ["DEQUANTIZE"]]
    assert sum(len(scales) == 1 for scales in steps(converted)) == 6  # five operands, and one shortcut
    assert error(converted, resnet, IMAGES) < 0.03


def test_a_narrow_convolution_is_int8_only_beside_another_product():
    model = Net(lambda x, a, b, c: (a(x), c(b(x))), **{name: nn.Conv2d(3, 3, 1) for name in "abc"})
    assert in_int8(convert(model, IMAGES[:, :3], int8_mode=True)) == [False, True, True]


def test_narrow_convolutions_are_judged_in_one_walk(monkeypatch):
    model, x = nn.Sequential(*(nn.Conv2d(3, 3, 1) for _ in range(30))), IMAGES[:, :3]
    captured = capture(model.eval(), *Structure.of([x], ""), [Input("x", x.dtype, *[x.shape] * 3)])
    monkeypatch.setattr(choice, "weighted_operand", asked := Mock(wraps=choice.weighted_operand))
    assert not choice.slower_in_int8(captured.graph)
    assert asked.call_count <= 2 * len(captured.graph.nodes)


def test_a_sum_after_the_last_product_stays_exact():
    model = as_module(Net(lambda x, a, b: b(y := a(x)) + y + x, a=nn.Conv2d(16, 16, 1), b=nn.Conv2d(16, 16, 1)))
    nn.init.zeros_(model.b.weight)
    converted = convert(model, IMAGES, int8_mode=True)
    assert not any("DEQUANTIZE" in kinds for kinds in sources(converted, "ELEMENTWISE"))
    assert error(converted, model, IMAGES) < 0.01


@pytest.mark.rtx
def test_a_weakly_typed_builder_finds_no_pin_or_cast_among_the_int8_layers(resnet, monkeypatch):
    def finish(self, layer, pin=None):
        pinned.extend([_trt.layer_type(layer)] * (_trt.layer_type(layer) not in self.unpinned))
        true_finish(self, layer)

    pinned, true_finish = [], layers.Layers.finish
    monkeypatch.setattr(layers.Layers, "finish", finish)
    monkeypatch.setattr(definition, "_trt", type("Weak", (), {**vars(_trt), "is_strongly_typed": lambda: False}))
    resnet.head = nn.Sequential(nn.Unflatten(1, (32, 1, 1)), nn.Conv2d(32, 8, 1), nn.Softmax(1))
    converted = convert(resnet, IMAGES, int8_mode=True, fp16_mode=True)
    assert pinned == ["REDUCE", "SOFTMAX"]
    assert "CAST" not in layer_types(converted)


def test_a_pin_that_the_builder_broke_is_told_from_its_warning_of_an_int8_convolution(monkeypatch):
    network = [Mock(precision_is_set=is_set, precision=trt.float32) for is_set in (False, True, True)]
    for number, layer in enumerate(network, 1):
        layer.name = f"layer #{number}"
    monkeypatch.setattr(_trt, "layers_of", list)
    warnings = [f"No implementation of layer #{number} obeys the requested constraints." for number in (1, 2)]
    assert weak_typing.disobeyed([*warnings, "layer #3 has small weights"], network) == ["layer #2"]


@pytest.fixture
def delicate():
    """One channel of the third operand is large and matters little, so INT8 would lose all the others."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Conv2d(16, 16, 1, bias=False) for _ in range(5)))
    model[1].weight.data[0] *= 300
    model[2].weight.data[:, 0] /= 300
    return as_module(model)


def test_the_activations_that_cause_most_of_the_error_stay_in_floats(delicate, tmp_path):
    model, options = delicate, {"int8_mode": True, "int8_calib_cache": tmp_path / "ranges.json"}
    converted = convert(model, IMAGES[:1], int8_calib_dataset=IMAGES, **options)
    assert in_int8(converted) == [True, True, False, True, True]
    assert error(converted, model, IMAGES[:1]) < 0.04
    from_the_file = convert(model, torch.ones_like(IMAGES[:1]), **options)
    assert_same(*(runner(each)(on_device(IMAGES[:1])) for each in (from_the_file, converted)), 1e-6)
    assert all(in_int8(convert(model, IMAGES[:1], int8_tolerance=1, verify=False, **options)))


def test_errors_are_measured_where_the_side_that_is_not_taken_fails(delicate, monkeypatch):
    def errors(*args):
        measured.append(true_errors(*args))
        return measured[-1]

    def forward(x, labels, table, trunk):
        return trunk(x + table(labels)[..., None, None]) if labels.max() < 4 else x * 2

    measured, true_errors = [], sensitivity._errors
    monkeypatch.setattr(sensitivity, "_errors", errors)
    model, x = as_module(Net(forward, table=nn.Embedding(4, 16), trunk=delicate)), IMAGES[:1]
    data = [(x, torch.tensor([label])) for label in (9, 1)]
    convert(model, *data[1], int8_mode=True, int8_calib_dataset=data, verify=False)
    assert [max(errors.values()) > 0.001 for errors in measured] == [False, True]


def test_a_batch_whose_errors_cannot_be_measured_is_passed_over(delicate, monkeypatch):
    def errors(*args):
        if failures:
            raise failures.pop()
        return true_errors(*args)

    true_errors, options = sensitivity._errors, {"int8_calib_dataset": list(IMAGES.chunk(2)), "verify": False}
    monkeypatch.setattr(sensitivity, "_errors", errors)
    failures = [RuntimeError("out of memory")]
    assert not in_int8(convert(delicate, IMAGES[:4], int8_mode=True, **options))[2]
    failures = [RuntimeError("out of memory")] * 2
    with pytest.warns(UserWarning, match="no layer is left in floats for int8_tolerance.*out of memory"):
        assert all(in_int8(convert(delicate, IMAGES[:4], int8_mode=True, **options)))


def test_a_tolerance_of_one_leaves_nothing_out():
    model = Net(lambda x, a, b: b(a(x)) - b(a(x * 1.0001)), a=nn.Conv2d(16, 16, 1), b=nn.Conv2d(16, 16, 1))
    assert all(in_int8(convert(model, IMAGES, int8_mode=True, int8_tolerance=1, verify=False)))


@pytest.mark.parametrize(
    ("side", "errors", "tolerance", "in_floats"),
    [
        (4, {0: 9, 2: 9}, 2, [0, 2]),
        (256, {0: 9, 2: 9}, 2, [0, 1, 2]),
        (256, {0: 90, 2: 4}, 3, [0]),
        (256, {0: 9, 2: 9}, 5, []),
        (256, {0: 9, 10: 4}, 1.5, [0, 10, 11]),
        (4, {place: 2.0**-place for place in range(12)}, 0, list(range(8))),
        (256, dict.fromkeys(range(12), 1), 3, [0, 1, 2]),
        (256, dict.fromkeys(range(12), 1), 0, list(range(8))),
    ],
    ids=[
        "a change is cheap",
        "it is dear",
        "more room",
        "enough room",
        "both ends",
        "a third stays",
        "alike",
        "no room",
    ],
)
def test_the_fastest_choice_within_the_tolerance_is_taken(side, errors, tolerance, in_floats):
    model, x = nn.Sequential(*(nn.Conv2d(8, 8, 1) for _ in range(12))), torch.zeros(1, 8, side, side)
    captured = capture(model.eval(), *Structure.of([x], ""), [Input("x", x.dtype, *[x.shape] * 3)])
    origins = [node.origin for node in captured.graph.nodes]
    every = Ranges({origin: Range(1, error=errors.get(place, 0)) for place, origin in enumerate(origins)})
    chosen = placement.within_tolerance(captured, (), every, tolerance).of_products
    assert [place for place, origin in enumerate(origins) if origin not in chosen] == in_floats


@pytest.mark.parametrize("fp16_mode", [False, pytest.param(True, marks=needs_half)])
def test_relu6_clips_values_and_not_levels(fp16_mode):
    def forward(x, a, b):
        return b(F.relu6(a(F.relu6(x * 5)) * 3))

    model = as_module(Net(forward, a=nn.Conv2d(16, 16, 1), b=nn.Conv2d(16, 16, 1)))
    converted = convert(model, IMAGES, int8_mode=True, int8_tolerance=1, fp16_mode=fp16_mode, verify=False)
    activations = [layer for layer in _trt.layers_of(converted.network) if _trt.layer_type(layer) == "ACTIVATION"]
    assert [_trt.downcast(layer).type.name for layer in activations] == ["RELU"] * 2
    assert error(converted, model, IMAGES * 1.5) < 0.03


@pytest.mark.parametrize("activation", [nn.LeakyReLU(0.3), nn.SiLU(), nn.Hardsigmoid()], ids=str)
def test_other_activations_meet_values_too(activation):
    model = as_module(nn.Sequential(activation, nn.Conv2d(16, 16, 1, bias=False)))
    assert error(convert(model, IMAGES, int8_mode=True, verify=False), model, IMAGES) < 0.02


def test_a_clip_that_floats_read_too_keeps_its_bounds():
    model = as_module(Net(lambda x, conv: (y := F.hardtanh(x, 0, 1.5)) + conv(y), conv=nn.Conv2d(16, 16, 1)))
    converted = convert(model, IMAGES, int8_mode=True, verify=False)
    assert "ACTIVATION" not in layer_types(converted)
    assert error(converted, model, IMAGES) < 0.03


def test_a_sum_that_only_floats_follow_reads_floats(resnet):
    converted = convert(resnet, IMAGES, int8_mode=True, keep_float32=["c", "head"])
    assert ["DEQUANTIZE" in kinds for kinds in sources(converted, "ELEMENTWISE")[:2]] == [True, False]


@pytest.mark.parametrize(
    "make",
    [lambda: nn.Conv2d(16, 8, 1, bias=False), lambda: nn.Conv2d(16, 8, 1, groups=2), lambda: nn.Linear(8, 8)],
    ids=["plain", "grouped", "linear"],
)
def test_the_bias_makes_up_for_the_weights_rounding(make, tmp_path):
    """Each channel of the data is nearly constant, and on a level."""
    torch.manual_seed(0)
    model, path = as_module(make()), tmp_path / "ranges.json"
    x = (torch.arange(120.0, 128) / 127).repeat(2)
    x = (x[:8] if isinstance(model, nn.Linear) else x[:, None, None]).expand(1, 16, 8, 8).contiguous()
    corrected = error(convert(model, x, int8_mode=True, int8_calib_cache=path), model, x)
    saved = json.loads(path.read_text())
    limits = [each["limit"] for each in saved["calibration"]["operands"]]
    path.write_text(json.dumps({**saved, "format_version": 1, "calibration": limits}))
    assert corrected < error(convert(model, x, int8_mode=True, int8_calib_cache=path), model, x) / 20


def balanced_and_not(model, x, monkeypatch):
    monkeypatch.setattr(ranges, "_LEAST_FOR_A_PEAK", 1)
    monkeypatch.setattr(placement, "_DEFAULT_TOLERANCE", 1)
    yield convert(model, x, int8_mode=True)
    monkeypatch.setattr(balance, "_MOST_GAIN", 1)
    yield convert(model, x, int8_mode=True)


def test_faint_channels_get_more_of_the_levels(monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(16, 16, 1, bias=False), nn.ReLU(), nn.Conv2d(16, 16, 1, bias=False))
    model[0].weight.data[0] *= 30
    model[2].weight.data[:, 0] /= 30
    model = as_module(model)
    better, worse = (error(each, model, IMAGES) for each in balanced_and_not(model, IMAGES, monkeypatch))
    assert better < worse / 2.5


@pytest.mark.parametrize(
    ("between", "is_balanced"),
    [
        (lambda x, conv: F.max_pool2d(F.leaky_relu(conv(x) + x), 2), True),
        (lambda x, conv: F.adaptive_avg_pool2d(conv(x), 1).flatten(1)[..., None, None], False),
        (lambda x, conv: conv(x).mean((2, 3), keepdim=True), True),
        (lambda x, conv: conv(x).mean(1)[..., None], False),
        (lambda x, conv: conv(F.relu6(x)) + 1, False),
        (lambda x, conv: conv(x.transpose(1, 2)).sigmoid(), False),
    ],
)
def test_balancing_changes_no_result(between, is_balanced):
    """Of the graph, in which no mark rounds."""
    torch.manual_seed(0)
    convolutions = {name: nn.Conv2d(4, 4, 1, groups=groups) for name, groups in (("a", 1), ("b", 4), ("c", 2))}
    model, x = Net(lambda x, a, b, c: c(between(a(x), b)), **convolutions), floats(2, 4, 4, 4)
    captured = capture(model, *Structure.of([x], ""), [Input("x", x.dtype, *[x.shape] * 3)])
    uneven = {node.origin: Range(1, [], [1, 0.5, 0.1, 0]) for node in captured.graph.nodes if "conv" in node.op_name}
    graph = as_computed(captured, False, (), Ranges(uneven))
    assert_same(run_graph(graph, [x], {}, ())[0], model(x).detach(), 1e-6)
    assert torch.equal(graph.nodes[-1].args[1].constant, model.c.weight) != is_balanced


def test_the_errors_of_a_window_cancel():
    levels = torch.rand(50, 7, 3, 3, generator=torch.Generator().manual_seed(0)) * 250 - 125
    errors = weights._rounded_by_window(levels) - levels
    assert errors.sum((2, 3)).abs().max() <= 0.5001
    assert errors.square().mean() < 1.2 / 12  # little more than plain rounding's
