"""`@aten_converter`, and the samples in the page on writing a converter."""

import contextlib
import re
import sys
import types
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from support import (
    TEST_OPS,
    Net,
    as_module,
    assert_matches_eager,
    assert_points_at,
    convert,
    floats,
    layer_types,
    refusal,
)
from torch2trt import _trt, aten_converter
from torch2trt._build import engine_cache, timing_cache
from torch2trt._ir import registry
from torch2trt._ir.graph import Graph, Node
from torch2trt._lower.public_net import PublicNet

aten = torch.ops.aten
PAGE = (Path(__file__).parents[2] / "docs" / "guide" / "custom-converters.md").read_text()
SAMPLES = re.findall(r"(?s)```python\n(.*?)```", PAGE)
X = floats(2, 3, 4)
BATCHES = {"max_batch_size": 4, "also": [[floats(1, 3, 4)], [floats(4, 3, 4)]]}


def statistics(x):
    rows = torch.cat([x.reshape(-1, 4), (x > 0).reshape(-1, 4)], -1).permute(-1, 0)
    signs = torch.where(x < 0, x - torch.arange(4, device=x.device), (x == 1).float())
    return rows, (x > 0).sum([-1], keepdim=True) / x.shape[0], signs


@pytest.fixture(scope="session")
def statistics_op():
    TEST_OPS.define("statistics(Tensor x) -> (Tensor, Tensor, Tensor)")
    TEST_OPS.impl("statistics", statistics, "CompositeExplicitAutograd")
    TEST_OPS.impl("statistics", statistics, "Meta")
    return torch.ops.test_ops.statistics.default


@pytest.mark.parametrize("sample", SAMPLES, ids=["an op", "a raw layer", "a function"])
def test_the_pages_samples(sample, monkeypatch):
    page = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", page)
    exec(sample, vars(page))
    assert_matches_eager(lambda x: page.tail(x), X, **BATCHES)


def test_the_page_names_all_of_net():
    names = dir(PublicNet(Mock()))
    assert [name for name in names if name[0] != "_" and not re.search(f"`{name}[`(]", PAGE)] == []


def test_an_op_of_the_users_with_the_whole_vocabulary(statistics_op):
    @aten_converter(statistics_op)
    def convert_statistics(net, x):
        is_positive = net.gt(x, 0)
        rows = net.permute(net.cat([net.reshape(part, [-1, 4]) for part in (x, is_positive)], -1), [-1, 0])
        shifted = net.sub(x, net.constant(torch.arange(4)))
        signs = net.where(net.lt(x, 0), shifted, net.cast(net.eq(x, 1), x.dtype))
        return rows, net.div(net.sum(is_positive, [-1], keepdim=True), x.shape[0]), signs

    assert_matches_eager(lambda x: statistics_op(x), X, **BATCHES)


def test_it_wins_over_a_built_in_and_sees_eagers_dtype():
    seen = []

    @aten_converter(aten.relu.default)
    def relu(net, x):
        seen.append(x.dtype)
        return net.where(net.gt(x, 0), x, 0.0)

    model = Net(lambda x, linear: linear(x).relu_(), linear=nn.Linear(4, 4))
    assert "ACTIVATION" not in layer_types(assert_matches_eager(model, X, fp16_mode=True, tolerance=4e-3))
    assert seen == [torch.float32]


def test_no_fusion_changes_its_op():
    """A 1x1 convolution is otherwise moved in front of the resize."""
    model = as_module(nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(3, 1, 1)))
    aten_converter(aten.convolution.default)(lambda net, x, *others: net.refuse(f"it was given {x.shape}"))
    assert "it was given (1, 3, 4, 4)" in refusal(model, floats(1, 3, 2, 2))


def test_a_refusal_points_at_the_models_line():
    aten_converter(aten.lgamma.default)(lambda net, x: net.refuse("only on Sundays"))
    message = refusal(lambda x: x.lgamma(), X)
    assert "aten.lgamma(float32[2, 3, 4]): only on Sundays." in message
    assert_points_at(message, "x.lgamma()")


@pytest.mark.parametrize(
    ("faulty", "text"),
    [
        (lambda net, x: None, "must return 1 tensor"),
        (lambda net, x: (x, x), "must return 1 tensor"),
        (lambda net, x: net.sum(x, [3]), "has no axis 3"),
        (lambda net, x: net.sum(x, [2]), "where eager gives"),
        (lambda net, x: net.reshape(x, [2, 3, 4]), "fixes axis 0 at 2"),
        (lambda net, x: net.no_such_thing(x), "net.no_such_thing(x)"),
    ],
)
def test_a_faulty_converter_is_refused(faulty, text):
    aten_converter(aten.lgamma.default)(faulty)
    assert text in refusal(lambda x: x.lgamma(), X, max_batch_size=4)


@pytest.mark.parametrize(
    ("op", "text"),
    [
        (aten.lgamma, "torch.ops.aten.lgamma.default"),
        (torch.lgamma, "use @tensorrt_converter"),
        (aten.relu_.default, "writes to an argument"),
        (aten.linear.default, "into other ops"),
    ],
)
def test_an_op_that_would_never_reach_its_converter_is_refused(op, text):
    with pytest.raises((TypeError, ValueError), match=text):
        aten_converter(op)


def test_a_graph_with_a_users_op_is_known_not_to_be_cacheable():
    graph = Graph([], [Node(aten.relu.default, (), {}, [], None)])
    assert not registry.has_users_ops(graph)
    aten_converter(aten.relu.default)(lambda net, x: x)
    assert registry.has_users_ops(graph)


@pytest.mark.filterwarnings("ignore:Use Deprecated in TensorRT-RTX")
def test_its_engine_is_never_cached(monkeypatch):
    keys = []
    monkeypatch.setattr(_trt, "times_kernels", lambda: True)
    monkeypatch.setattr(engine_cache, "graph_digest", keys.append)
    monkeypatch.setattr(timing_cache, "attached", lambda config: contextlib.nullcontext())
    convert(nn.ReLU(), X)
    aten_converter(aten.relu.default)(lambda net, x: net.where(net.gt(x, 0), x, 0.0))
    convert(nn.ReLU(), X)
    assert len(keys) == 1
