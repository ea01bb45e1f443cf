"""The plugins inside real engines."""

import copy
import os
import struct
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import torch2trt
from cases import CASES
from support import assert_matches_eager, assert_ranks_like_eager, assert_same, convert, floats, layer_types
from support.heads import FUSED, upsampled
from torch2trt import _trt
from torch2trt._driver import pipeline
from torch2trt._trt.plugins import library
from torch2trt._trt.plugins.settings import KINDS, Argmax, Nms, Resize, ResizeArgmax, TopK, deserialised, number_codes
from torch2trt.trt_module import engine_of

pytestmark = [pytest.mark.gpu, pytest.mark.plugins, pytest.mark.filterwarnings("error:torch2trt")]
SELECTING_CASES = [name for name, case in CASES.items() if getattr(case.model, "__module__", "") == "cases.selection"]
SETTINGS = [
    Resize(True, 3, False, 0, 7, 9, 0, 0.5, 0),
    ResizeArgmax(False, 2, True, 0, 7, 9, 0, 0, 0, softmax=1),
    Argmax(True, 2, False, True),
    TopK(False, 300, True),
    Nms(True, 0.5, True, 1, 25000, True),
]


def rough(*shape):
    """Few distinct scores, with some that are masked and some NaN."""
    x = torch.randn(shape).mul(3).round()
    return x.masked_fill(torch.rand(shape) < 0.02, -torch.inf).masked_fill(torch.rand(shape) < 0.003, torch.nan)


@pytest.mark.parametrize("name", SELECTING_CASES)
def test_the_table_of_selections(name):
    case = CASES[name]
    assert_matches_eager(case.model, *case.inputs, **case.options, plugins=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_every_fused_head_gives_eagers_labels(dtype):
    def forward(x):
        return {name: head(x) for name, head in FUSED.items()}

    x, others = floats(2, 21, 9, 13).to(dtype), [rough(2, 21, 9, 13), torch.randn(2, 21, 9, 13) / 1000]
    converted = assert_matches_eager(forward, x, also=[[y.to(dtype)] for y in others], plugins=True)
    assert layer_types(converted).count("PLUGIN_V2") == len(FUSED)
    assert "RESIZE" not in layer_types(converted)


@pytest.mark.skipif(_trt.has_int64(), reason="this TensorRT gives int64 itself")
def test_labels_are_written_as_int64_unless_a_layer_reads_them(monkeypatch):
    def forward(x):
        read = x.argmin(1)
        return upsampled(x).argmax(1), x.argmax(1), x.argmax(1), read, read > 3, x.max(2).indices

    x = rough(2, 21, 9, 13).cuda()
    converted = assert_matches_eager(forward, x, plugins=True)
    assert {"output_0", "output_1"} <= set(engine_of(converted).signature.from_plugins)
    assert "output_3" not in engine_of(converted).signature.from_plugins
    for _ in range(20):
        assert_same(converted(x.copy_(rough(*x.shape))), forward(x), 0)
    assert torch2trt.TRTModule(converted.engine, output_names=["output_0"])(x).equal(forward(x)[0].int())
    monkeypatch.setattr(library, "_loaded", [library.load()._replace(offer_int64=None)])
    assert_same(copy.deepcopy(converted)(x), forward(x), 0)


def test_a_fused_head_with_every_axis_dynamic():
    def forward(x, like):
        return upsampled(x, size=like.shape[1:]).argmax(1), upsampled(x, size=None, scale_factor=2.7).argmax(1)

    shapes = {"min_shapes": [(1, 1, 1, 1), (1, 1, 1)], "max_shapes": [(3, 40, 50, 50), (1, 200, 200)]}
    pairs = [((1, 1, 1, 1), (1, 1)), ((3, 40, 50, 50), (200, 200)), ((2, 7, 20, 9), (20, 9)), ((1, 9, 50, 3), (7, 133))]
    also = [[rough(*source).half(), torch.zeros(1, *size)] for source, size in pairs]
    assert_matches_eager(forward, floats(2, 5, 6, 7).half(), torch.zeros(1, 30, 31), also=also, plugins=True, **shapes)


def test_a_fused_heads_memory_does_not_grow_with_the_classes():
    def scratch(classes):
        x = torch.zeros(1, classes, 32, 32).half()
        return convert(lambda x: upsampled(x, size=(256, 256)).argmax(1), x, plugins=True).engine.device_memory_size

    assert scratch(2) == scratch(500) < 4 * 256 * 256


def test_under_fp16_mode_half_scores_are_blended_and_compared_in_float32():
    convolution = torch.nn.Conv2d(3, 19, 1).cuda()

    def forward(x):
        scores = convolution(x)
        return scores, upsampled(scores).argmax(1), scores.argmax(1), scores.flatten(1).topk(9)

    x = floats(1, 3, 20, 30).cuda()
    scores, labels, coarse, best = convert(forward, x, fp16_mode=True, plugins=True)(x)
    assert_same(scores, convolution(x).detach(), 4e-3)
    assert_same([labels, coarse], [upsampled(scores).argmax(1), scores.argmax(1)], 0)
    assert_ranks_like_eager(scores.flatten(1), 1, best.indices, scores.flatten(1).topk(9).values)


def test_dynamic_rows_lengths_and_k():
    def forward(x):
        return x.topk(x.shape[1] // 3), x.topk(1, largest=False), x.argmax(1), x.argmin(0)

    converted = convert(forward, floats(2, 50), min_shapes=[(1, 1)], max_shapes=[(5, 40000)], plugins=True)
    assert converted.engine.device_memory_size >= 2 * 8 * 5 * 40000  # two keys for each score of the largest input
    for shape in [(1, 1), (5, 40000), (2, 3), (3, 3000), (5, 17000)]:
        x = rough(*shape).cuda()
        got, want = converted(x), forward(x)
        assert_same(got[2:], want[2:], 0)
        for ours, eagers in zip(got[:2], want[:2]):
            assert_same(ours.values, eagers.values, 0)
            assert_ranks_like_eager(x, 1, ours.indices, eagers.values)


def test_the_resize_plugin_takes_what_the_layer_cannot():
    def forward(x, image):
        forms = [{"mode": "area"}, {"mode": "bilinear", "antialias": True}]
        resized = [F.interpolate(x, (4, 5), **form) for form in forms]
        return *resized, F.interpolate(image, scale_factor=1.7), upsampled(x)

    converted = assert_matches_eager(forward, floats(2, 3, 9, 13), (floats(1, 2, 5, 5) * 60 + 125).byte(), plugins=True)
    assert [route.route for route in converted.routes] == ["plugin", "plugin", "plugin", "layer"]


def test_a_library_that_fails_its_probe_is_not_used(monkeypatch):
    monkeypatch.setattr(library, "_loaded", [library.load()._replace(digest="faulty")])
    monkeypatch.setattr("torch2trt._trt.plugins.specification.results", lambda settings, x: [x[0].int()])
    with pytest.warns(UserWarning, match="did not show that Torch2trtArgmax"):
        converted = assert_matches_eager(lambda x: x.argmax(1), floats(4, 50), plugins=True)
    assert "PLUGIN_V2" not in layer_types(converted)


def in_a_new_process(program, *arguments, **environment):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env={**os.environ, **environment})


def test_a_checkpoint_loads_the_library_or_says_that_it_is_missing(tmp_path):
    for plugins in (False, True):
        converted = convert(lambda x: x.argmax(1), torch.zeros(1, 3), plugins=plugins)
        torch.save(converted.state_dict(), tmp_path / f"{plugins}.pth")
    program = """
import sys, torch, torch2trt
for path in sys.argv[1:]:
    module = torch2trt.TRTModule()
    module.load_state_dict(torch.load(path))
    print(int(module(torch.tensor([[1.0, 3, 2]]).cuda())), end="")
"""
    paths = tmp_path / "False.pth", tmp_path / "True.pth"
    assert in_a_new_process(program, *paths).stdout == "11"
    nowhere = dict.fromkeys(["XDG_CACHE_HOME", "TENSORRT_ROOT"], str(tmp_path))
    missing = in_a_new_process(program, *paths, **nowhere, TORCH2TRT_PLUGINS="")
    assert missing.stdout == "1"
    assert "needs torch2trt's plugins (Torch2trtArgmax)" in missing.stderr
    assert "python -m torch2trt.plugins fetch" in missing.stderr


def test_an_engine_needs_only_the_library(tmp_path):
    converted = convert(lambda x: upsampled(x).argmax(1), torch.zeros(1, 3, 4, 4), plugins=True)
    (tmp_path / "engine").write_bytes(converted.engine.serialize())
    program = """
import ctypes, sys, tensorrt as trt
ctypes.CDLL(sys.argv[1])
runtime = trt.Runtime(trt.Logger())
print(runtime.deserialize_cuda_engine(open(sys.argv[2], "rb").read()).num_io_tensors, "torch" in sys.modules)
"""
    assert in_a_new_process(program, library.load().path, tmp_path / "engine").stdout == "2 False\n"
    needed = subprocess.check_output(["ldd", library.load().path], text=True)
    assert not any(name in needed for name in ("libtorch.", "libtorch_", "libc10", "libpython"))


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: settings.name)
def test_a_malformed_plugin_fails_cleanly(settings):
    creator, plugin = library.creator(settings.name), library.create(settings)
    data = bytes(plugin.serialize())
    assert [field.name for field in creator.field_names] == list(number_codes(KINDS[settings.name]))
    assert plugin.plugin_namespace == ""
    assert deserialised(settings.name, data) == settings
    assert bytes(creator.deserialize_plugin("", data).serialize()) == data
    spoiled = [data[:start] + struct.pack("i", -7) + data[start + 4 :] for start in range(0, len(data), 4)]
    for malformed in [*(data[:length] for length in range(1, len(data))), data + b"\0", *spoiled]:
        assert creator.deserialize_plugin("", malformed) is None


def test_the_default_is_to_use_them_for_large_ops():
    def forward(small, large):
        return small.argmax(1), large.argmax(1)

    inputs = [floats(2, 3).cuda(), floats(8, 50257).cuda()]
    pipeline._tell_of_the_library.cache_clear()
    with pytest.warns(UserWarning, match="needs libtorch2trt_ops.so"):
        converted = torch2trt.torch2trt(forward, inputs)
    assert layer_types(converted).count("PLUGIN_V2") == 1
    assert_same(converted(*inputs), forward(*inputs), 0)
