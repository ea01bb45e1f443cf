"""On TensorRT 8, what follows a detector's half-precision layers is an engine of its own."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import torch2trt
from support import Net, assert_same, convert, floats, layer_types, needs_half, on_device, runner
from support.machine import HAS_GPU
from torch2trt import _trt
from torch2trt._build import building, inner_engine
from torch2trt._evaluator import Evaluator
from torch2trt._evaluator.table import LAYERS
from torch2trt._rewrite.tail import front_and_tail
from torch2trt._trt import quirks
from torch2trt._trt.weak_typing import UnsafeInHalf

pytestmark = [needs_half, pytest.mark.filterwarnings("error:torch2trt tries", "ignore:This engine uses")]
PLACES = 1000 + torch.arange(64) / 8  # half precision has only the halves


@pytest.fixture(autouse=True)
def tails(monkeypatch):
    """The inner networks. A first build fails as on TensorRT 8. With no GPU, a layer stands in for the plugin."""
    if HAS_GPU and not quirks.OFFERS_LARGE_REGIONS_ONLY_IN_HALF:
        pytest.skip("this TensorRT is strongly typed")
    made, plan, built = [], inner_engine._plan if HAS_GPU else lambda inner, *_: inner.net, building.built

    def built_only_with_a_tail(definition, messages):
        if definition.possible_tail:
            raise UnsafeInHalf("only in half precision")
        return built(definition, messages)

    monkeypatch.setattr(building, "built", built_only_with_a_tail)
    monkeypatch.setattr(inner_engine, "_plan", lambda inner, *rest: made.append(inner.net) or plan(inner, *rest))
    if not HAS_GPU:
        stand_in_for_the_plugin(monkeypatch)
    return made


def stand_in_for_the_plugin(monkeypatch):
    """Its tensors are joined into one of float32, which is as long going in as coming out."""
    calls, unary = {}, LAYERS["UNARY"]

    def add_plugin(net, inner, operands, results):
        assert {_trt.from_trt_dtype(net.handle(x).dtype) for x in operands} <= {torch.float32, torch.int64}
        sizes = [[torch.Size(x.shape).numel() for x in part] for part in (operands, results)]
        flat = [net.reshape(net.cast(x, torch.float32), [size]) for x, size in zip(operands, sizes[0])]
        joined = net.concat([*flat, net.constant(torch.zeros(sum(sizes[1])))], 0)
        layer = net.network.add_unary(joined.handle, net.trt.UnaryOperation.NEG)
        given = net.result(layer, torch.float32)
        calls[layer.name] = Evaluator(inner.network, inner), operands, sizes[0]
        starts = torch.tensor([0, *sizes[1]]).cumsum(0).tolist()
        parts = (net.narrow(given, 0, start, size) for start, size in zip(starts, sizes[1]))
        return (net.cast(net.reshape(part, y.shape), y.dtype) for part, y in zip(parts, results))

    def compute(layer, x):
        if layer.name not in calls:
            return unary(layer, x)
        evaluator, operands, sizes = calls[layer.name]
        parts = zip(evaluator.input_dtypes.items(), x[: sum(sizes)].split(sizes), operands)
        results = evaluator({name: part.view(like.shape).to(dtype) for (name, dtype), part, like in parts})
        return torch.cat([*(y.flatten().float() for y in results.values()), x[: sum(sizes)]])

    monkeypatch.setattr(inner_engine, "InnerEngine", lambda net, *_: SimpleNamespace(network=net.network, digest=""))
    monkeypatch.setattr(inner_engine, "_add_plugin", add_plugin)
    monkeypatch.setattr(inner_engine.library, "load", lambda names: True)
    monkeypatch.setattr(inner_engine, "possible_split", lambda request, graph, env: front_and_tail(graph))
    monkeypatch.setitem(LAYERS, "UNARY", compute)


def two_stages(images, rows, head, second, places):
    scores = head(images).flatten(2)[0].t()
    keep = scores[:, 0] > 0
    moved = (places + scores[:, 1])[keep]
    return scores, moved, second(scores[keep]), moved > 1004, keep.sum(), places[rows]


def whole_numbers():
    """Half precision holds such sums exactly."""
    model = Net(two_stages, head=nn.Conv2d(8, 8, 1, bias=False), second=nn.Linear(8, 2, bias=False), places=PLACES)
    for weight in model.parameters():
        weight.data.copy_(torch.randint(-2, 3, weight.shape))
    return on_device(model), on_device(torch.randint(-3, 4, (3, 1, 8, 8, 8)).float())


def test_the_tail_is_exact_and_keeps_its_checks(tails, tmp_path):
    (model, images), rows = whole_numbers(), on_device(torch.tensor([0, 63]))
    converted = convert(model, images[0], rows, fp16_mode=True, plugins=True if HAS_GPU else None)
    (tail,) = tails
    assert "precision: half" in repr(converted) and converted.routes[-1].route == "plugin"
    assert layer_types(converted).count("CONVOLUTION") == 1
    assert not any(layer.get_output(0).dtype.name == "HALF" for layer in _trt.layers_of(tail.network))
    calls = [runner(converted)]
    if HAS_GPU:
        converted.save(tmp_path / "two_stages.pth")
        loaded = torch2trt.TRTModule.load(tmp_path / "two_stages.pth")
        calls += [loaded, copy.deepcopy(converted), torch2trt.reference(converted)]
    for call in calls:
        for x in [*images, images[0] * 0] * 5:
            assert_same(call(x, rows), model(x, rows), 0)
        with pytest.raises(IndexError, match=r"places\[rows\]"):
            call(images[0], rows + 1)


def test_a_refit_leaves_the_tail_alone_so_one_with_parameters_is_not_split_off(tails):
    (model, images), rows = whole_numbers(), on_device(torch.tensor([0, 63]))
    with pytest.warns(UserWarning, match="tries again without fp16_mode"):
        convert(model, images[0], rows, fp16_mode=True, refittable=True, plugins=True if HAS_GPU else None)
    assert not tails

    model.second = nn.Identity()
    converted = convert(model, images[0], rows, fp16_mode=True, refittable=True, plugins=True if HAS_GPU else None)
    model.head.weight.data.neg_()
    torch2trt.refit(model, converted, [images[0], rows])
    assert "precision: half" in repr(converted) and converted.routes[-1].route == "plugin"
    assert_same(runner(converted)(images[1], rows), model(images[1], rows), 0)
    if HAS_GPU:  # the stand-in hides the tail's constants
        model.places += 1
        with pytest.raises(torch2trt.ConversionError, match="other layers"):
            torch2trt.refit(model, converted, [images[0], rows])


@pytest.mark.parametrize("is_half, options", [(True, {}), (False, {"max_batch_size": 2})], ids=["half", "dynamic"])
def test_a_tail_that_cannot_stand_alone_is_not_split_off(is_half, options, monkeypatch):
    splits, dtype = [], torch.float16 if is_half else torch.float32
    monkeypatch.setattr(inner_engine, "possible_split", lambda _, graph, env: splits.append(front_and_tail(graph)))
    model = on_device(nn.Sequential(nn.Conv2d(2, 2, 1), nn.Softmax(1)).to(dtype))
    torch2trt.check(model, [on_device(floats(1, 2, 4, 4).to(dtype))], fp16_mode=True, **options)
    assert splits == [None]


def test_without_the_library_half_precision_is_tried_only_once(tails, monkeypatch):
    (model, images), tried, built = whole_numbers(), [], building.built
    monkeypatch.setattr(inner_engine, "has_plugin", lambda: False)
    monkeypatch.setattr(inner_engine, "possible_split", lambda request, graph, env: front_and_tail(graph))
    monkeypatch.setattr(building, "built", lambda made, said: tried.append(made.is_rounded) or built(made, said))
    with pytest.warns(UserWarning, match="tries again without fp16_mode"):
        convert(model, images[0], on_device(torch.tensor([0, 63])), fp16_mode=True)
    assert (tried, tails) == ([True, False], [])
