"""Which ops go to which plugin, and what happens without the library. None of this needs a GPU."""

import re
import warnings

import pytest
import torch
import torch.nn.functional as F

import torch2trt
from support import assert_same, convert, floats, needs_half, on_device, refusal
from support.heads import FUSED, NOT_FUSED, upsampled
from torch2trt import _trt
from torch2trt._build import building
from torch2trt._driver import verification
from torch2trt._ir.environment import Environment
from torch2trt._ir.options import Options
from torch2trt._lower.net import Net
from torch2trt._trt.plugins import library, specification
from torch2trt._trt.plugins.settings import KINDS, SOFTMAX, Argmax, Resize, ResizeArgmax, TopK, number_codes
from torch2trt.converters import plugin_routes
from torch2trt.plugins import __main__, _compile

SCORES = floats(2, 5, 9, 13)


@pytest.fixture
def plugins_of(monkeypatch):
    """Converts with a constant in each plugin's place: what it must give if its input is the model's."""

    def record(model, x, **options):
        (x,), added = on_device([x]), []

        def stand_in(net, settings, operand, sizes=()):
            added.append(settings)
            net.own_plugin_layers += 1
            given = x.flatten()[: torch.Size(operand.shape).numel()].view(operand.shape)
            return [net.constant(y) for y in specification.results(settings, given)]

        def obstacle(env, kind):
            return "it is not wanted" if kind not in kinds or env.options.plugins is False else None

        monkeypatch.setattr(plugin_routes, "obstacle", obstacle)
        monkeypatch.setattr(Net, "plugin", stand_in)
        kinds = options.pop("kinds", KINDS.values())
        return added, convert(model, x, plugins=None, **{"verify": False, **options})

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
    source = _compile.WRAPPERS.read_text()
    shared = re.findall(r'"(\w+)",', source[source.index("#define RESIZING_FIELDS") : source.index("struct ResizeOp")])
    for name, kind in KINDS.items():
        table = re.search(rf'kName = "{name}".*?kFields\[\] =(.*?);', source, re.DOTALL)[1]
        assert shared * ("RESIZING_FIELDS" in table) + re.findall(r'"(\w+)",', table) == list(number_codes(kind))


@pytest.fixture
def unbuilt(monkeypatch, tmp_path):
    """A TensorRT that has plugins, on a machine where ours have not been built."""
    monkeypatch.setattr(_trt, "has_plugins", lambda: True)
    monkeypatch.setattr(library, "tensorrt_major", lambda: 8)
    monkeypatch.setattr(library, "creator", lambda name: None)
    monkeypatch.setattr(library, "_loaded", [])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv(library.VARIABLE, raising=False)
    plugin_routes._tell_once.cache_clear()


def test_the_user_is_told_once_what_building_would_gain(unbuilt):
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        assert "plugins=False" in plugin_routes.obstacle(Environment(Options(plugins=False), True), TopK)
        assert not told
        for kind in KINDS.values():
            assert "has not been built" in plugin_routes.obstacle(Environment(is_for_this_gpu=True), kind)
    assert len(told) == 1
    assert re.search(r"times faster.*python -m torch2trt\.plugins build", str(told[0].message))


@pytest.mark.parametrize("options", [{"plugins": True}, {"resize": "plugin", "plugins": None}], ids=str)
def test_asking_for_a_library_that_is_not_built(unbuilt, options):
    assert "has not been built (python -m torch2trt.plugins build)" in refusal(upsampled, SCORES, **options)


@pytest.mark.parametrize("options", [{"plugins": "yes"}, {"plugins": False, "resize": "plugin"}], ids=str)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match="plugins"):
        convert(upsampled, SCORES, **options)


def test_an_engine_that_needs_the_missing_library_says_so(unbuilt, monkeypatch):
    library.load_for(b"an engine with no plugin")
    with pytest.raises(RuntimeError, match=r"plugins \(Torch2trtResizeArgmax\), but .* has not been built"):
        library.load_for(b"\0Torch2trtResizeArgmax\0")
    library.cached_path().parent.mkdir(parents=True)
    library.cached_path().write_bytes(b"not a library")
    with pytest.raises(RuntimeError, match=r"does not load.*Build it again"):
        library.load_for(b"\0Torch2trtTopK\0")
    monkeypatch.setenv(library.VARIABLE, "/no/such/file")
    with pytest.raises(RuntimeError, match="TORCH2TRT_PLUGINS is /no/such/file"):
        library.load_for(b"\0Torch2trtTopK\0")


def test_the_build_command_says_what_is_missing(unbuilt, tmp_path):
    build = ["build", "--include", str(tmp_path)]
    with pytest.raises(SystemExit, match="has not been built"):
        __main__.main(["path"])
    with pytest.raises(SystemExit, match="TensorRT's headers are not in"):
        __main__.main(build)
    (tmp_path / "NvInferRuntime.h").touch()
    (tmp_path / "NvInferVersion.h").write_text("#define NV_TENSORRT_MAJOR 10\n")
    with pytest.raises(SystemExit, match="headers of TensorRT 10, but Python has 8"):
        __main__.main(build)
