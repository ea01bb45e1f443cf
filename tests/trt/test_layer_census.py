"""TensorRT 10.3, in JetPack 6, cannot be run here. So every layer that our networks use is held to what it documents.

TensorRT-RTX takes the same converters as 10.3 does, but accepts more. The table is from `include/NvInfer.h` at the tag
v10.3.0 of NVIDIA/TensorRT. Where that is silent on a layer that only moves values, it takes any type but uint8.
"""

from collections import defaultdict

import pytest
import torch
from torch import nn

import torch2trt
from cases import CASES, IN_EAGER_HALF
from support import HAS_HALF, Net, as_module, floats
from torch2trt import _trt, trt
from torch2trt._build import definition
from torch2trt._driver import precautions
from torch2trt._driver.opening import opened
from torch2trt._ir.options import KEYWORDS, Options

pytestmark = pytest.mark.rtx

FLOATS, INDICES, BOOL, INT32 = {"FLOAT", "HALF"}, {"INT32", "INT64"}, {"BOOL"}, {"INT32"}
NUMBERS = FLOATS | INDICES
ANY = NUMBERS | BOOL
WITH_AN_OPERATION = {
    "ELEMENTWISE": ("IElementWiseLayer", "op"),
    "UNARY": ("IUnaryLayer", "op"),
    "REDUCE": ("IReduceLayer", "op"),
    "ACTIVATION": ("IActivationLayer", "type"),
    "FILL": ("IFillLayer", "operation"),
}


def each(kind, operations, *inputs):
    return {f"{kind} {operation}": inputs for operation in operations.split()}


# The types of each input in turn. The last entry serves any further inputs.
DOCUMENTED = {
    **each("ELEMENTWISE", "SUM PROD MAX MIN SUB DIV FLOOR_DIV EQUAL GREATER LESS", NUMBERS),
    **each("ELEMENTWISE", "AND OR XOR", BOOL),
    **each("ELEMENTWISE", "POW", FLOATS),
    **each("UNARY", "EXP LOG SQRT RECIP NEG CEIL FLOOR ROUND ERF ISINF ISNAN", FLOATS),
    **each("UNARY", "SIN COS TAN SINH COSH ASIN ACOS ATAN ASINH ACOSH ATANH", FLOATS),
    **each("UNARY", "ABS SIGN", NUMBERS),
    **each("UNARY", "NOT", BOOL),
    **each("REDUCE", "SUM PROD MAX MIN", NUMBERS),
    **each("REDUCE", "AVG", FLOATS),
    **each("ACTIVATION", "RELU", NUMBERS),
    **each("ACTIVATION", "SIGMOID TANH LEAKY_RELU ELU SELU SOFTSIGN SOFTPLUS CLIP HARD_SIGMOID", FLOATS),
    **each("ACTIVATION", "SCALED_TANH THRESHOLDED_RELU GELU_ERF GELU_TANH", FLOATS),
    **each("FILL", "LINSPACE", INDICES, INDICES | {"FLOAT"}),
    **dict.fromkeys(["CONVOLUTION", "DECONVOLUTION", "MATRIX_MULTIPLY", "POOLING", "SOFTMAX"], (FLOATS,)),
    **dict.fromkeys(["PARAMETRIC_RELU", "GRID_SAMPLE", "NORMALIZATION", "SCALE", "QUANTIZE"], (FLOATS,)),
    **dict.fromkeys(["CONCATENATION", "IDENTITY", "SHAPE", "RECURRENCE", "ITERATOR", "LOOP_OUTPUT"], (ANY,)),
    "CAST": (ANY | {"UINT8"},),
    "CONSTANT": (),
    "DEQUANTIZE": ({"INT8"}, FLOATS),
    "TOPK": (FLOATS, INT32),
    # For these shapes the header names only Int32, and from 10.4 both. NVIDIA's ONNX parser passes Int64 in 10.1.
    "RESIZE": (FLOATS, INDICES),
    "SHUFFLE": (ANY, INDICES),
    "SLICE": (ANY, INDICES, INDICES, INDICES, ANY),
    "GATHER": (ANY, INDICES),
    "SCATTER": (ANY, INT32, ANY),
    "SELECT": (BOOL, ANY),
    "ASSERTION": (BOOL,),
    "TRIP_LIMIT": (BOOL | INT32,),
}


def forms_in(network):
    """Each layer's kind, and the types of its inputs and outputs. An input that is left out is None."""
    for layer in map(network.get_layer, range(network.num_layers)):
        kind = _trt.layer_type(layer)
        if kind in WITH_AN_OPERATION:
            class_name, attribute = WITH_AN_OPERATION[kind]
            layer.__class__ = getattr(trt, class_name)
            kind += f" {getattr(layer, attribute).name}"
        inputs = (x and x.dtype.name for x in map(layer.get_input, range(layer.num_inputs)))
        yield kind, tuple(inputs), tuple(y.dtype.name for y in map(layer.get_output, range(layer.num_outputs)))


def is_documented(kind, inputs, outputs):
    if kind not in DOCUMENTED:
        return False
    if "UINT8" in (*inputs, *outputs) and (kind != "CAST" or not FLOATS & {*inputs, *outputs}):
        return False  # bytes are converted only to and from floats
    if kind.startswith("ELEMENTWISE") and len(set(inputs)) > 1:
        return False
    allowed = DOCUMENTED[kind]
    return all(name is None or name in allowed[min(place, len(allowed) - 1)] for place, name in enumerate(inputs))


def forms_for(model, inputs, options):
    """The network is defined, and not built."""
    keywords = {**{name: value for name, value in options.items() if name in KEYWORDS}, "plugins": False}
    with opened(as_module(model), list(inputs), Options(**keywords), builds=False) as request:
        made = definition.define(precautions.with_safeguards(request), [], builds=False)
    return set(forms_in(made.network))


def programs():
    for name, case in CASES.items():
        if HAS_HALF or name not in IN_EAGER_HALF:
            yield name, case.model, case.inputs, case.options
    ops = pytest.importorskip("torchvision.ops")
    yield "nms", lambda boxes, scores: ops.nms(boxes, scores, 0.5), [floats(9, 4), floats(9)], {}
    block = nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU(), nn.ConvTranspose2d(4, 4, 2), nn.Linear(5, 3))
    for half in (False, True):
        yield "int8", block, [floats(1, 4, 4, 4)], {"int8_mode": True, "fp16_mode": half}
    yield "checked sizes", Net(lambda x: x[x > 0]), [floats(4)], {"max_batch_size": 8}


@pytest.mark.filterwarnings("ignore:.*is deprecated")
def test_every_layer_and_dtype_that_we_use_is_documented_for_tensorrt_10_3():
    census = defaultdict(list)
    for name, *program in programs():
        for form in forms_for(*program):
            census[form].append(name)
    assert {kind.split()[0] for kind, *_ in census} >= {"RESIZE", "TOPK", "SCATTER", "QUANTIZE", "TRIP_LIMIT"}
    strangers = [f"{form}, in {users[:3]}" for form, users in census.items() if not is_documented(*form)]
    assert not strangers, "\n".join(strangers)


def test_the_census_notices_what_only_later_versions_take():
    def add_topk(ctx):
        layer = ctx.network.add_topk(ctx.method_args[0]._trt, trt.TopKOperation.MAX, 1, 1 << 1)
        ctx.method_return._trt = layer.get_output(0)

    def largest(x):
        return x.amax(1, keepdim=True)

    torch2trt.tensorrt_converter(largest)(add_topk)
    forms = forms_for(Net(largest), [torch.arange(6, dtype=torch.int32).view(2, 3)], {})
    assert [form[:2] for form in forms if not is_documented(*form)] == [("TOPK", ("INT32",))]
