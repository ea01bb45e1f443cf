"""Finds the values that may hold NaN or infinities, which the resize layer blends unlike eager."""

from __future__ import annotations

import math

from torch2trt._graph import Graph, Node, Value
from torch2trt._lower.context import Conversion
from torch2trt._registry import Precision, find_converter
from torch2trt._schemas import scalar_operands

from ._vocabulary import aten
from .resize_forms import READERS

# Each has a pole, a limited domain or a quick overflow.
_UNBOUNDED = (
    *(aten.log, aten.log2, aten.log10, aten.log1p, aten.sqrt, aten.rsqrt, aten.reciprocal),
    *(aten.exp, aten.exp2, aten.expm1, aten.sinh, aten.cosh, aten.asin, aten.acos, aten.acosh, aten.atanh),
)
_DIVISIONS = (aten.div, aten.floor_divide, aten.remainder, aten.fmod)


def trace_non_finite(graph: Graph, conversion: Conversion) -> Graph:
    """Puts those that lead to a resize in `conversion.non_finite`."""
    resized = [node.outputs[0] for node in graph.nodes if node.op in READERS]
    # A saved calibration cache is tied to the layers that it was made with.
    if not resized or conversion.arguments["int8_mode"]:
        return graph
    found = conversion.non_finite
    for value, (name, sample) in zip(graph.inputs, conversion.samples.items()):
        if not sample.isfinite().all():
            found[value] = f"{name}, whose sample has them"
    for node in graph.pruned(resized).nodes:
        converter = find_converter(node.op)
        # They are not passed to a convolution or a product on purpose, and one division must not mark the whole model.
        if converter and converter.precision is Precision.HALF:
            continue
        if floats := [y for y in node.outputs if y.dtype.is_floating_point]:
            if source := next((found[x] for x in node.inputs if x in found), None):
                found.update(dict.fromkeys(floats, source))
            elif _may_leave_the_finite(node):
                found.update(dict.fromkeys(floats, f"{node.op.overloadpacket.__name__} in {node.location}"))
    return graph


def _may_leave_the_finite(node: Node) -> bool:
    family, last = node.op.overloadpacket, node.args[1] if len(node.args) > 1 else None
    if family in _UNBOUNDED or (family in _DIVISIONS and _may_be_zero(last)):
        return True
    if family is aten.pow and not (isinstance(last, (int, float)) and last >= 0 and float(last).is_integer()):
        return True
    numbers = scalar_operands(node.op, node.args, node.kwargs)
    constants = [x.constant for x in node.inputs if x.constant is not None]
    has_number = any(isinstance(number, float) and not math.isfinite(number) for number in numbers)
    return has_number or not all(constant.isfinite().all() for constant in constants)


def _may_be_zero(divisor: object) -> bool:
    if isinstance(divisor, Value):
        return divisor.constant is None or not divisor.constant.all()
    return isinstance(divisor, (int, float)) and divisor == 0
