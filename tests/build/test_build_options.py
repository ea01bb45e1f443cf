"""What the builder is told, and what is probed before it is."""

import pytest
import torch
from torch import nn

from support import convert, floats
from support.adding_in_half import adding_in_half
from torch2trt import _trt, trt
from torch2trt._build import building, half_sums_probe, probes
from torch2trt._trt import quirks

HAS_LEVELS = hasattr(trt.IBuilderConfig, "builder_optimization_level")


@pytest.fixture
def config(monkeypatch):
    def config(**options):
        convert(nn.ReLU(), floats(2), **options)
        return configs[-1]

    configs, plan = [], building._plan
    monkeypatch.setattr(building, "_plan", lambda *given: (configs.append(given[1].config), plan(*given))[1])
    return config


@pytest.mark.parametrize("is_tensorrt_8", [False, True])
def test_the_workspace_can_be_bounded_on_every_tensorrt(config, monkeypatch, is_tensorrt_8):
    def workspace(**options):
        return config(**options).get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE)

    monkeypatch.setattr(_trt, "takes_max_workspace_size", lambda: is_tensorrt_8)
    assert workspace(workspace_limit=1 << 28) == 1 << 28
    assert workspace(workspace_limit=1 << 28, max_workspace_size=1 << 25) == 1 << (25 if is_tensorrt_8 else 28)


def test_the_optimisation_level(config):
    if HAS_LEVELS:
        assert config(optimization_level=1).builder_optimization_level == 1
    else:
        with pytest.raises(ValueError, match=r"needs TensorRT 8\.6"):
            config(optimization_level=1)


def test_only_an_engine_for_profiling_pays_for_details(config):
    assert config().profiling_verbosity == trt.ProfilingVerbosity.LAYER_NAMES_ONLY
    assert config(for_profiling=True).profiling_verbosity == trt.ProfilingVerbosity.DETAILED


def test_the_probe_tells_half_sums_from_float32_ones():
    assert probes.holds(half_sums_probe.ADDS_IN_FLOAT32, on_gpu=False)
    with adding_in_half():
        assert not probes.holds(half_sums_probe.ADDS_IN_FLOAT32, on_gpu=False)


@pytest.mark.parametrize("holds", [False, True])
def test_a_later_tensorrt_is_probed_once(monkeypatch, empty_cache, holds):
    runs = []
    monkeypatch.setattr(quirks, "ADDS_IN_HALF", False)
    empty_cache("probes")
    monkeypatch.setattr(probes, "holds", lambda *_, **__: runs.append(holds) or holds)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a GPU")
    for _ in range(2):
        monkeypatch.setattr(probes, "_verdicts", {})  # as in a new process
        assert half_sums_probe.adds_in_half() != holds
    assert len(runs) == 1


@pytest.mark.gpu
@pytest.mark.skipif(not quirks.ADDS_IN_HALF, reason="nothing is known of this TensorRT's sums")
def test_the_probe_finds_the_half_sums_of_tensorrt_8():
    assert not probes.holds(half_sums_probe.ADDS_IN_FLOAT32, on_gpu=True)
