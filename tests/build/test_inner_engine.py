"""On TensorRT 8, the float32 parts of a half-precision network are engines of their own."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import torch2trt
from support import Net, assert_same, convert, layer_types, needs_half, on_device, runner
from support.float32_parts import PLACES, needs_weak_typing_or_no_gpu, whole, with_whole_weights
from support.in_a_plugins_place import placeholders
from support.machine import HAS_GPU
from support.qdq import in_int8
from torch2trt import _evaluator, _trt, tensorrt_converter, trt
from torch2trt._build import building, definition, dla, inner_engine, selector_groups
from torch2trt._build.outline import outline
from torch2trt._runtime import executor_for
from torch2trt._trt import quirks
from torch2trt._trt.plugins import inner_engine as plugin
from torch2trt._trt.weak_typing import UnsafeInHalf, may_compile_float32
from torch2trt.trt_module import engine_of

pytestmark = [
    needs_half,
    needs_weak_typing_or_no_gpu,
    pytest.mark.filterwarnings("error:torch2trt tries", "ignore:This engine uses"),
]
IN_HALF = {"fp16_mode": True, "widen_sums": False, "plugins": None}


@pytest.fixture(autouse=True)
def builds(monkeypatch):
    """What each build had. One that needs a selector fails, as a larger model's would on TensorRT 8."""
    tried, built = [], building.built

    def built_only_without_a_selector(made, messages):
        inner = [x for x in made.borrowed[1] if isinstance(x, plugin.InnerEngine)]
        if made.is_rounded or tried:
            tried.append([each.network for each in inner])
        if made.is_rounded and may_compile_float32(made.network):
            raise UnsafeInHalf("only in half precision")
        return built(made, messages)

    monkeypatch.setattr(building, "built", built_only_without_a_selector)
    if not HAS_GPU:
        stand_in_for_the_plugin(monkeypatch)
    return tried


def stand_in_for_the_plugin(monkeypatch):
    add, is_possible = placeholders(monkeypatch), inner_engine.is_possible

    def add_plugin(net, inner, inputs):
        assert all(x.shape and x.dtype in (torch.float32, torch.int32, torch.int64) for x in inputs)
        net.arrays.append(inner)

        def result(number, lengths):
            shape = [axis if place == plugin.FIXED else inputs[place].shape[axis] for place, axis in lengths]
            dtype = _trt.from_trt_dtype(inner.network.get_output(number).dtype)
            return add(net, inputs, shape, dtype, lambda *given: _evaluator._inner_engine(inner, *given)[number])

        return [result(*each).handle for each in enumerate(inner.layout.shapes)]

    monkeypatch.setattr(quirks, "OFFERS_LARGE_REGIONS_ONLY_IN_HALF", True)
    monkeypatch.setattr(quirks, "CANNOT_PIN_LINEAR_LAYERS", True)
    monkeypatch.setattr(inner_engine, "is_possible", lambda r, env: is_possible(r, replace(env, is_for_this_gpu=True)))
    monkeypatch.setattr(inner_engine, "has_plugin", lambda: True)
    monkeypatch.setattr(inner_engine, "_add_plugin", add_plugin)
    monkeypatch.setattr(plugin, "_created", lambda data: SimpleNamespace(serialize=lambda: data))


def conv(**settings):
    return nn.Conv2d(8, 8, 1, **settings)


def counts(builds):
    return list(map(len, builds))


def two_stages():
    def forward(images, rows, head, second, places):
        scores = head(images).flatten(2)[0].t()
        keep = scores[:, 0] > 0
        return scores, (places + scores[:, 1])[keep], second(scores[keep]), keep, keep.sum(), places[rows]

    model = with_whole_weights(forward, head=conv(), second=nn.Linear(8, 2, bias=False), places=PLACES)
    return model, whole(3, 1, 8, 8, 8), on_device(torch.tensor([0, 63]))


def test_an_island_is_exact_and_keeps_its_checks(builds, tmp_path):
    model, images, rows = two_stages()
    converted = convert(model, images[0], rows, **IN_HALF)
    assert counts(builds) == [0, 1]
    assert "precision: half" in repr(converted) and converted.routes[-1].route == "plugin"
    assert layer_types(converted).count("CONVOLUTION") == 2
    assert not any(layer.get_output(0).dtype.name == "HALF" for layer in _trt.layers_of(builds[1][0]))
    calls = [runner(converted)]
    if HAS_GPU:
        converted.save(tmp_path / "two_stages.pth")
        loaded = torch2trt.TRTModule.load(tmp_path / "two_stages.pth")
        calls += [loaded, copy.deepcopy(converted), torch2trt.reference(converted)]
    for call in calls:
        for x in [*images, images[0] * 0] * (5 if HAS_GPU else 1):
            assert_same(call(x, rows), model(x, rows), 0)
        with pytest.raises(IndexError, match=r"places\[rows\]"):
            call(images[0], rows + 1)


def test_the_products_between_islands_stay_in_half_in_each_profile(builds):
    """The second island takes a length that none of its operands has, and gives another."""

    def forward(ids, table, first, places):
        y = first(table[ids].permute(0, 3, 1, 2))[:, 0].flatten(1)
        return torch.where(y > 0, places[0], places[1]).view(ids.shape)[:, 1:]

    model = with_whole_weights(forward, table=whole(5, 8), first=conv(), places=PLACES)
    ids = [on_device(torch.randint(5, shape)) for shape in ((1, 4, 4), (2, 3, 5), (3, 6, 2), (2, 3, 5))]
    profiles = [[(1, 4, 4)], {"min_shapes": [(2, 2, 2)], "opt_shapes": [(2, 4, 4)], "max_shapes": [(3, 6, 6)]}]
    converted = convert(model, ids[0], shape_profiles=profiles, **IN_HALF)
    assert counts(builds) == [0, 2] and "CONVOLUTION" in layer_types(converted)
    for x in ids * 2:
        for _ in range(5 if HAS_GPU else 1):
            assert_same(runner(converted)(x), model(x), 0)


def test_a_detector_with_dynamic_images_stays_in_half(builds):
    ops = pytest.importorskip("torchvision.ops")

    def forward(images, head, origin):
        rows = head(images)[0].flatten(1).t()
        corners = rows[:, :2] + origin  # half precision has only the even numbers there
        boxes, keep = torch.cat([corners, corners + 9], 1), rows[:, 2] > 0
        boxes, scores = boxes[keep], rows[:, 3][keep]
        return boxes[ops.nms(boxes, scores, 0.4)]

    model = with_whole_weights(forward, head=conv(stride=2), origin=torch.full((2,), 3001.0))
    images = [whole(1, 8, *size) for size in ((8, 8), (4, 12), (9, 5))]
    converted = convert(model, images[0], min_shapes=[(1, 8, 4, 4)], max_shapes=[(1, 8, 12, 12)], **IN_HALF)
    assert counts(builds) == ([1] if HAS_GPU else [0, 1]) and "precision: half" in repr(converted)
    for x in (*images, images[0] * 0):
        assert_same(runner(converted)(x), model(x), 0)
    for x in images if HAS_GPU else ():
        assert_same(executor_for(engine_of(converted)).replayed([x]), model(x), 0)


def test_a_float32_loop_before_a_convolution(builds):
    def forward(x, rnn, head):
        return head(rnn(x)[0][..., None, None].flatten(0, 1))

    model, x = on_device(Net(forward, rnn=nn.RNN(8, 8), head=conv())), whole(3, 2, 8)
    converted = convert(model, x, keep_float32=["rnn"], **IN_HALF)
    assert counts(builds) == [0, 1] and "LOOP_OUTPUT" not in layer_types(converted)
    assert_same(runner(converted)(x), model(x), 1e-2)


def test_a_check_in_an_island_counts_only_on_its_side_of_a_branch(builds):
    def forward(x, rows, head, places):
        return places[rows] if head(x).sum() > 0 else places[:8]

    model, x = with_whole_weights(forward, head=conv(), places=PLACES), whole(1, 8, 2, 2).abs() + 1
    model.head.weight.data.abs_()
    rows = on_device(torch.arange(8) * 3)
    run = runner(convert(model, x, rows, **IN_HALF))
    assert counts(builds) == [0, 1]
    assert_same(run(x, rows), model(x, rows), 0)
    assert_same(run(-x, rows + 64), model(-x, rows + 64), 0)
    with pytest.raises(IndexError):
        run(x, rows + 64)


def test_bytes_pass_through_an_island_of_a_half_model(builds, monkeypatch):
    def forward(x, pixels, head, places):
        y = head(x).flatten().float()
        return torch.where(y > 0, places, -places), torch.where(y > 0, pixels, pixels[0])

    monkeypatch.setitem(globals(), "may_compile_float32", lambda network: len(builds) == 1)  # uint8 always may
    model, x = with_whole_weights(forward, head=conv().half(), places=PLACES), whole(1, 8, 2, 4).half()
    pixels = on_device(torch.arange(192, 256).byte())
    converted = convert(model, x, pixels, plugins=None)
    assert counts(builds) == [0, 1]
    assert_same(runner(converted)(x, pixels), model(x, pixels), 0)


@pytest.mark.backend
class TestHalfInEager:
    def converted(self, builds, model, *inputs, islands=1):
        converted = convert(model, *inputs, plugins=None)
        assert "precision: half" in repr(converted) and "CONVOLUTION" in layer_types(converted)
        assert len(builds[-1]) == islands
        layers = (layer for inner in builds[-1] for layer in _trt.layers_of(inner) if layer.num_outputs)
        assert not any(layer.get_output(0).dtype.name == "HALF" for layer in layers)
        return runner(converted)

    def test_a_detector(self, builds):
        ops = pytest.importorskip("torchvision.ops")

        def forward(images, head, origin):
            rows = head(images)[0].flatten(1).t()
            corners = rows[:, :2] + origin  # which rounds to even numbers
            boxes, keep = torch.cat([corners, corners + 8], 1), rows[:, 2] > 0
            boxes, scores = boxes[keep], rows[:, 3][keep]
            kept = ops.nms(*(x if HAS_GPU else x.float() for x in (boxes, scores)), 0.4)
            return boxes[kept], scores[kept], kept

        model = with_whole_weights(forward, head=conv(), origin=torch.full((2,), 3000.0)).half()
        images = whole(4, 1, 8, 6, 6).half()
        run = self.converted(builds, model, images[0], islands=0 if HAS_GPU else 1)  # the NMS plugin needs no loop
        for x in (*images, images[0] * 0):
            assert_same(run(x), model(x), 0)

    def test_it_is_rounded_where_that_decides(self, builds):
        def forward(x, head):
            y = head(x).flatten()
            y = y[y != 0]
            tenths, large, huge = y * 0.1, y + 2048, y * 8192
            return tenths == 0.3, large > 2048, large.argmin(), tenths.float(), huge.float() > 1e5, large.floor().long()

        model, images = with_whole_weights(forward, head=conv()).half(), whole(3, 1, 8, 4, 4).half()
        run = self.converted(builds, model, images[0])
        for x in images:
            assert_same(run(x), model(x), 0)

    def test_a_linear_layer_between_islands_stays_in_half(self, builds):
        def forward(x, first, second):
            rows = first(x)[0].flatten(1).t()
            return torch.where(second(rows[rows[:, 0].float() > 0]).float() > 0, 1000.125, 0.0)

        model = with_whole_weights(forward, first=conv(), second=nn.Linear(8, 2, bias=False)).half()
        converted = convert(model, x := whole(1, 8, 4, 4).half(), plugins=None)
        assert counts(builds) == [0, 2] and layer_types(converted).count("CONVOLUTION") == 2
        assert_same(runner(converted)(x), model(x), 0)


@pytest.mark.backend
class TestWhereTheLibraryIsNeededAnyway:
    @pytest.fixture(autouse=True)
    def with_a_plugin(self, monkeypatch):
        wanted = definition._wanted_at_once
        if not HAS_GPU:
            monkeypatch.setattr(definition, "_wanted_at_once", lambda made: wanted(replace(made, has_plugins=True)))

    def converted(self, forward, x):
        model = with_whole_weights(forward, table=whole(5, 8), head=conv())
        converted = convert(model, x, **{**IN_HALF, "plugins": HAS_GPU or None})
        assert_same(runner(converted)(x), model(x), 0)

    @staticmethod
    def embedded(ids, table, head):
        return head(table[ids].permute(0, 3, 1, 2)).argmax(1)

    def test_the_first_build_has_no_selector(self, builds):
        self.converted(self.embedded, on_device(torch.randint(5, (1, 4, 4))))
        assert counts(builds) == [1]

    def test_too_many_islands_wait_for_a_failure(self, builds, monkeypatch):
        monkeypatch.setattr(selector_groups, "MOST_BY_CHOICE", 0)
        self.converted(self.embedded, on_device(torch.randint(5, (1, 4, 4))))
        assert counts(builds) == [0, 1]

    def test_a_half_matrix_product_waits_for_a_failure(self, builds):
        self.converted(lambda x, table, head: ((x @ x) + table[0, 0]).argmax(1), whole(1, 8, 4, 4))
        assert counts(builds)[0] == 0

    def test_none_is_made_if_the_selector_would_stay(self, builds, monkeypatch):
        monkeypatch.setitem(globals(), "may_compile_float32", lambda network: False)
        self.converted(lambda x, table, head: head(x * 2.0).argmax(1), whole(1, 8, 4, 4).abs().byte())
        assert counts(builds) == [0]

    def test_convolutions_and_an_argmax_get_none(self, builds):
        self.converted(lambda x, table, head: head(x).argmax(1), whole(1, 8, 4, 4))
        assert counts(builds) == [0]


def test_int8_products_stay_outside(builds):
    def forward(x, head, places):
        y = head(x).flatten()
        return y, torch.where(y > 0, places, -places)

    model, x = with_whole_weights(forward, head=nn.Conv2d(16, 16, 1), places=PLACES), whole(1, 16, 2, 2)
    converted = convert(model, x, int8_mode=True, int8_tolerance=1, **IN_HALF)
    assert counts(builds) == [0, 1] and in_int8(converted) == [True]
    y, chosen = runner(converted)(x)
    assert_same(chosen, torch.where(y > 0, model.places, -model.places), 0)
    assert (y - model(x)[0]).abs().max() < 1


def doubled(x):
    return torch.from_numpy(x.detach().cpu().numpy() * 2).to(x.device)


def test_a_custom_converter_stays_outside(builds):
    """The second island takes a dynamic length that the converter's layers make."""

    @tensorrt_converter(doubled)
    def convert_doubled(ctx):
        x = ctx.method_args[0]._trt
        ctx.method_return._trt = ctx.network.add_elementwise(x, x, trt.ElementWiseOperation.SUM).get_output(0)
        networks.append(ctx.network)

    def forward(x, head, places):
        chosen = doubled(torch.where(head(x).flatten(1) > 0, places, -places)) + 0.125
        return torch.where(chosen > 2008, places, chosen)

    model, x, networks = with_whole_weights(forward, head=conv(), places=PLACES), whole(2, 8, 2, 4), []
    converted = convert(model, x, max_batch_size=2, **IN_HALF)
    assert counts(builds) == [0, 2] and networks[-1] is converted.network
    for each in (x, x[:1]):
        assert_same(runner(converted)(each), model(each), 0)


def test_beside_a_dla_an_island_falls_back_to_the_gpu(builds, monkeypatch):
    monkeypatch.setattr(dla.Placement, "configure", lambda *_: None)
    model, images, rows = two_stages()
    options = {"default_device_type": SimpleNamespace(name="DLA"), **IN_HALF}
    converted = convert(model, images[0], rows, **options)
    assert counts(builds) == [0, 1] and "precision: half" in repr(converted)
    assert_same(runner(converted)(images[1], rows), model(images[1], rows), 0)
    with pytest.raises(UserWarning, match="without fp16_mode"):
        convert(model, images[0], rows, gpu_fallback=False, **options)


def test_a_refit_reaches_the_products_on_both_sides_of_an_island(builds):
    model, images, rows = two_stages()
    converted = convert(model, images[0], rows, refittable=True, **IN_HALF)
    model.head.weight.data.neg_(), model.second.weight.data.neg_(), model.places.add_(1)
    torch2trt.refit(model, converted, [images[0], rows])
    assert "precision: half" in repr(converted) and converted.routes[-1].route == "plugin"
    assert_same(runner(converted)(images[1], rows), model(images[1], rows), 0)


@pytest.mark.parametrize("kind", ["float32", "half", "loop"])
def test_a_refit_reaches_an_islands_parameters(builds, monkeypatch, kind):
    def forward(ids, table, gain, kept, head):
        x = table(ids) * gain
        x = (kept(x)[0] * 4).round() if kind == "loop" else torch.where(kept(x).float() > 0, x, -x)
        return head(x[..., None].transpose(1, 2))

    def made():
        kept = nn.RNN(8, 8, batch_first=True) if kind == "loop" else nn.Linear(8, 8)
        members = {"table": nn.Embedding(5, 8), "gain": nn.Parameter(torch.ones(())), "kept": kept, "head": conv()}
        model = with_whole_weights(forward, **members)
        model.gain.data.abs_().add_(1)
        return model.half() if kind == "half" else model

    monkeypatch.setattr(quirks, "SKIPS_COMPILED_WEIGHTS_IN_A_REFIT", True)
    inner, init = [], plugin.InnerEngine.__init__
    monkeypatch.setattr(plugin.InnerEngine, "__init__", lambda *each: inner.append(each[0]) or init(*each))
    ids, options = on_device(torch.randint(5, (2, 4))), {"keep_float32": ["kept"], "max_batch_size": 2, **IN_HALF}
    converted = convert(made(), ids, refittable=True, **options)
    before, model = [outline(network) for network in builds[-1]], made().eval()
    torch2trt.refit(model, converted, [ids])
    assert before and before == [outline(each.network) for each in inner[-len(before) :]]
    assert "precision: half" in repr(converted)
    for x in (ids, ids[1:]):
        assert_same(runner(converted)(x), model(x), 0)


@pytest.mark.parametrize("lacks", ["the library", "a build"])
def test_with_no_inner_engine_and_fences_that_fail_the_model_is_built_in_float32(builds, monkeypatch, lacks):
    def fail(*_):
        raise torch2trt.BuildError("no implementation")

    model, images, rows = two_stages()
    monkeypatch.setattr(inner_engine, *(("build", fail) if lacks == "a build" else ("has_plugin", lambda: False)))
    with pytest.warns(UserWarning, match="tries again without fp16_mode"):
        convert(model, images[0], rows, build_cache=False, **IN_HALF)
    assert counts(builds) == [0] * (5 if lacks == "a build" else 4)


def test_only_the_blamed_group_and_its_like_are_wanted(monkeypatch):
    def forward(ids, table, first, second, places):
        x = table[ids].permute(0, 3, 1, 2)
        for head in (first, second):
            x = torch.where(head(x) > 0, places[0], places[1])
        return x

    def note(made, messages):
        network, steps = made.network, made.steps
        embedding, *wheres = [step for step in steps if step.op.overloadpacket.__name__ in ("index", "where")]
        after = selector_groups.wanted_after(network, steps, wheres[:1])
        assert [step.origin in after for step in (embedding, *wheres)] == [False, True, True]
        monkeypatch.setattr(selector_groups, "MOST_BY_CHOICE", 0)
        monkeypatch.setattr(selector_groups, "SUPPRESS", wheres[0].op)
        assert selector_groups.wanted_at_once(network, steps, made.movable) == after
        raise InterruptedError

    monkeypatch.setattr(building, "built", note)
    model = with_whole_weights(forward, table=whole(5, 8), first=conv(), second=conv(), places=PLACES / 1000)
    with pytest.raises(InterruptedError):
        convert(model, on_device(torch.randint(5, (1, 4, 4))), **IN_HALF)
