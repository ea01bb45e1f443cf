"""A saved engine may be reused only for exactly the same conversion."""

import os
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch2trt
from support import Net, assert_matches_eager, convert, floats
from torch2trt import _trt
from torch2trt._base import cache
from torch2trt._build import building, engine_cache, timing_cache

X = floats(1, 2, 4, 4)
GAINS = floats(2, 1, 1)


@pytest.fixture(autouse=True)
def folder(monkeypatch, empty_cache):
    monkeypatch.setattr(engine_cache, "MOST_BYTES", 1 << 30)
    return empty_cache("engines")


@pytest.fixture
def builds(monkeypatch):
    """The models that reached the builder. TensorRT-RTX has no use for the caches, so it is made to take them."""

    def build(builder, network, config, is_pinned, model_name, messages, caches_timings, borrowed):
        names.append(model_name)
        return true_build(builder, network, config, is_pinned, model_name, messages)

    names, true_build = [], building.build
    monkeypatch.setattr(building, "build", build)
    if not _trt.times_kernels():
        monkeypatch.setattr(_trt, "times_kernels", lambda: True)
        monkeypatch.setattr(timing_cache, "setting", lambda config: config.flags)
    return names


def model(gains=GAINS, slope=0.1, align=False, swaps=False):
    def forward(x, gains):
        parts = F.leaky_relu(x * gains, slope), x
        return F.interpolate(torch.sub(*parts[:: -1 if swaps else 1]), (6, 6), mode="bilinear", align_corners=align)

    return Net(forward, gains=gains)


def test_the_same_model_is_built_once(builds, folder):
    assert_matches_eager(model(), X)
    assert_matches_eager(model(GAINS.clone()), X)
    assert len(builds) == 1
    assert folder.stat().st_mode & 0o077 == 0
    convert(model(), X, build_cache=False)
    assert len(builds) == 2


@pytest.mark.rtx
def test_any_change_is_built_anew(builds):
    nudged = GAINS.clone()
    nudged[1] = nudged[1].nextafter(torch.tensor(9.0))
    changes = [{}, {"gains": nudged}, {"slope": 0.1000001}, {"align": True}, {"swaps": True}]
    options = [{"max_batch_size": 2}, {"max_batch_size": 3}, {"resize": "exact-layers"}]
    options += [{"input_names": ["image"]}, {"output_names": ["mask"]}, {"for_profiling": True}]
    for _ in range(2):
        for change in changes:
            convert(model(**change), X)
        for option in options:
            convert(model(), X, **option)
        convert(model(), floats(1, 2, 4, 5))
        assert len(builds) == len(changes) + len(options) + 1


@pytest.mark.rtx
def test_another_precision_or_torch2trt_is_built_anew(builds, monkeypatch):
    convolution = nn.Conv2d(2, 2, 1)
    convert(convolution, X), convert(convolution, X, fp16_mode=True)
    monkeypatch.setattr(engine_cache, "_SOURCES", "a later release")
    convert(convolution, X)
    assert len(builds) == 3


def test_a_custom_converter_is_never_cached(builds, folder):
    @torch2trt.tensorrt_converter("torch.tanh")
    def convert_tanh(ctx):
        layer = ctx.network.add_activation(ctx.method_args[0]._trt, torch2trt.trt.ActivationType.TANH)
        ctx.method_return._trt = layer.get_output(0)

    convert(lambda x: torch.tanh(x), X)
    assert len(builds) == 1
    assert not folder.exists()


@pytest.fixture
def any_bytes_load(monkeypatch):
    monkeypatch.setattr(engine_cache, "_loads", lambda plan: True)


def test_a_damaged_file_is_replaced(folder, any_bytes_load):
    engine_cache.saved_or_built("key", lambda: b"first")
    (path,) = folder.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert engine_cache.saved_or_built("key", lambda: b"second") == b"second"
    assert engine_cache.saved_or_built("key", lambda: b"third") == b"second"


def test_an_engine_that_tensorrt_refuses_is_replaced(monkeypatch):
    monkeypatch.setattr(engine_cache, "_loads", lambda plan: plan != b"first")
    engine_cache.saved_or_built("key", lambda: b"first")
    assert engine_cache.saved_or_built("key", lambda: b"second") == b"second"
    assert engine_cache.saved_or_built("key", lambda: b"third") == b"second"


@pytest.mark.gpu
def test_a_conversion_builds_again_if_its_saved_engine_does_not_load(builds, folder):
    convert(model(), X)
    (path,) = folder.glob("*.engine")
    cache.write_checked(path, b"not an engine, though its checksum is right")
    assert_matches_eager(model(), X)
    assert_matches_eager(model(), X)
    assert len(builds) == 2


def test_a_folder_that_cannot_be_written_is_no_error(folder):
    folder.write_text("a file in the folder's place")
    assert engine_cache.saved_or_built("key", lambda: b"engine") == b"engine"


def test_the_least_used_engines_make_room(folder, monkeypatch, any_bytes_load):
    monkeypatch.setattr(engine_cache, "MOST_BYTES", 1000)
    for age, key in enumerate(["used again", "forgotten"]):
        engine_cache.saved_or_built(key, lambda: bytes(400))
        os.utime(folder / f"{key}.engine", (age, age))
    for key, size in [("used again", 400), ("new", 400), ("too large", 600)]:
        engine_cache.saved_or_built(key, partial(bytes, size))
    assert sorted(path.stem for path in folder.iterdir()) == ["new", "used again"]
