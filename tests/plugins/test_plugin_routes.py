"""Which ops go to which plugin, and what happens without the library. None of this needs a GPU."""

import re
import socket
import subprocess
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import torch2trt
from support import Net as Model
from support import assert_same, convert, floats, needs_half, on_device, refusal
from support.calibrator import convolved, recorded_tables
from support.heads import FUSED, NOT_FUSED, upsampled
from support.toolchain import RELEASED, library_text, write
from torch2trt._build import building
from torch2trt._driver import pipeline, verification
from torch2trt._lower.net import Net
from torch2trt._trt.plugins import library, specification
from torch2trt._trt.plugins.settings import KINDS, SOFTMAX, Argmax, Resize, ResizeArgmax, TopK, number_codes
from torch2trt.converters import plugin_routes
from torch2trt.plugins import _compile

SCORES, LARGE = floats(2, 5, 9, 13), floats(500, 500)


@pytest.fixture
def with_stand_ins(monkeypatch):
    """Converts with a constant in each plugin's place: what it must give if its input is the model's."""

    def record(model, x, **options):
        (x,), added = on_device([x]), []

        def stand_in(net, settings, operand, sizes=()):
            added.append(settings)
            net.own_plugin_layers += 1
            given = x.flatten()[: torch.Size(operand.shape).numel()].view(operand.shape)
            return [net.constant(y) for y in specification.results(settings, given)]

        monkeypatch.setattr(Net, "plugin", stand_in)
        return added, convert(model, x, **{"plugins": None, "verify": False, **options})

    return record


@pytest.fixture
def plugins_of(with_stand_ins, monkeypatch):
    """As if every size were worth a plugin."""

    def record(model, x, kinds=None, **options):
        def obstacle(env, kind, work):
            return "it is not wanted" if (kinds and kind not in kinds) or env.options.plugins is False else None

        monkeypatch.setattr(plugin_routes, "obstacle", obstacle)
        return with_stand_ins(model, x, **options)

    monkeypatch.setattr(pipeline, "_tell_of_the_library", lambda: None)
    return record


@pytest.mark.parametrize("name", FUSED)
def test_a_head_is_fused(plugins_of, name):
    (x,) = on_device([floats(2, 5, 1 if name == "1-D" else 9, 13)])
    added, converted = plugins_of(FUSED[name], x)
    assert [type(settings) for settings in added] == [ResizeArgmax]
    assert [route.route for route in converted.routes] == ["plugin"]
    assert_same(torch2trt.reference(converted)(x), FUSED[name](x), 0)


@pytest.mark.parametrize("name", NOT_FUSED)
def test_a_head_whose_labels_could_change_is_not(plugins_of, name):
    assert plugins_of(NOT_FUSED[name], SCORES, kinds=[ResizeArgmax])[0] == []


@needs_half
def test_a_fused_head_rounds_where_eager_does(plugins_of):
    def roundings(name, x):
        ((settings,), _) = plugins_of(FUSED[name], x)
        return settings.is_half, settings.rounds_scores, settings.softmax, settings.rounds_softmax

    assert roundings("softmax", SCORES) == (False, False, SOFTMAX, False)
    assert roundings("softmax", SCORES.half()) == (True, True, SOFTMAX, True)
    assert roundings("softmax in float32", SCORES.half()) == (True, True, SOFTMAX, False)
    assert plugins_of(lambda x: upsampled(x).half().argmax(1), SCORES, kinds=[ResizeArgmax])[0] == []


def test_the_other_plugins(plugins_of):
    def forward(x):
        return x.argmin(2), x.topk(4), x.sort(stable=True), F.interpolate(x, (4, 5), mode="area")

    added, converted = plugins_of(forward, SCORES)
    area = Resize(False, 4, False, 0, 4, 5, 0, 0, 0)
    assert added == [Argmax(False, 2, False, False), TopK(False, 4, True), TopK(False, 13, False), area]
    assert_same(torch2trt.reference(converted)(*on_device([SCORES])), forward(*on_device([SCORES])), 1e-6)


def test_what_keeps_to_layers(plugins_of):
    def forward(x):
        return upsampled(x), F.interpolate(x, 1, mode="area"), x.int().argmax(1), x.int().topk(2)

    assert plugins_of(forward, SCORES)[0] == []
    assert plugins_of(FUSED["argmax"], SCORES, resize="exact-layers", kinds=[Resize, ResizeArgmax])[0] == []


@pytest.fixture
def first_build_fails(monkeypatch):
    def build(builder, network, *arguments):
        if not failed:
            failed.append(network)
            raise torch2trt.BuildError("the builder gave up")
        return true_build(builder, network, *arguments)

    failed, true_build = [], building.build
    monkeypatch.setattr(building, "build", build)


def test_a_build_that_fails_with_the_plugins_is_tried_without(plugins_of, first_build_fails):
    with pytest.warns(UserWarning, match="tries again without its plugins, because the builder gave up"):
        _, converted = plugins_of(FUSED["argmax"], SCORES)
    assert [route.route for route in converted.routes] == ["layer"]
    (other,) = on_device([floats(*SCORES.shape)])
    assert_same(torch2trt.reference(converted)(other), FUSED["argmax"](other), 0)


def test_a_cure_does_not_go_back_to_plugins_that_failed_to_build(plugins_of, first_build_fails, monkeypatch):
    def forward(x):
        return upsampled(x), x.topk(4)

    mismatches = ["on the sample", None]
    monkeypatch.setattr(verification, "_plain_call", lambda *_: "an engine")
    monkeypatch.setattr(verification, "first_mismatch", lambda *_: mismatches.pop(0))
    with pytest.warns(UserWarning, match="tries again without its plugins|With resize='exact-layers' it agrees"):
        added, converted = plugins_of(forward, SCORES, kinds=[TopK], verify=True)
    assert len(added) == 1
    assert converted.routes[0].route == "exact-layers"


def test_python_and_the_wrappers_agree_on_the_settings():
    command = ["g++", "-E", "-P", "-x", "c++", "-"]
    text = re.sub(r"#include.*", "", "".join(path.read_text() for path in _compile.WRAPPERS))
    source = subprocess.check_output(command, input=text, text=True).replace('" "', "")
    for name, kind in KINDS.items():
        table = re.search(rf'kName = "{name}".*?kFields\[\] =(.*?);', source, re.DOTALL)[1]
        assert re.findall(r'"(\w+)",', table) == list(number_codes(kind))


@pytest.fixture
def as_on_a_gpu(bare, monkeypatch):
    """The true choice of routes, but for the probes."""
    true = plugin_routes.obstacle
    monkeypatch.setattr(plugin_routes, "obstacle", lambda env, *rest: true(replace(env, is_for_this_gpu=True), *rest))
    monkeypatch.setattr(plugin_routes, "first_doubt", lambda *_: None)


@pytest.fixture
def asked_for(as_on_a_gpu, monkeypatch):
    """The plugins for which a conversion wants the library. It builds no engine."""

    def load(names):
        asked.extend(names)
        raise library.Unavailable("it is not wanted")

    def asked_for(model, shape, **options):
        asked.clear()
        with pytest.raises(NotImplementedError, match="no engine"):
            convert(model, torch.zeros(shape), plugins=None, **options)
        return [KINDS[name] for name in asked[:1]]

    asked = asked_for.asked = []
    monkeypatch.setattr(library, "load", load)
    monkeypatch.setattr(plugin_routes, "_tell_once", lambda reason: None)
    monkeypatch.setattr(building, "built", mock.Mock(side_effect=NotImplementedError("no engine")))
    return asked_for


@pytest.mark.parametrize(
    "kind, model, small, large",
    [
        (TopK, lambda x: x.topk(5), (32, 1000), (1, 50257)),
        (TopK, lambda x: x.sort(), (64, 20), (1, 3000)),
        (Argmax, lambda x: x.argmax(1), (32, 1000), (8, 50257)),
        (ResizeArgmax, lambda x: F.interpolate(x, scale_factor=8).argmax(1), (1, 3, 8, 8), (1, 21, 16, 16)),
        (Resize, lambda x: F.interpolate(x, (7, 7), mode="area"), (1, 3, 20, 20), (1, 3, 300, 300)),
    ],
    ids=["topk", "sort", "argmax", "head", "area"],
)
def test_by_default_only_a_large_op_asks_for_the_library(asked_for, kind, model, small, large):
    assert asked_for(model, small) == []
    assert asked_for(model, large) == [kind]


def test_dynamic_axes_count_at_their_usual_lengths(asked_for):
    shapes = {"min_shapes": [(1, 1000)], "max_shapes": [(500, 1000)]}
    assert asked_for(lambda x: x.argmax(1), (2, 1000), **shapes) == []
    assert asked_for(lambda x: x.argmax(1), (2, 1000), opt_shapes=[(300, 1000)], **shapes) == [Argmax]


def test_a_small_sample_does_not_keep_huge_shapes_to_layers_that_refuse_them(asked_for):
    def forward(x):
        return F.interpolate(x, 70, mode="nearest-exact")

    assert asked_for(forward, (1, 1, 100), max_shapes=[(1, 1, 1_000_000)]) == []
    with pytest.raises(torch2trt.UnsupportedOpError, match="must stay below"):
        asked_for(forward, (1, 1, 100), max_shapes=[(1, 1, 2**23)])
    assert asked_for.asked == [Resize.name]


def test_a_dynamic_antialiased_resize_asks_at_any_size_since_layers_refuse_nan(asked_for):
    def forward(x):
        return F.interpolate(x, (3, 3), mode="bilinear", antialias=True)

    assert asked_for(forward, (1, 1, 8, 8)) == []
    assert asked_for(forward, (1, 1, 8, 8), max_shapes=[(1, 1, 8, 9)]) == [Resize]


def test_a_model_with_no_plugin_builds_no_library(jetson, as_on_a_gpu, with_stand_ins, recwarn):
    assert with_stand_ins(FUSED["argmax"], SCORES)[0] == []
    assert with_stand_ins(torch.relu, SCORES, plugins=True)[0] == []
    assert with_stand_ins(lambda x: x.argmax(1), LARGE, plugins=False)[0] == []
    torch2trt.check(lambda x: x.argmax(1), on_device([LARGE]), plugins=True)
    assert jetson.calls() == []
    assert not [caution for caution in recwarn if "plugins" in str(caution.message)]


@pytest.mark.parametrize("options", [{"plugins": True}, {"resize": "plugin"}], ids=str)
def test_asking_for_the_plugins_gets_them_at_any_size(jetson, as_on_a_gpu, with_stand_ins, recwarn, options):
    (settings,), _ = with_stand_ins(FUSED["argmax"], SCORES, **options)
    assert (type(settings), jetson.builds()) == (ResizeArgmax, 1)
    assert not [caution for caution in recwarn if "plugins" in str(caution.message)]


def test_the_user_is_told_once_that_an_engine_needs_the_library(jetson, as_on_a_gpu, with_stand_ins):
    with pytest.warns(UserWarning) as told:
        for _ in range(2):
            assert len(with_stand_ins(lambda x: x.argmax(1), LARGE)[0]) == 1
    (notice,) = (caution for caution in told if "plugins" in str(caution.message))
    assert re.search(r"needs libtorch2trt_ops\.so.*DeepStream.*export\(.*plugins=False", str(notice.message))
    assert jetson.builds() == 1


@pytest.mark.parametrize("has_tools, reason", [(False, "headers are not in.*plugins fetch"), (True, "no such thing")])
def test_with_no_library_it_goes_on_with_layers_says_why_once_and_uses_no_network(
    bare, as_on_a_gpu, monkeypatch, has_tools, reason
):
    def forward(x):
        return x.argmax(1), x.argmin(0)

    if has_tools:
        bare.add_nvcc(), bare.add_headers(), write(bare.folder / "fail")
    spies = {name: mock.Mock(side_effect=OSError) for name in ("socket", "getaddrinfo")}
    with mock.patch.multiple(socket, **spies), mock.patch("subprocess.Popen", wraps=subprocess.Popen) as started:
        with pytest.warns(UserWarning) as told:
            converted = convert(forward, LARGE, plugins=None)
        assert not any(spy.called for spy in spies.values())
    assert not [call for call in started.call_args_list if "pip" in call.args[0]]
    (notice,) = (caution for caution in told if "plugins" in str(caution.message))
    assert re.search(f"goes on with TensorRT's layers.*{reason}", str(notice.message))
    assert_same(torch2trt.reference(converted)(*on_device([LARGE])), forward(*on_device([LARGE])), 0)


@pytest.mark.parametrize("options", [{"plugins": True}, {"resize": "plugin", "plugins": None}], ids=str)
def test_asking_for_a_library_that_cannot_be_built(bare, as_on_a_gpu, options):
    assert re.search(r"was passed, but .* headers are not in", refusal(torch.relu, SCORES, **options))
    bare.add_nvcc(), bare.add_headers(), write(bare.folder / "fail")
    assert re.search(r"was passed, but .* no such thing", refusal(FUSED["argmax"], SCORES, **options))


def test_plugins_true_goes_on_with_an_earlier_versions_library_that_lacks_one(bare, as_on_a_gpu, with_stand_ins):
    write(bare.folder / RELEASED, library_text([TopK.name]))
    with pytest.warns(UserWarning, match="earlier version|goes on with TensorRT's layers") as told:
        added, _ = with_stand_ins(lambda x: (x.argmax(1), x.topk(4)), SCORES, plugins=True)
    assert added == [TopK(False, 4, True)]
    assert any("goes on with TensorRT's layers" in str(caution.message) for caution in told)


@pytest.mark.rtx
@pytest.mark.filterwarnings("ignore:torch2trt goes on", "ignore:This engine uses")
@pytest.mark.parametrize("shape, then", [((1, 2, 400, 400), False), ((1, 2, 4, 4), True)], ids=["large", "small"])
def test_a_calibration_outlives_a_change_of_route(jetson, as_on_a_gpu, with_stand_ins, monkeypatch, shape, then):
    """Version 1.0.0 used the plugins at any size if they had been built, and otherwise at none."""
    model = Model(lambda x, conv: (x.argmax(1), conv(x)), conv=torch.nn.Conv2d(2, 2, 1))
    tables, options = recorded_tables(monkeypatch), {"int8_mode": True, "int8_calib_cache": jetson.folder / "table"}
    added, _ = with_stand_ins(model, floats(*shape), plugins=then, int8_route="calibrator", **options)
    assert len(added) == then
    _, converted = with_stand_ins(model, floats(*shape), **options)
    assert [route.route for route in converted.routes] == ["plugin"] * (not then)
    assert [tables[1].get(name) for name in convolved(converted.network)] == ["0", "1"]
    model.conv.weight.data += 1
    with pytest.raises(ValueError, match="calibrated for another model"):
        with_stand_ins(model, floats(*shape), **options)


@pytest.mark.parametrize("options", [{"plugins": "yes"}, {"plugins": False, "resize": "plugin"}], ids=str)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match="plugins"):
        convert(upsampled, SCORES, **options)
