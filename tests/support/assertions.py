"""Compares converted modules with eager PyTorch, and errors with what they should say."""

import inspect
import linecache
import re

import pytest
import torch

import torch2trt
from torch2trt._base.trees import leaves, map_leaves

from .machine import HAS_GPU
from .models import as_module, convert, on_device


def runner(converted):
    """The engine, or the evaluator where there is no GPU."""
    return converted if HAS_GPU else torch2trt.reference(converted)


def assert_same(got, want, tolerance, relative=True):
    """All but floats must be equal. Those may differ by `tolerance`, which grows with them if `relative`."""
    assert map_leaves(torch.Tensor, lambda _: "tensor", got) == map_leaves(torch.Tensor, lambda _: "tensor", want)
    differences = []
    for index, (a, b) in enumerate(zip(leaves(torch.Tensor, got), leaves(torch.Tensor, want))):
        slack = tolerance if b.is_floating_point() or b.is_complex() else 0
        try:
            torch.testing.assert_close(a, b, rtol=slack * relative, atol=slack, equal_nan=True, check_stride=False)
        except AssertionError as difference:
            differences.append(f"output {index}: {difference}")
    assert not differences, "\n".join(differences)


def assert_matches_eager(model, *inputs, tolerance=1e-5, relative=True, also=(), **options):
    """Converts on all-ones inputs, so that nothing frozen can pass. `also` has more lists of inputs to check."""
    model = as_module(model)
    converted = convert(model, *map_leaves(torch.Tensor, torch.ones_like, inputs), **options)
    names = [converted.network.get_layer(index).name for index in range(converted.network.num_layers)]
    assert len(set(names)) == len(names)  # TensorRT 8 insists, and TensorRT-RTX does not
    for arguments in on_device([inputs, *also]):
        with torch.no_grad():
            want = model(*map_leaves(torch.Tensor, torch.clone, arguments))
        if HAS_GPU:
            assert_same(converted(*arguments), want, tolerance, relative)
        assert_same(torch2trt.reference(converted)(*arguments), want, tolerance, relative)
    return converted


def refusal(model, *inputs, **options):
    with pytest.raises(torch2trt.ConversionError) as caught:
        convert(model, *inputs, **options)
    return str(caught.value)


def failure_unless_dense(model, x):
    """The model must convert, match on `x`, and fail on the same values with gaps between them."""
    x = on_device(x)
    run = runner(convert(model, x))
    assert_same(run(x.clone()), as_module(model)(x.clone()), 1e-6)
    with pytest.raises(ValueError, match="input_0 is not dense") as caught:
        run(torch.stack([x, x], -1)[..., 1])
    return str(caught.value)


def assert_points_at(message, source):
    """The message must name a line of the calling test's file that has `source` in it, and quote that line."""
    file = inspect.currentframe().f_back.f_code.co_filename
    lines = [linecache.getline(file, int(number)) for number in re.findall(re.escape(file) + r" line (\d+)", message)]
    assert any(source in line and line.strip() in message for line in lines), message


def assert_ranks_like_eager(x, dim, indices, values):
    """Eager promises no order among ties, so any distinct indices of its `values` will do."""
    assert indices.dtype == torch.int64
    assert_same(x.gather(dim, indices), values, 0)
    assert indices.ndim == 0 or indices.sort(dim).values.diff(dim=dim).all()
