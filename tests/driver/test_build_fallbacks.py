"""A build that fails is tried by another route, or names the line."""

import contextlib
import re

import pytest
import torch.nn.functional as F
from torch import nn

import torch2trt
from support import Net, assert_matches_eager, assert_points_at, convert, floats, layer_types, refusal
from torch2trt import _trt
from torch2trt._build import building, definition, faults
from torch2trt._driver import attempts

X = floats(1, 2, 4, 4)
ANY_SIZE = {"min_shapes": [(1, 3, 9, 9)], "max_shapes": [(1, 3, 64, 64)]}


@pytest.fixture
def fails_on(monkeypatch):
    """Makes every build fail that has such a layer, with the text that `says` makes of the layer's name."""

    def fails_on(pattern, says="Internal error in {}_output"):
        def build(builder, network, *rest):
            tried.append(network)
            for layer in map(network.get_layer, range(network.num_layers)):
                if re.search(pattern, f"{_trt.layer_type(layer)} {layer.name}"):
                    raise torch2trt.BuildError(says.format(layer.name))
            return true_build(builder, network, *rest)

        tried, true_build = [], building.build
        monkeypatch.setattr(building, "build", build)
        return tried

    return fails_on


@pytest.mark.parametrize(
    "resize",
    [
        {"scale_factor": 8},
        {"scale_factor": 8, "mode": "nearest-exact"},
        {"scale_factor": 8, "mode": "bilinear"},
        {"scale_factor": 8, "mode": "bilinear", "align_corners": True},
        {"scale_factor": 8, "mode": "bicubic"},
    ],
    ids=lambda resize: "-".join(map(str, resize.values())),
)
def test_a_decoder_that_pads_pools_and_enlarges(resize):
    """TensorRT-RTX cannot infer the shape of this resize layer."""

    def forward(x, conv):
        height, width = x.shape[2:]
        y = conv(F.pad(x, (0, -width % 8, 0, -height % 8)))
        return (y + F.interpolate(F.max_pool2d(y, 8), **resize))[..., :height, :width]

    others = [[floats(1, 3, *size)] for size in ((9, 9), (16, 33), (64, 64))]
    assert_matches_eager(Net(forward, conv=nn.Conv2d(3, 4, 1)), floats(1, 3, 20, 30), also=others, **ANY_SIZE)


def three_resizes():
    return nn.Sequential(*(nn.Upsample(scale_factor=2, mode="bilinear") for _ in range(3)))


@pytest.mark.parametrize(
    ("pattern", "says", "routes", "builds"),
    [
        ("RESIZE 1 ", "{}", ["layer", "exact-layers", "layer"], 2),
        ("RESIZE", "{}", ["exact-layers"] * 3, 3),
        ("RESIZE", "it gave no message", ["exact-layers"] * 3, 2),
    ],
)
def test_only_a_resize_that_is_blamed_leaves_the_layer(fails_on, pattern, says, routes, builds):
    tried = fails_on(pattern, says)
    converted = assert_matches_eager(three_resizes(), X)
    assert [route.route for route in converted.routes] == routes
    assert "could not build the model with the resize layer" in converted.routes[1].reason
    assert len(tried) == builds


def chain(x):
    y = x.exp() + 1
    y = y.sin() * 2
    y = y.tanh() - x
    return y.cos().sum(1)


def test_the_line_of_a_layer_that_tensorrt_names(fails_on):
    tried = fails_on("aten.tanh")
    message = refusal(chain, X)
    assert_points_at(message, "y.tanh()")
    assert "y.sin()" not in message
    assert len(tried) == 1


def test_both_ends_of_a_compiled_region(fails_on):
    names = {name.split(".")[1]: name for name in layer_names(convert(chain, X)) if name.startswith("aten")}
    fails_on("aten.tanh", f"no implementation for node {{{{ForeignNode[{names['sin']}...{names['cos']}]}}}}.")
    message = refusal(chain, X)
    assert "and those between them" in message
    assert_points_at(message, "y.sin()")
    assert_points_at(message, "y.cos()")


def layer_names(converted):
    return [converted.network.get_layer(index).name for index in range(converted.network.num_layers)]


@pytest.mark.parametrize("op", ["exp", "tanh", "cos"])
def test_the_line_is_searched_for_where_tensorrt_names_no_layer(fails_on, op):
    tried = fails_on(f"aten.{op}", "Assertion failed")
    message = refusal(chain, X, output_names=["total"], max_batch_size=2)
    assert_points_at(message, f".{op}()")
    assert message.count(" line ") == 1
    assert len(tried) <= 4


def test_a_search_that_takes_too_long_gives_a_range(fails_on, monkeypatch):
    fails_on("aten.tanh", "Assertion failed")
    monkeypatch.setattr(faults, "_SECONDS_TO_SEARCH", 0)
    assert "at or between" in refusal(chain, X)


@pytest.mark.rtx
def test_the_line_of_a_true_failure(monkeypatch):
    def forward(x, conv):
        y = conv(F.pad(x, (0, -x.shape[3] % 8, 0, -x.shape[2] % 8)))
        pooled = F.max_pool2d(y, 8)
        return y + F.interpolate(pooled, scale_factor=8)

    monkeypatch.setattr(attempts, "FALLBACKS", ())
    message = refusal(Net(forward, conv=nn.Conv2d(3, 4, 1)), floats(1, 3, 20, 30), **ANY_SIZE)
    assert_points_at(message, "F.interpolate(pooled")


class TestInt8WhereThereIsACalibrator:
    """TensorRT-RTX stands in."""

    pytestmark = pytest.mark.rtx

    @pytest.fixture(autouse=True)
    def tables(self, monkeypatch):
        def calibrating(builder, config, batches, algorithm, cache):
            tables.append(cache.read())
            cache.write("table", batches.peaks)
            return contextlib.nullcontext()

        tables = []
        monkeypatch.setattr(_trt, "has_calibrator", lambda: True)
        monkeypatch.setattr(definition, "calibrating", calibrating)
        return tables

    @pytest.fixture
    def without_qdq(self, monkeypatch):
        def plan(request, made, messages):
            if not request.calibrates:
                raise torch2trt.BuildError("no kernel")
            return true_plan(request, made, messages)

        true_plan = building._plan
        monkeypatch.setattr(building, "_plan", plan)

    def test_qdq_is_the_default(self, tables):
        assert "QUANTIZE" in layer_types(convert(nn.Conv2d(2, 8, 1), X, int8_mode=True))
        assert not tables

    def test_a_calibrators_cache_leads_to_the_calibrator(self, tables, tmp_path):
        model, options = nn.Conv2d(2, 2, 1), {"int8_mode": True, "int8_calib_cache": tmp_path / "table.json"}
        convert(model, X, int8_route="calibrator", **options)
        assert "QUANTIZE" not in layer_types(convert(model, X, **options))
        assert tables == [None, "table"]

    def test_the_calibrator_follows_a_failed_build(self, tables, without_qdq):
        with pytest.warns(UserWarning, match="tries again without Q/DQ layers"):
            convert(nn.Conv2d(2, 2, 1), X, int8_mode=True)
        assert tables == [None]

    def test_it_does_not_where_qdq_was_asked_for_or_a_cache_stands_for_the_data(self, without_qdq, tmp_path):
        for options in ({"int8_route": "qdq"}, {"int8_calib_cache": tmp_path / "ranges.json"}):
            assert "no kernel" in refusal(nn.Conv2d(2, 2, 1), X, int8_mode=True, **options)


def test_qdq_is_not_for_an_onnx_model():
    with pytest.raises(ValueError, match="cannot be had with use_onnx"):
        convert(nn.Conv2d(2, 2, 1), X, int8_mode=True, int8_route="qdq", use_onnx=True)
