"""A TensorRT that differs in something unspecified must cost speed, never a result."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import torch2trt
from support import (
    assert_matches_eager,
    assert_ranks_like_eager,
    convert,
    floats,
    layer_types,
    needs_half,
    on_device,
    runner,
)
from torch2trt import _trt
from torch2trt._base import cache
from torch2trt._build import probes
from torch2trt._evaluator import arithmetic, resizing
from torch2trt._evaluator.table import LAYERS
from torch2trt.converters import assumptions


@pytest.fixture(autouse=True)
def no_verdicts(monkeypatch, empty_cache):
    monkeypatch.setattr(probes, "_verdicts", {})
    empty_cache("probes")


def misplace(monkeypatch, change):
    true_places = resizing._source_coordinates
    monkeypatch.setattr(resizing, "_source_coordinates", lambda *args: change(true_places(*args), *args))


def exact_arithmetic(monkeypatch):
    def places(at, layer, source, length):
        half = 0.5 * (layer.coordinate_transformation.name == "HALF_PIXEL")
        return (torch.arange(length).double() + half) * source / length - half

    misplace(monkeypatch, places)


def half_precision_coordinates(monkeypatch):
    misplace(monkeypatch, lambda at, *_: at.half().float())


def first_pixel_for_a_length_of_one(monkeypatch):
    misplace(monkeypatch, lambda at, layer, source, length: at * (length > 1))


def another_cubic(monkeypatch):
    true_kernel = resizing._cubic_kernel
    monkeypatch.setattr(resizing, "_cubic_kernel", lambda distance, a: true_kernel(distance, -0.6))


def scrambled_after_a_transpose(monkeypatch):
    def scrambled(layer, x, shape=None):
        return resizing.resize(layer, x if layer.get_input(0).is_network_input else x.flip(1), shape)

    monkeypatch.setitem(LAYERS, "RESIZE", scrambled)


def between_transposes(x):
    return F.interpolate(x.permute(0, 3, 1, 2), scale_factor=2).permute(0, 2, 3, 1)


FAULTS = [
    (exact_arithmetic, lambda x: F.interpolate(x, (3, 82))),
    (exact_arithmetic, lambda x: F.interpolate(x, (3, 41), mode="nearest-exact")),
    (half_precision_coordinates, lambda x: F.interpolate(x, (7, 9), mode="bilinear")),
    (first_pixel_for_a_length_of_one, lambda x: F.interpolate(x, (1, 1), mode="bilinear")),
    (another_cubic, lambda x: F.interpolate(x, (7, 9), mode="bicubic")),
    (another_cubic, lambda x: F.interpolate(x, (7, 9), mode="bicubic", antialias=True)),
    (scrambled_after_a_transpose, between_transposes),
]


@pytest.mark.rtx
@pytest.mark.parametrize(("fault", "model"), FAULTS, ids=[fault.__name__ for fault, _ in FAULTS])
def test_a_faulty_resize_layer_is_gone_round(fault, model, monkeypatch):
    x = floats(1, 2, 5, 2)
    trusting = convert(model, x)
    fault(monkeypatch)
    assert not torch.allclose(torch2trt.reference(trusting)(x), model(x), atol=1e-5, rtol=0)
    probes._verdicts.clear()
    with pytest.warns(UserWarning, match="takes a slower, exact route, because a probe"):
        converted = assert_matches_eager(model, x)
    assert "RESIZE" not in layer_types(converted)
    assert "did not show that 2-D" in converted.routes[0].reason


@pytest.mark.rtx
@pytest.mark.parametrize(("ties", "topk_route"), [("repeated", "exact-layers"), ("last first", "layer")])
def test_topk_with_another_rule_for_ties(ties, topk_route, monkeypatch):
    def topk(layer, x):
        values, index = arithmetic.topk(layer, x.flip(1))
        if ties == "repeated":
            return values, (x[:, None] == values[:, :, None]).int().argmax(2)
        return values, x.shape[1] - 1 - index

    monkeypatch.setitem(LAYERS, "TOPK", topk)
    x = torch.tensor([1.0, 7.0, -math.inf, 7.0, math.nan, 1.0, -math.inf]).repeat(1, 20)
    with pytest.warns(UserWarning, match="did not show that topk"):
        converted = convert(lambda x: (x.topk(90).indices, x.sort(stable=True).indices, x.argmax(1)), x)
    best, order, first = runner(converted)(x)
    assert_ranks_like_eager(x, 1, best, x.topk(90).values)
    assert torch.equal(order, x.sort(stable=True).indices)
    assert first.tolist() == [4]
    assert [route.route for route in converted.routes] == [topk_route, "exact-layers"]


@pytest.mark.rtx
@needs_half
def test_an_average_that_is_added_up_in_half(monkeypatch):
    true_reduce = LAYERS["REDUCE"]

    def reduce(layer, x):
        if layer.get_input(0).dtype.name != "HALF":
            return true_reduce(layer, x)
        return x.sum((2, 3), keepdim=True).half() / x[0, 0].numel()

    pool, x = torch.nn.AdaptiveAvgPool2d(1), (floats(1, 2, 9, 9) + 2000).half()
    trusting = assert_matches_eager(pool, x, tolerance=2.0**-10)
    monkeypatch.setitem(LAYERS, "REDUCE", reduce)
    assert torch2trt.reference(trusting)(x).isinf().all()
    probes._verdicts.clear()
    with pytest.warns(UserWarning, match="did not show that an average"):
        assert_matches_eager(pool, x, tolerance=2.0**-10)


@pytest.mark.gpu
def test_an_engine_is_right_when_every_probe_fails(monkeypatch):
    monkeypatch.setattr(probes, "holds", lambda assumption, on_gpu: False)
    with pytest.warns(UserWarning, match=torch.cuda.get_device_name()):
        converted = assert_matches_eager(lambda x: (between_transposes(x), x.topk(2)), floats(1, 2, 5, 3))
    assert not {"RESIZE", "TOPK"} & set(layer_types(converted))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_every_assumption_holds_where_it_was_measured(dtype):
    on_gpu = torch.cuda.is_available()
    if on_gpu and not _trt.version().startswith("TensorRT 8.5"):
        pytest.skip("another TensorRT may differ, which is what the probes are for")
    assert [each.claim for each in assumptions.of_layers(dtype) if not probes.holds(each, on_gpu)] == []


class TestTheCache:
    ASSUMPTION = probes.Assumption("something is so", None)

    @pytest.fixture
    def runs(self, monkeypatch):
        runs = []
        monkeypatch.setattr(probes, "holds", lambda assumption, on_gpu: runs.append(assumption.claim) or False)
        return runs

    def verdict(self, machine="TensorRT 10.3 on Orin", assumption=ASSUMPTION):
        return probes._saved_verdict(assumption, (machine, assumption.claim))

    def test_a_probe_runs_once_for_each_machine_and_claim(self, runs):
        assert [self.verdict(), self.verdict(), self.verdict("TensorRT 10.4 on Orin")] == [False] * 3
        self.verdict(assumption=replace(self.ASSUMPTION, claim="something else"))
        assert runs == ["something is so", "something is so", "something else"]

    @pytest.mark.parametrize("damage", ["", "[]", '{"holds": "yes"}', "\x00\xff"])
    def test_a_damaged_verdict_is_probed_again(self, runs, damage):
        self.verdict()
        (path,) = cache.folder("probes").iterdir()
        path.write_bytes(damage.encode("latin-1"))
        assert [self.verdict(), self.verdict()] == [False, False]
        assert len(runs) == 2

    def test_a_cache_that_cannot_be_written_is_no_error(self, runs):
        cache.folder("probes").write_text("a file in the folder's place")
        assert self.verdict() is False

    def test_a_probe_that_cannot_run_fails_and_is_not_saved(self, monkeypatch):
        def fail(assumption, on_gpu):
            raise torch2trt.BuildError("out of memory")

        monkeypatch.setattr(probes, "holds", fail)
        with pytest.warns(UserWarning, match="out of memory"):
            assert self.verdict() is False
        assert not cache.folder("probes").exists()


def test_probing_leaves_the_random_state_alone():
    x = on_device(floats(1, 2, 5, 3))
    before = torch.get_rng_state()
    convert(lambda x: F.interpolate(x, scale_factor=2).topk(2), x)
    assert torch.equal(torch.get_rng_state(), before)
