"""While the builder runs, a conversion holds one copy of the weights beside the model's, and no activations."""

import gc
import os
import tracemalloc

import pytest
import torch
from torch import nn

from support import as_module, assert_matches_eager, convert
from torch2trt._base import cache
from torch2trt._build import building
from torch2trt.trt_module import engine_of


@pytest.fixture
def at_the_build(monkeypatch):
    """Takes a function, and gives its answer for each build."""

    def asking(question):
        answers, build = [], building.build
        monkeypatch.setattr(building, "build", lambda *args: answers.append(question()) or build(*args))
        return answers

    return asking


def test_no_result_and_no_folded_weight_is_kept(at_the_build):
    model = as_module(nn.Sequential(nn.Conv2d(11, 13, 3), nn.BatchNorm2d(13)))

    def living(shape):
        tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor and x.shape == shape)
        return sum(x.data_ptr() != model[0].weight.data_ptr() for x in tensors)

    answers = at_the_build(lambda: (living((1, 13, 9, 7)), living((13, 11, 3, 3))))
    gc.disable()  # a collection would hide a cycle
    try:
        convert(model, torch.randn(1, 11, 11, 9), build_cache=False)
    finally:
        gc.enable()
    assert answers == [(0, 0)]


def test_a_layer_that_is_called_again_shares_its_weights():
    first, second = nn.Linear(256, 256, bias=False), nn.Linear(256, 256, bias=False)
    with torch.no_grad():
        second.weight.copy_(first.weight)[1, 1] = 0.25
    converted = assert_matches_eager(nn.Sequential(first, nn.Tanh(), first, second), torch.randn(2, 256))
    large = [array for array in engine_of(converted).borrowed[1] if array.size == 256 * 256]
    assert (len(large), len(set(map(id, large)))) == (3, 2)


def test_a_saved_engine_is_read_into_memory_once(tmp_path):
    data = os.urandom(1 << 20)
    cache.write_checked(tmp_path / "engine", data)
    tracemalloc.start()
    try:
        assert cache.read_checked(tmp_path / "engine") == data
        assert tracemalloc.get_traced_memory()[1] < 1.5 * len(data)
    finally:
        tracemalloc.stop()


@pytest.mark.gpu
def test_the_builder_gets_the_memory_that_torch_has_freed(at_the_build):
    answers = at_the_build(torch.cuda.memory_reserved)
    torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    before = torch.cuda.memory_reserved()
    convert(nn.ReLU(), torch.randn(8), build_cache=False)
    assert answers[0] < before - (1 << 27)
