"""Compares converted modules with eager PyTorch: the engine where there is a GPU, and the evaluator everywhere."""

import contextlib
import inspect
import linecache
import re
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import torch2trt
from torch2trt._base.trees import leaves, map_leaves
from torch2trt._driver import pipeline
from torch2trt._tools.verify.subject import called

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
HAS_HALF = HAS_GPU or torch.__version__ >= "2.3"
ROUTES = ["auto", "exact-layers", pytest.param("plugin", marks=pytest.mark.plugins)]
needs_half = pytest.mark.skipif(not HAS_HALF, reason="this torch has few half-precision kernels for the CPU")


class Net(nn.Module):
    """Calls `function(*inputs, **members)`. Members that are plain tensors become buffers."""

    def __init__(self, function, **members):
        super().__init__()
        self.function, self.member_names = function, list(members)
        for name, member in members.items():
            if isinstance(member, torch.Tensor) and not isinstance(member, nn.Parameter):
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(*inputs, **{name: getattr(self, name) for name in self.member_names})


def floats(*shape):
    """Shuffled values in [-2, 2) with no ties."""
    count = torch.Size(shape).numel()
    return ((torch.randperm(count) + 0.5 * torch.rand(count)) * (4 / max(count, 1)) - 2).reshape(shape)


def on_device(tree):
    return map_leaves(torch.Tensor, lambda tensor: tensor.to(DEVICE), tree)


def as_module(model):
    return (model if isinstance(model, nn.Module) else Net(model)).to(DEVICE).eval()


def convert(model, *inputs, **options):
    """Without the plugins unless they are asked for, so that a test is the same whether or not they are built."""
    options.setdefault("plugins", options.get("resize") == "plugin")
    return torch2trt.torch2trt(as_module(model), on_device(list(inputs)), **options)


def runner(converted):
    """The engine, or the evaluator where there is no GPU."""
    return converted if HAS_GPU else torch2trt.reference(converted)


def assert_same(got, want, tolerance, relative=True):
    """All but floats must be equal. Those may differ by `tolerance`, which grows with them if `relative`."""
    assert map_leaves(torch.Tensor, lambda _: "tensor", got) == map_leaves(torch.Tensor, lambda _: "tensor", want)
    differences = []
    for index, (a, b) in enumerate(zip(leaves(torch.Tensor, got), leaves(torch.Tensor, want))):
        slack = tolerance if b.is_floating_point() else 0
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


def layer_types(converted):
    network = converted.network
    return [torch2trt._trt.layer_type(network.get_layer(index)) for index in range(network.num_layers)]


def computes_in_half(network):
    layers = map(network.get_layer, range(network.num_layers))
    return torch2trt.trt.float16 in [layer.get_output(0).dtype for layer in layers]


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


@contextlib.contextmanager
def checked_conversions():
    """A conversion's own comparison with eager runs on the evaluator too, and its warning is an error."""

    def evaluated(built, module):
        run = torch2trt.reference(module)
        return lambda given: called(run, given, built.signature.keywords)

    stand_in = contextlib.nullcontext() if HAS_GPU else mock.patch.object(pipeline, "_engine_to_verify", evaluated)
    with stand_in, warnings.catch_warnings():
        warnings.filterwarnings("error", "(?s).*differs from eager")
        yield
