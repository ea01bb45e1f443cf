"""What a user is told when a conversion cannot work."""

import dataclasses
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch2trt
from support import DEVICE, Net, assert_matches_eager, assert_points_at, convert, floats, on_device, refusal
from torch2trt._ir import registry

X = floats(2, 3, 4, 4)


class Head(nn.Module):
    def forward(self, x):
        weight = torch.special.zeta(x + 4, 2.0)
        x = weight.long() ** weight.long()
        return torch.digamma(x)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList([Head(), Head()])

    def forward(self, x):
        scores = self.heads[0](x) + self.heads[1](x)
        return torch.lgamma(scores.roll(scores.argmax().item()))


def test_one_error_lists_every_op_and_the_first_value_read_before_any_build(monkeypatch):
    monkeypatch.setattr("torch2trt._build.building.build", lambda *_: pytest.fail("the build started"))
    with pytest.raises(torch2trt.UnsupportedOpError) as caught:
        convert(Detector(), X)
    message = str(caught.value)
    assert message.startswith("4 operations in Detector cannot be converted.")
    for source in ("torch.special.zeta", "** weight.long()", "torch.digamma", ".item()"):
        assert_points_at(message, source)
    assert "submodule heads.0" in message
    assert "(2 times)" in message
    assert "later lines were not checked" in message


def test_a_shape_that_depends_on_values_is_refused():
    assert_points_at(refusal(lambda x: torch.repeat_interleave(x.flatten().gt(0).long()), X), "repeat_interleave")


def test_an_unsupported_op_whose_result_is_unused_does_not_matter():
    assert_matches_eager(lambda x: (torch.digamma(x), x * 2)[1], X)


def test_a_failed_build_quotes_tensorrt():
    def same(x):
        return x.clone()

    @torch2trt.tensorrt_converter(same)
    def convert_same(ctx):
        ctx.network.add_input("unbounded", torch2trt.trt.float32, (-1,))  # which no profile covers
        ctx.method_return._trt = ctx.network.add_identity(ctx.method_args[0]._trt).get_output(0)

    with pytest.raises(torch2trt.BuildError, match=r"(?s)could not build Net:.*profile"):
        convert(Net(same), X)


@pytest.mark.parametrize(("layer", "name"), [(nn.Dropout(), "dropout"), (nn.BatchNorm2d(3), "batch_norm")])
def test_training_mode_says_to_call_eval(layer, name):
    model = nn.Sequential(nn.Conv2d(3, 3, 1), layer).to(DEVICE)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(torch2trt.ConversionError, match=rf"(?s){name} is in training mode in submodule 1.*eval\(\)"):
        torch2trt.torch2trt(model, [on_device(X)])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_functional_dropout_that_ignores_eval_is_refused():
    assert_points_at(refusal(lambda x: F.dropout(x), X), "F.dropout(x)")


def test_training_mode_is_accepted_where_it_changes_nothing():
    assert torch2trt.torch2trt(nn.Conv2d(3, 3, 1).to(DEVICE).train(), [on_device(X)]).engine is not None


def test_inputs_not_in_a_list():
    with pytest.raises(TypeError, match=r"torch2trt\(model, \[x\]\)"):
        torch2trt.torch2trt(nn.ReLU(), X)


@pytest.mark.gpu
@pytest.mark.parametrize(("model_device", "input_device"), [("cpu", "cpu"), ("cpu", "cuda"), ("cuda", "cpu")])
def test_a_cpu_model_on_a_gpu_machine(model_device, input_device):
    with pytest.raises(
        torch2trt.ConversionError, match=r"is on cpu. Write torch2trt\(model.cuda\(\), \[x.cuda\(\)\]\)"
    ):
        torch2trt.torch2trt(nn.Conv2d(3, 3, 1).to(model_device), [X.to(input_device)])


def test_a_missing_tensorrt_says_what_to_install():
    program = (
        "import sys; sys.modules.update(tensorrt=None, tensorrt_rtx=None); import torch, torch2trt; print('imported');"
        f"torch2trt.torch2trt(torch.nn.ReLU(), [torch.ones(1, device='{DEVICE}')])"
    )
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stdout == "imported\n"
    for advice in ("ImportError: torch2trt needs TensorRT", "apt install nvidia-jetpack", "pip install tensorrt-rtx"):
        assert advice in run.stderr


def test_a_model_that_fails_in_eager_says_so():
    message = refusal(lambda x: x.view(2, 48), X, min_shapes=[(1, 3, 4, 4)])
    assert "fails in eager PyTorch on min_shapes, (1, 3, 4, 4)" in message
    assert_points_at(message, "x.view(2, 48)")


@pytest.mark.parametrize(
    ("inputs", "options", "error", "text"),
    [
        ([], {}, ValueError, "holds no tensor"),
        ([X.numpy()], {}, TypeError, r"inputs\[0\] is a ndarray"),
        ([X.to(torch.float8_e5m2)], {}, TypeError, "input_0 is float8_e5m2"),
        ([X], {"min_shapes": (1, 3, 4, 4)}, ValueError, r"like \[\(2, 3, 4, 4\)\]"),
        ([X], {"max_shapes": [(4, 3)]}, ValueError, "for an input with 4 axes"),
        ([X], {"min_shapes": [(3, 3, 4, 4)], "max_shapes": [(4, 3, 4, 4)]}, ValueError, "the sample has the shape"),
        ([X], {"opt_shapes": [(9, 3, 4, 4)]}, ValueError, "opt_shapes has the shape"),
        ([X], {"min_shapes": [(-1, 3, 4, 4)]}, ValueError, "start at 0 or more"),
        ([X[:1]], {"min_shapes": [(0, 3, 4, 4)]}, ValueError, "end at 2 or more"),
        ([X[:0]], {"max_shapes": [(2, 3, 4, 4)]}, ValueError, "the sample has .* at least 1"),
        ([X], {"min_shapes": [(0, 3, 4, 4)], "opt_shapes": [(0, 3, 4, 4)]}, ValueError, "opt_shapes has .* at least 1"),
        ([X], {"max_batch_size": 0}, ValueError, "max_batch_size"),
        ([X], {"input_names": "image"}, TypeError, "list of non-empty strings"),
        ([X], {"output_names": ["a", "b"]}, ValueError, "has 1 output"),
        ([X], {"input_names": ["x"], "output_names": ["x"]}, ValueError, "already in use"),
    ],
)
def test_bad_arguments(inputs, options, error, text):
    with pytest.raises(error, match=text):
        convert(nn.ReLU(), *inputs, **options)


def test_a_misspelled_argument_warns():
    with pytest.warns(UserWarning, match="Did you mean fp16_mode"):
        convert(nn.ReLU(), X, fp16=True)


@pytest.mark.parametrize(
    ("model", "text"),
    [(lambda x: None, "returns no tensor"), (lambda x: (x, object()), r"result[1] is a object")],
)
def test_results_that_an_engine_cannot_return(model, text):
    assert text in refusal(model, X)


@pytest.mark.parametrize("is_valid", [False, True])
def test_a_layer_that_tensorrt_sees_otherwise_is_traced_to_its_line(monkeypatch, is_valid):
    def faulty(net, x):
        return net.with_shape(net.reshape(net.with_shape(net.narrow(x, 0, 0, 1), x.shape), [5]), x.shape)

    def misdescribed(net, x):
        return net.activation("RELU", net.with_shape(net.narrow(x, 0, 0, 1), x.shape))

    true = registry.find_converter(torch.ops.aten.relu.default)
    planted = dataclasses.replace(true, function=misdescribed if is_valid else faulty)
    monkeypatch.setitem(registry._CONVERTERS, torch.ops.aten.relu.default, planted)

    def forward(x):
        y = x.relu()
        return y.tanh() + 1

    message = refusal(forward, X)
    assert message.startswith("1 operation")
    assert ("one of its layers has the shape" if is_valid else "TensorRT rejected") in message
    assert_points_at(message, "x.relu()")
