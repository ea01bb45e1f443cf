"""The evaluator is checked layer type by layer type: against values worked out by hand, and against real engines."""

import dataclasses
from math import inf, nan

import numpy as np
import pytest
import torch

from cases import CASES, FLOAT_MAX
from support import as_module, assert_same, floats, needs_half, on_device
from torch2trt import TRTModule, _trt, check, trt
from torch2trt._build.builder import build, configure
from torch2trt._evaluator import Evaluator, parsed
from torch2trt._evaluator.table import LAYERS
from torch2trt._ir import registry
from torch2trt._ir.options import Options
from torch2trt.converters import comparison, deformable, indexing, quantization
from torch2trt.converters.activation import scaled_curve
from torch2trt.converters.attention import attention_bias
from torch2trt.converters.own_layers.ops import own_layer
from torch2trt.converters.rewrites import plugin_nms, resize_argmax
from torch2trt.converters.selection import counted

WEIGHTS = np.array([1, 2, 3, 4], np.float32)
TWO, TEN = np.array([2], np.int32), np.array([10], np.float32)
ROW, GRID = torch.tensor([[[[0.0, 4.0]]]]), torch.tensor([[[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]]])
MATRIX = GRID[0, 0]
INTEGERS = torch.tensor([[-7, 7, 2**30 + 1]], dtype=torch.int32)


def configured(layer, **attributes):
    for name, value in attributes.items():
        setattr(layer, name, value)
    return layer


def resize(mode, length, rule="ASYMMETRIC", **attributes):
    return lambda network, x: configured(
        network.add_resize(x),
        shape=(1, 1, 1, length),
        resize_mode=getattr(trt.InterpolationMode, mode),
        coordinate_transformation=getattr(trt.ResizeCoordinateTransformation, rule),
        **attributes,
    )


def elementwise(operation):
    return lambda network, a, b: network.add_elementwise(a, b, getattr(trt.ElementWiseOperation, operation))


def pool(kind, **attributes):
    return lambda network, x: configured(
        network.add_pooling_nd(x, getattr(trt.PoolingType, kind), (2, 2)), stride_nd=(2, 2), **attributes
    )


def best_index(network, x):
    return network.add_identity(network.add_topk(x, trt.TopKOperation.MAX, 1, 1 << 1).get_output(1))


def gather(network, x, index):
    return configured(network.add_gather_v2(x, index, trt.GatherMode.ELEMENT), axis=1)


def shape(network, x):
    return network.add_identity(network.add_shape(x).get_output(0))


def positions(network, x):
    parts = [network.add_constant(dims, INTEGER_WEIGHTS).get_output(0) for dims in ((), (1,))]
    operands = [network.add_shape(x).get_output(0), *parts]
    layer = _trt.add_integer_fill(network)
    for index, operand in enumerate(operands):
        layer.set_input(index, operand)
    return layer


def doubled_until_over_ten(network, x):
    loop = network.add_loop()
    value = loop.add_recurrence(x)
    value.set_input(1, elementwise("SUM")(network, *[value.get_output(0)] * 2).get_output(0))
    largest = network.add_reduce(value.get_output(0), trt.ReduceOperation.MAX, 0b1111, False).get_output(0)
    goes_on = elementwise("LESS")(network, largest, network.add_constant((), TEN).get_output(0))
    loop.add_trip_limit(goes_on.get_output(0), trt.TripLimit.WHILE)
    return loop.add_loop_output(value.get_output(0), trt.LoopOutput.LAST_VALUE)


def doubled_if_below_ten(network, x):
    branch, largest = network.add_if_conditional(), network.add_reduce(x, trt.ReduceOperation.MAX, 0b1111, False)
    ten = network.add_constant((), TEN).get_output(0)
    branch.set_condition(elementwise("LESS")(network, largest.get_output(0), ten).get_output(0))
    given = branch.add_input(x).get_output(0)
    sides = elementwise("SUM")(network, given, given), network.add_identity(given)
    return branch.add_output(*(side.get_output(0) for side in sides))


def running_sums_of_rows(network, x):
    loop, count = network.add_loop(), network.add_constant((), TWO).get_output(0)
    loop.add_trip_limit(count, trt.TripLimit.COUNT)
    total = loop.add_recurrence(network.add_constant((3,), WEIGHTS[:3]).get_output(0))
    after = elementwise("SUM")(network, total.get_output(0), loop.add_iterator(x).get_output(0)).get_output(0)
    total.set_input(1, after)
    layer = loop.add_loop_output(after, trt.LoopOutput.CONCATENATE, 0)
    layer.set_input(1, count)
    return layer


def asserted(network, x):
    lengths = network.add_shape(x).get_output(0)
    network.add_assertion(elementwise("EQUAL")(network, lengths, lengths).get_output(0), "always true")
    return network.add_identity(x)


INTEGER_WEIGHTS = np.array([3], np.int32)
NONE = trt.MatrixOperation.NONE

# Each row: the layer, its inputs, and its output, flattened.
ROWS = {
    "resize asymmetric": (resize("LINEAR", 4), [ROW], [0, 2, 4, 4]),
    "resize half-pixel": (resize("LINEAR", 4, "HALF_PIXEL"), [ROW], [0, 1, 3, 4]),
    "resize aligned": (resize("LINEAR", 5, "ALIGN_CORNERS"), [ROW], [0, 1, 2, 3, 4]),
    "resize to one pixel": (resize("LINEAR", 1, "HALF_PIXEL"), [ROW], [2]),
    "resize nearest": (resize("NEAREST", 3), [ROW], [0, 0, 4]),
    "resize rounding up": (resize("NEAREST", 3, nearest_rounding=trt.ResizeRoundMode.CEIL), [ROW], [0, 4, 4]),
    "resize rounding halves up": (
        resize("NEAREST", 3, "HALF_PIXEL", nearest_rounding=trt.ResizeRoundMode.HALF_UP),
        [ROW],
        [0, 4, 4],
    ),
    "resize cubic": (resize("CUBIC", 4, "HALF_PIXEL"), [ROW], [-0.421875, 0.90625, 3.09375, 4.421875]),
    "resize cubic within the border": (
        resize("CUBIC", 4, "HALF_PIXEL", cubic_coeff=-0.5, exclude_outside=1),
        [ROW],
        [-6 / 17, 29 / 35, 111 / 35, 74 / 17],
    ),
    "resize beside an infinity": (
        resize("LINEAR", 3, "ALIGN_CORNERS"),
        [torch.tensor([[[[1.0, inf]]]])],
        [1, inf, nan],
    ),
    "topk flushes subnormal numbers": (best_index, [torch.tensor([[0, 1e-40]])], [0]),
    "topk ties, NaN and masks": (
        best_index,
        [torch.tensor([[1, 7, 7, 0], [1, nan, 3, 2], [-inf] * 4, [nan] * 4])],
        [1, 2, -1, -1],
    ),
    "convolution": (
        lambda network, x: configured(
            network.add_convolution_nd(x, 1, (2, 2), WEIGHTS, WEIGHTS[:1]), padding_nd=(0, 1)
        ),
        [GRID],
        [19, 38, 48, 22],
    ),
    "max pooling": (pool("MAX", post_padding=(0, 1)), [-GRID], [-1, -3]),
    "max pooling skips NaN and -inf": (
        pool("MAX"),
        [torch.tensor([[[[nan, 1, -inf, -inf], [0, 0, -inf, -inf]]]])],
        [1, -FLOAT_MAX],
    ),
    "average pooling": (pool("AVERAGE", post_padding=(0, 1)), [GRID], [3, 4.5]),
    "average pooling with its padding": (
        pool("AVERAGE", padding_nd=(1, 1), average_count_excludes_padding=False),
        [GRID],
        [0.25, 1.25, 1, 2.75],
    ),
    "matrix product": (
        lambda network, a, b: network.add_matrix_multiply(a, NONE, b, trt.MatrixOperation.TRANSPOSE),
        [MATRIX, MATRIX[:1]],
        [14, 32],
    ),
    "softmax": (
        lambda n, x: configured(n.add_softmax(x), axes=1),
        [torch.tensor([[0, 9], [-inf, 9]])],
        [1, 0.5, 0, 0.5],
    ),
    "reduce": (lambda n, x: n.add_reduce(x, trt.ReduceOperation.AVG, 1, False), [MATRIX], [2.5, 3.5, 4.5]),
    "reduce skips NaN": (
        lambda n, x: n.add_reduce(x, trt.ReduceOperation.MAX, 2, False),
        [torch.tensor([[1, nan, 3], [nan, 2, 1]])],
        [3, 2],
    ),
    "reduce rounds int32": (
        lambda n, x: n.add_reduce(x, trt.ReduceOperation.SUM, 2, False),
        [torch.tensor([[2**24 + 1, 0]], dtype=torch.int32)],
        [2**24],
    ),
    "clip": (
        lambda n, x: configured(n.add_activation(x, trt.ActivationType.CLIP), alpha=2, beta=5),
        [MATRIX],
        [2, 2, 3, 4, 5, 5],
    ),
    "unary": (lambda n, x: n.add_unary(x, trt.UnaryOperation.RECIP), [MATRIX[:, :1]], [1, 0.25]),
    "broadcast": (elementwise("SUB"), [MATRIX, MATRIX[:1]], [0, 0, 0, 3, 3, 3]),
    "integer division": (elementwise("FLOOR_DIV"), [INTEGERS, torch.full_like(INTEGERS, 2)], [-4, 3, 2**29]),
    "integer division towards 0": (elementwise("DIV"), [INTEGERS, torch.full_like(INTEGERS, 3)], [-2, 2, 357913941]),
    "select": (lambda n, *operands: n.add_select(*operands), [MATRIX > 2, MATRIX, -MATRIX], [-1, -2, 3, 4, 5, 6]),
    "constant": (
        lambda n, x: elementwise("SUM")(n, x, n.add_constant((2, 2), WEIGHTS).get_output(0)),
        [MATRIX[:, :2]],
        [2, 4, 7, 9],
    ),
    "cast": (lambda n, x: _trt.add_cast(n, x, trt.int32), [torch.tensor([-2.7, 0.5, 2.7])], [-2, 0, 2]),
    "shuffle": (
        lambda n, x: configured(
            n.add_shuffle(x), first_transpose=(1, 0), reshape_dims=(2, -1), second_transpose=(1, 0)
        ),
        [MATRIX],
        [1, 5, 4, 3, 2, 6],
    ),
    "slice": (lambda n, x: n.add_slice(x, (1, 0), (2, 2), (0, 2)), [MATRIX], [4, 6, 4, 6]),
    "concatenation": (lambda n, *parts: configured(n.add_concatenation(parts), axis=1), [ROW[0, 0]] * 2, [0, 4, 0, 4]),
    "gather": (gather, [MATRIX, torch.tensor([[2], [0]], dtype=torch.int32)], [3, 4]),
    "gather along an axis": (
        lambda n, x, index: n.add_gather(x, index, 1),
        [MATRIX, torch.tensor([[2], [0]], dtype=torch.int32)],
        [3, 1, 6, 4],
    ),
    "scatter": (
        lambda n, *operands: configured(n.add_scatter(*operands, trt.ScatterMode.ELEMENT), axis=1),
        [MATRIX, torch.tensor([[2], [0]], dtype=torch.int32), -MATRIX[:, :1]],
        [1, 2, -1, -4, 5, 6],
    ),
    "parametric relu": (lambda n, x, slopes: n.add_parametric_relu(x, slopes), [ROW - 2, ROW + 3], [-6, 2]),
    "deconvolution": (
        lambda n, x: configured(
            n.add_deconvolution_nd(x, 1, (2, 2), trt.Weights(WEIGHTS)),
            stride_nd=(1, 2),
            pre_padding=(0, 1),
            post_padding=(0, 0),
        ),
        [ROW + 1],
        [2, 5, 10, 4, 15, 20],
    ),
    "loop": (doubled_until_over_ten, [ROW], [0, 16]),
    "counted loop": (running_sums_of_rows, [MATRIX], [2, 4, 6, 6, 9, 12]),
    "true condition": (doubled_if_below_ten, [ROW], [0, 8]),
    "false condition": (doubled_if_below_ten, [ROW * 3], [0, 12]),
    "shape": (shape, [MATRIX], [2, 3]),
    "fill": (positions, [MATRIX[0]], [3, 6, 9]),
    "assertion": (asserted, [ROW], [0, 4]),
}


def network_of(add_layers, inputs):
    builder = trt.Builder(_trt.logger())
    network = _trt.create_network(builder)
    named = {f"x{index}": x for index, x in enumerate(inputs)}
    handles = [network.add_input(name, _trt.to_trt_dtype(x.dtype), tuple(x.shape)) for name, x in named.items()]
    output = add_layers(network, *handles).get_output(0)
    output.name = "y"
    _trt.mark_output(network, output, output.dtype)
    return builder, network, named


@pytest.mark.parametrize("name", ROWS)
def test_a_layer_gives_the_value_worked_out_by_hand(name):
    add_layers, inputs, expected = ROWS[name]
    _builder, network, named = network_of(add_layers, inputs)
    assert Evaluator(network)(named)["y"].flatten().tolist() == pytest.approx(expected, rel=0, abs=1e-6, nan_ok=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ROWS)
def test_a_layer_agrees_with_its_engine(name):
    builder, network, named = network_of(*ROWS[name][:2])
    with _trt.listening() as messages:
        plan = build(builder, network, configure(builder, [], Options()), False, name, messages)
    got = TRTModule(plan, list(named), ["y"])(*on_device(list(named.values())))
    assert_same(got.cpu(), Evaluator(network)(named)["y"], 1e-6)


def test_every_layer_type_has_a_row():
    covered = set()
    for add_layers, inputs, _ in ROWS.values():
        _builder, network, _ = network_of(add_layers, inputs)
        covered.update(_trt.layer_type(network.get_layer(index)) for index in range(network.num_layers))
    covered.add("PLUGIN_V2")  # test_plugins.py compares it with engines
    covered.update(["QUANTIZE", "DEQUANTIZE"])  # TensorRT 8 spells them differently, so they are in test_int8.py
    own = [kind for kind, compute in LAYERS.items() if compute.__module__ != parsed.__name__]
    boundaries = *_trt.LOOP_BOUNDARIES, "CONDITION", "CONDITIONAL_OUTPUT"
    assert covered == {kind for kind in (*own, *boundaries) if kind != "CAST" or _trt.is_strongly_typed()}


def test_an_unknown_layer_is_named():
    _builder, network, _ = network_of(lambda network, x: network.add_einsum([x], "ij->ji"), [floats(2, 2)])
    with pytest.raises(NotImplementedError, match="a EINSUM layer"):
        Evaluator(network)


@pytest.mark.rtx
@needs_half
def test_the_table_of_cases_uses_every_converter(monkeypatch):
    used = set()

    def recording(converter):
        def record(*args, **kwargs):
            used.add(converter.function)
            return converter.function(*args, **kwargs)

        return dataclasses.replace(converter, function=record)

    converters = {op: converter for op, converter in registry._CONVERTERS.items() if "custom" not in str(op)}
    monkeypatch.setattr(registry, "_CONVERTERS", {op: recording(converter) for op, converter in converters.items()})
    for case in CASES.values():
        options = {key: value for key, value in case.options.items() if key not in ("tolerance", "also")}
        assert check(as_module(case.model), list(case.inputs), **options)
    # An op that this torch always takes apart never reaches its converter, which is there for older ones.
    named = [op for op in converters if isinstance(op, str)]  # torchvision's or a newer torch's; other files test them
    reachable = [
        op for op in converters if op not in named and not op.has_kernel_for_dispatch_key("CompositeImplicitAutograd")
    ]
    used.add(resize_argmax.interpolate_argmax)  # it needs the plugins, so heads.py has its cases
    used.update([own_layer, attention_bias])  # test_own_layers.py
    used.add(scaled_curve)  # test_worst_case.py
    used.add(quantization.quantized)  # test_qdq.py
    used.update([quantization.fake_quantize, quantization.observe])  # test_fake_quantization.py
    used.add(indexing.embedding_bag)  # it only refuses, in test_embedding_bags.py
    used.add(comparison.asserted)  # test_hidden_state.py
    used.add(counted.survivors)  # it needs torchvision, so test_counts.py has
    used.add(plugin_nms.suppress)  # test_nms.py
    used.add(deformable.deformed_windows)  # test_vision_ops.py
    assert " ".join(str(op) for op in reachable if converters[op].function not in used) == ""
