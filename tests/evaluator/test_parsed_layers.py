"""The evaluator's layers that only the ONNX parser adds, so that `verify` works after `use_onnx` with no GPU."""

import pytest
from torch import nn

from support import Net, as_module, convert, floats
from torch2trt import verify


def test_an_onnx_model_is_verified():
    pytest.importorskip("onnx")
    layers = nn.BatchNorm2d(4), nn.GELU(), nn.InstanceNorm2d(4), nn.LayerNorm(8), Net(lambda x: (x, x.argmax(1)))
    model = as_module(nn.Sequential(*layers))
    model[0].running_mean.normal_(), model[0].running_var.uniform_(1, 2)
    assert verify(model, convert(model, floats(1, 4, 8, 8), use_onnx=True))
