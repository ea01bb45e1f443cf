"""Past a stated limit, a conversion is refused at once. At the limit, it works."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch2trt
from support import DEVICE, assert_same, floats, past_capacity, runner
from support.past_capacity import nested
from torch2trt._base import capacity


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    paths = os.pathsep.join([str(Path(torch2trt.__file__).parents[1]), *sys.path])
    variables = {**os.environ, "PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    line, folder = [sys.executable, past_capacity.__file__], tmp_path_factory.mktemp("capacity")
    return json.loads(subprocess.check_output(line, env=variables, cwd=folder, timeout=120))


def test_calls_past_the_limits_are_refused_under_a_cap_on_memory_and_time(endings):
    assert {name: text for name, text in endings.items() if past_capacity.CALLS[name][1] not in text} == {}
    assert len(endings) == len(past_capacity.CALLS) and max(map(len, endings.values())) < 400


def test_nesting_at_the_limit():
    def forward(argument):
        while isinstance(argument, list):
            (argument,) = argument
        return nested(argument + 1, capacity.MOST_LEVELS)

    inputs = nested(floats(3).to(DEVICE), capacity.MOST_LEVELS)
    assert_same(runner(torch2trt.torch2trt(forward, inputs))(*inputs), forward(*inputs), 1e-6)
    assert not torch2trt.check(forward, [inputs])


def test_submodules_at_the_limit():
    inputs = [floats(3).to(DEVICE)]
    assert torch2trt.check(past_capacity.deep_module(capacity.MOST_MODULE_LEVELS), inputs)
    assert not torch2trt.check(past_capacity.deep_module(capacity.MOST_MODULE_LEVELS + 1), inputs)


def test_as_many_inputs_as_the_limit():
    assert torch2trt.check(lambda *all_: all_[0] + all_[-1], list(floats(capacity.MOST_INPUTS, 1).to(DEVICE)))


def test_a_range_at_the_limit():
    x = floats(3).to(DEVICE)
    assert torch2trt.check(torch.relu, [x], min_shapes=[(1,)], max_shapes=[(capacity.MOST_ELEMENTS,)])


def test_the_limits_are_those_in_the_docs():
    page = Path(__file__).parents[2] / "docs" / "reference" / "limits.md"
    table = page.read_text("utf-8").partition("## Size limits")[2]
    for name, limit in vars(capacity).items():
        assert not name.startswith("MOST_") or f"| {limit:,}" in table, name
