"""Decides the float type that each op computes in."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Callable, Collection

import torch

from .._base.errors import Location
from .._ir.fourier_ops import FFT
from .._ir.graph import Graph, Node, Value
from .._ir.limits import peak
from .._ir.registry import Precision, precision_of, uncast_operands
from .._ir.schemas import scalar_operands
from .._ir.sizes import Size
from .scaling import WEIGHTED

_HALF = torch.finfo(torch.float16)


def with_precisions(
    graph: Graph,
    fp16_mode: bool,
    is_kept: Callable[[Node], bool],
    to_widen: Collection[Location],
    beyond_half: Collection[int],
    exact: Collection[int] = (),
    has_first_layers: bool = False,
) -> Graph:
    """Nodes that are kept stay in float32, as do those whose origins are in `beyond_half` or `exact`."""
    nodes = [replace(node, is_exact=node.origin in exact) for node in graph.nodes]
    nodes = [replace(node, is_kept=node.is_exact or is_kept(node)) for node in nodes]
    in_half: set[Value] = set()  # float32 in eager, and in the engine half or widened from that
    makers: dict[Value, int] = {}
    origins = {location.origin for location in to_widen}
    for place, node in enumerate(nodes):
        kind = precision_of(node.op)
        is_bfloat16 = _computes_with(node, torch.bfloat16)  # its range is beyond half's, and TF32 holds it exactly
        may_be_half = fp16_mode and not (node.is_kept or is_bfloat16)
        node.precision = _choose(node, kind, in_half, may_be_half, None if has_first_layers else _bias_of(node))
        if node.origin in beyond_half and kind is not Precision.EAGER and node.is_half:
            node.precision = torch.float32
        if node.precision == torch.float16:
            in_half.update(node.outputs)
        if kind is Precision.HALF:
            node.is_widened = node.is_half and node.origin in origins
            node.may_be_tf32 = node.is_widened or is_bfloat16 or (fp16_mode and not node.is_kept)
        elif kind is Precision.OPERANDS and node.precision == torch.float16:
            # An activation or a residual sum fuses into the last product before it, if the two have one precision.
            earlier = [makers[x] for x in node.inputs if x in makers and x.dtype.is_floating_point]
            node.is_widened = bool(earlier) and nodes[max(earlier)].is_widened
        if node.is_widened:
            node.precision = torch.float32
        makers.update(dict.fromkeys(node.outputs, place))
    return replace(graph, nodes=nodes)


def needing_all_of_float32(graph: Graph) -> frozenset[int]:
    """The origins of the nodes that are float64, complex or Fourier transforms."""
    dtypes = torch.float64, torch.complex64, torch.complex128
    return frozenset(node.origin for node in graph.nodes if node.op is FFT or _computes_with(node, *dtypes))


def with_weights_beyond_half(graph: Graph) -> frozenset[int]:
    """The origins of the nodes with float32 weights that are too large or too small for half precision."""
    weights = ((node, x) for node in graph.nodes for x in node.inputs if x.is_learned and x.constant is not None)
    unfit = (node for node, x in weights if x.dtype == torch.float32 and not _constant_fits_half(x, _bias_of(node)))
    return frozenset(node.origin for node in unfit)


def _bias_of(node: Node) -> Value | None:
    place = WEIGHTED.get(node.op, ())[2:]
    return node.args[place[0]] if place else None


def _computes_with(node: Node, *dtypes: torch.dtype) -> bool:
    return any(x.dtype in dtypes and x.constant is None for x in (*node.inputs, *node.outputs))


def _choose(
    node: Node, kind: Precision | None, in_half: set[Value], fp16_mode: bool, bias: Value | None
) -> torch.dtype | None:
    uncast = uncast_operands(node)
    floats = [value for value in node.inputs if value.dtype.is_floating_point and value not in uncast]
    if kind in (None, Precision.EAGER) or not floats:
        return None
    if kind is Precision.FLOAT32:
        return torch.float32
    if not all(map(_scalar_fits_half, scalar_operands(node.op, node.args, node.kwargs))):
        return torch.float32
    if not fp16_mode or all(value.dtype == torch.float16 for value in floats):
        return None
    constants = [value for value in floats if value.constant is not None]
    if kind is Precision.OPERANDS:
        computed = [value for value in floats if value.constant is None]
        if not computed or not all(value in in_half or value.dtype == torch.float16 for value in computed):
            return torch.float32
        # A table that was not learned is a grid, a set of anchors or a norm's statistics.
        if any(not value.is_learned and value.shape and value.dtype != torch.float16 for value in constants):
            return torch.float32
    return torch.float16 if all(_constant_fits_half(x, bias) for x in constants) else torch.float32


def _scalar_fits_half(number: float | Size) -> bool:
    if isinstance(number, Size):
        return False
    return number == 0 or not math.isfinite(number) or _HALF.tiny <= abs(number) <= _HALF.max


def _constant_fits_half(value: Value, bias: Value | None) -> bool:
    """A product's bias may be tiny, as a folded norm's often is. It loses no more than rounding the result does."""
    assert value.constant is not None
    largest = peak(value.constant)
    return _scalar_fits_half(largest) or (value is bias and largest < _HALF.tiny)
