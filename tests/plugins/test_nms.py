"""NMS by the plugin: its specification, its route with a stand-in, and its engines. The kernel has other tests."""

import dataclasses
import struct
from math import nan
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import torch2trt
from support import Net as Model
from support import assert_matches_eager, assert_same, convert, floats, layer_types, needs_half, on_device, runner
from support.boxes import clustered, hard_cases, scattered
from support.calibrator import convolved, recorded_tables
from support.machine import HAS_GPU
from torch2trt import _trt
from torch2trt._build import building, probes
from torch2trt._evaluator.table import LAYERS
from torch2trt._lower.net import Net
from torch2trt._runtime import executor_for
from torch2trt._trt.plugins import library, specification
from torch2trt._trt.plugins.settings import FLOAT_LABELS, INTEGER_LABELS, NO_LABELS, Nms
from torch2trt.converters import plugin_routes
from torch2trt.converters.rewrites import plugin_nms
from torch2trt.trt_module import engine_of

ops = pytest.importorskip("torchvision.ops")


def last_steps(boxes, logits):
    scores, labels = logits.max(1)
    keep = scores > 1
    boxes, scores, labels = boxes[keep], scores[keep], labels[keep]
    best = ops.batched_nms(boxes, scores, labels, 0.4)[:20]
    return boxes[best], scores[best], labels[best]


def in_every_form(boxes, scores, labels):
    plain = [ops.nms(boxes, scores, threshold) for threshold in (0.5, 0.0)]
    return plain + [ops.batched_nms(boxes, scores, each, 0.5) for each in (labels, labels.float())]


def candidates(count):
    return [clustered(count), floats(count), torch.randint(3, (count,))]


def up_to(most):
    return {"min_shapes": [(1, 4), (1,), (1,)], "max_shapes": [(most, 4), (most,), (most,)]}


def test_the_specification_is_torchvisions():
    """On the CPU, which rounds the sum of the areas otherwise. So the pairs at the threshold are left out."""
    labels, cases = torch.randint(4, (300,)).int(), list(hard_cases(300))
    branches = {300: ops.boxes._batched_nms_coordinate_trick, 299: ops.boxes._batched_nms_vanilla}
    for boxes, scores in cases[:3] + cases[4:]:
        indices, count = specification.survivors(Nms(False, 0.5, False), boxes, scores)
        assert_same(indices[:count].long(), ops.nms(boxes, scores, 0.5), 0)
        assert not indices[count:].any()
        for most, branch in branches.items():
            scores = floats(300)  # the order of equal ones is open
            settings = Nms(False, 0.5, False, INTEGER_LABELS, most)
            indices, count = specification.survivors(settings, boxes, scores, labels)
            assert_same(indices[:count].long(), branch(boxes, scores, labels, 0.5), 0)


@pytest.fixture
def added(monkeypatch):
    """The settings of each plugin. A layer on its joined inputs stands in for it, which only the evaluator computes."""
    made, operands_of, unary = [], {}, LAYERS["UNARY"]

    def stand_in(net, settings, boxes, others):
        rows = boxes.shape[0]
        dtypes = [torch.float16 if settings.is_half else torch.float32] * (2 + (settings.labels == FLOAT_LABELS))
        dtypes += [torch.int32] * ((settings.labels == INTEGER_LABELS) + settings.is_counted)
        assert [_trt.from_trt_dtype(net.handle(x).dtype) for x in (boxes, *others)] == dtypes
        flat = [net.cast(x, torch.float32) for x in (net.reshape(boxes, [rows * 4]), *others)]
        layer = net.network.add_unary(net.concat(flat, 0).handle, net.trt.UnaryOperation.NEG)
        joined = net.cast(net.result(layer, torch.float32), torch.int32)
        made.append(settings)
        operands_of[layer.name] = settings, dtypes
        net.own_plugin_layers += 1
        return [net.narrow(joined, 0, 1, rows), net.narrow(joined, 0, 0, 1)]

    def compute(layer, x):
        if layer.name not in operands_of:
            return unary(layer, x)
        settings, dtypes = operands_of[layer.name]
        rows = (len(x) - settings.is_counted) // (5 + bool(settings.labels))
        parts = x.split([rows * 4, rows, *[rows] * bool(settings.labels), *[1] * settings.is_counted])
        boxes, *others = (part.to(dtype) for part, dtype in zip(parts, dtypes))
        plugin = SimpleNamespace(plugin_type=Nms.name, serialize=lambda: serialised(settings))
        indices, count = LAYERS["PLUGIN_V2"](SimpleNamespace(plugin=plugin), boxes.view(rows, 4), *others)
        return torch.cat([count, indices, x[rows + 1 :]])

    def serialised(settings):
        return struct.pack("<4xifiiii", *dataclasses.astuple(settings))

    def obstacle(env, kind, work):
        return "it is not wanted" if kind is not Nms or env.options.plugins is False else None

    monkeypatch.setattr(plugin_routes, "obstacle", obstacle)
    monkeypatch.setattr(plugin_routes, "tried_on", lambda env: "a stand-in")
    monkeypatch.setattr(Net, "plugin", stand_in)
    monkeypatch.setitem(LAYERS, "UNARY", compute)
    return made


@pytest.mark.skipif(HAS_GPU, reason="the stand-in does not run in an engine")
class TestWithAStandIn:
    def test_every_form_at_dynamic_lengths(self, added):
        also = [candidates(1), candidates(200)]
        converted = assert_matches_eager(in_every_form, *candidates(90), also=also, plugins=None, **up_to(200))
        assert [settings.labels for settings in added] == [NO_LABELS, NO_LABELS, INTEGER_LABELS, FLOAT_LABELS]
        assert [route.route for route in converted.routes] == ["plugin"] * 4

    @pytest.mark.parametrize("fp16_mode", [False, True])
    def test_after_a_mask_there_is_no_loop(self, added, fp16_mode):
        also = [[clustered(90), floats(90, 4) + shift] for shift in (-0.9, -5)]
        options = {"also": also, "fp16_mode": fp16_mode, "plugins": None}
        converted = assert_matches_eager(last_steps, clustered(90), floats(90, 4), **options)
        assert [(settings.is_counted, settings.rounds) for settings in added] == [(True, False)]
        assert "LOOP_OUTPUT" not in layer_types(converted)

    def test_equal_counts_that_are_padded_differently(self, added):
        def forward(boxes, scores, labels):
            more = torch.cat([scores, scores - 9])
            return ops.batched_nms(boxes[scores > 0], more[more > 0], labels[scores > 0] > 0, 0.5)

        assert_matches_eager(forward, *candidates(50), plugins=None)
        assert_matches_eager(forward, *candidates(50), also=[candidates(9)], plugins=None, **up_to(50))
        assert len(added) == 2

    def test_more_boxes_than_the_layers_take(self, added):
        def forward(boxes, scores):
            return ops.nms(boxes, scores, 0.5)

        converted = convert(forward, scattered(9), floats(9), max_shapes=[(9000, 4), (9000,)], plugins=None)
        inputs = clustered(9), floats(9)
        assert_same(runner(converted)(*inputs), forward(*inputs), 0)

    def test_classes_are_shifted_where_torchvision_would_on_a_gpu(self, added, monkeypatch):
        convert(lambda *inputs: ops.batched_nms(*inputs, nan), *candidates(9), plugins=None)
        most = added[0].most_shifted
        monkeypatch.setattr(ops.boxes, "_batched_nms_vanilla", lambda *_: "alone")
        monkeypatch.setattr(ops.boxes, "_batched_nms_coordinate_trick", lambda *_: "shifted")
        taken = [ops.batched_nms(torch.empty(n, 4, device="meta"), None, None, 0.5) for n in (most, most + 1)]
        assert taken == ["shifted", "alone"]
        assert added[0].threshold == torch.inf

    @pytest.mark.skipif(not _trt.has_int64(), reason="the label is refused as an input")
    def test_a_label_beyond_int32_fails_the_call(self, added):
        boxes, scores, labels = candidates(9)
        converted = convert(in_every_form, boxes, scores, labels, plugins=None)
        with pytest.raises(ValueError, match="label beyond int32"):
            runner(converted)(boxes, scores, labels + 2**32)

    @needs_half
    def test_half_boxes_are_rounded_as_in_eager_whatever_the_scores(self, added, monkeypatch):
        monkeypatch.setattr(ops.boxes, "nms", lambda b, s, t: ops.nms(b.float(), s.float(), t))  # the CPU has no half
        boxes, scores, labels = candidates(9)
        for each in (scores.half(), scores):
            convert(lambda *inputs: ops.batched_nms(*inputs, 0.5), boxes.half(), each, labels, plugins=None)
        assert [(settings.is_half, settings.rounds) for settings in added] == [(True, True), (False, True)]

    def test_one_label_for_all_keeps_to_layers(self, added):
        boxes, scores, labels = candidates(20)
        assert_matches_eager(lambda *inputs: ops.batched_nms(*inputs, 0.5), boxes, scores, labels[:1], plugins=None)
        assert not added

    def test_a_build_that_fails_with_the_plugin_is_tried_with_the_loop(self, added, monkeypatch):
        def build(builder, network, *arguments):
            if not _trt.count_layers(network, "LOOP_OUTPUT"):
                raise torch2trt.BuildError("the builder gave up")
            return true_build(builder, network, *arguments)

        true_build = building.build
        monkeypatch.setattr(building, "build", build)
        with pytest.warns(UserWarning, match="tries again without its plugins"):
            assert_matches_eager(lambda *inputs: ops.batched_nms(*inputs, 0.5), *candidates(20), plugins=None)
        assert len(added) == 1

    def test_a_calibration_from_before_the_plugin_is_taken(self, added, monkeypatch, tmp_path):
        def forward(images, head, anchors):
            return ops.nms(anchors, head(images).flatten(), 0.5)

        model, images = Model(forward, head=nn.Conv2d(2, 1, 1), anchors=clustered(16)), floats(1, 2, 4, 4)
        tables, options = recorded_tables(monkeypatch), {"int8_mode": True, "int8_calib_cache": tmp_path / "table"}
        monkeypatch.setattr(library, "check_obtainable", lambda: None)
        with monkeypatch.context() as released:
            released.setattr(plugin_nms, "_suits_the_plugin", lambda node: False)
            convert(model, images, plugins=True, int8_route="calibrator", **options)
        converted = convert(model, images, plugins=True, **options)
        assert [route.route for route in converted.routes] == ["plugin"]
        assert [tables[1].get(name) for name in convolved(converted.network)] == ["0", "1"]

    @needs_half
    def test_the_probe_tells_a_wrong_plugin(self, added, monkeypatch):
        assumption, right = plugin_routes.assumption(Nms, "any"), LAYERS["PLUGIN_V2"]
        assert probes.holds(assumption, on_gpu=False)
        monkeypatch.setitem(LAYERS, "PLUGIN_V2", lambda layer, boxes, *others: right(layer, boxes.round(), *others))
        assert not probes.holds(assumption, on_gpu=False)


@pytest.mark.gpu
@pytest.mark.plugins
@pytest.mark.filterwarnings("error:torch2trt")
class TestInEngines:
    def test_every_form_at_dynamic_lengths(self):
        converted = convert(in_every_form, *candidates(90), plugins=None, **up_to(26000))
        assert layer_types(converted).count("PLUGIN_V2") == 4
        for count in (1, 8400, 33, 26000):
            inputs = on_device(candidates(count))
            assert_same(converted(*inputs), in_every_form(*inputs), 0)

    def test_after_a_mask(self):
        converted = convert(last_steps, clustered(900), floats(900, 4), plugins=None)
        assert "LOOP_OUTPUT" not in layer_types(converted)
        for shift in (0, -0.9, -5):
            inputs = on_device([clustered(900), floats(900, 4) + shift])
            assert_same(converted(*inputs), last_steps(*inputs), 0)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
    def test_a_detector_stays_in_half_and_is_replayed(self, dtype):
        """Its sums are small whole numbers, which half precision holds exactly."""

        def forward(images, head, anchors):
            rows = head(images)[0].flatten(1).t()
            return last_steps(anchors + rows[:, :4], rows[:, 4:])

        model = Model(forward, head=nn.Conv2d(8, 8, 1, bias=False), anchors=clustered(256)).to(dtype)
        model.head.weight.data.copy_(torch.randint(-2, 3, (8, 8, 1, 1)))
        images = torch.randint(-3, 4, (3, 1, 8, 16, 16)).to("cuda", dtype)
        converted = convert(model, images[0], fp16_mode=True, plugins=None)
        assert "precision: half" in repr(converted)
        executor = executor_for(engine_of(converted))
        for x in (*images, images[0] * 0):
            assert_same(executor.replayed([x]), model(x), 0)
