"""Saves work around a resize: a single pixel is broadcast, and a pointwise convolution is done before enlarging.

A blend's weights add up to 1, so for finite values only the rounding changes.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any, Sequence

from torch2trt._ir.environment import Environment
from torch2trt._ir.graph import Graph, Node, Value
from torch2trt._ir.registry import rewrite

from .._vocabulary import aten, with_item
from ..resize.forms import form_of
from .patterns import ARITHMETIC, is_pointwise_convolution


@rewrite
def spare_resizes(graph: Graph, env: Environment) -> Graph:
    if env.options.resize != "auto":
        return graph
    uses = Counter(graph.used_values())
    makers: dict[Value, Node] = {}  # of the values that have one reader

    def spare(node: Node) -> tuple[Sequence[Node], Sequence[Value]]:
        nodes = [node]
        if is_pointwise_convolution(node) and not env.non_finite_source(node) and (maker := makers.get(node.args[0])):
            is_join = maker.op is aten.cat.default
            nodes = (_beside_a_broadcast(node, maker, makers) if is_join else _swapped(node, maker)) or nodes
        elif node.op in ARITHMETIC:
            nodes = [_with_a_broadcast(node, makers)]
        if nodes[-1].args is not node.args:
            env.assume_finite(node)
        if not (form_of(node) and env.non_finite_source(node)):
            makers.update((value, nodes[-1]) for value in node.outputs if uses[value] == 1)
        return nodes, node.outputs

    return graph.replaced(spare)


def _single_pixel(operand: Any, makers: dict[Value, Node]) -> Value | None:
    """The source, if the operand is a resize of one pixel."""
    form = form_of(makers[operand]) if isinstance(operand, Value) and operand in makers else None
    return makers[operand].args[0] if form and form.is_broadcast else None


def _with_a_broadcast(node: Node, makers: dict[Value, Node]) -> Node:
    for place, other in ((0, node.args[1]), (1, node.args[0])):
        pixel = _single_pixel(node.args[place], makers)
        if pixel and isinstance(other, Value) and other.shape == node.outputs[0].shape:
            return replace(node, args=tuple(with_item(node.args, place, pixel)))
    return node


def _convolved(like: Node, x: Value, weight: Value, bias: Value | None) -> Node:
    y = replace(like.outputs[0], shape=tuple(with_item(x.shape, 1, weight.shape[0])))
    return Node(like.op, (x, weight, bias, *like.args[3:]), {}, [y], like.location)


def _swapped(convolution: Node, resize: Node) -> list[Node] | None:
    """As in LR-ASPP's head. With more channels to resize, it would not pay."""
    (_, weight, bias, *_), form = convolution.args, form_of(resize)
    if form is None or form.is_copy or weight.shape[0] > weight.shape[1]:
        return None
    lengths = [(axis.source, axis.target) for axis in form.axes]
    if not all(isinstance(a, int) and isinstance(b, int) and a <= b for a, b in lengths):
        return None
    early = _convolved(convolution, resize.args[0], weight, bias)
    return [early, Node(resize.op, (*early.outputs, *resize.args[1:]), {}, convolution.outputs, resize.location)]


def _beside_a_broadcast(convolution: Node, join: Node, makers: dict[Value, Node]) -> list[Node] | None:
    """As in ASPP, where one of the joined branches is a resize of a single pixel. Its share becomes a bias."""
    (joined, weight, bias, *_), (parts, *dim) = convolution.args, join.args
    found = [n for n, part in enumerate(parts) if _single_pixel(part, makers)]
    is_uniform = all(x.dtype == joined.dtype and len(x.shape) > 1 and isinstance(x.shape[1], int) for x in parts)
    if not found or len(parts) < 2 or [axis % len(joined.shape) for axis in dim] != [1] or not is_uniform:
        return None
    kernels = list(weight.constant.detach().split([part.shape[1] for part in parts], 1))
    others = [part for n, part in enumerate(parts) if n != found[0]]
    own_kernel = Value.of(kernels.pop(found[0]), weight.is_learned)
    rest_kernel = Value.of(aten.cat(kernels, 1), weight.is_learned)
    rest = replace(joined, shape=tuple(with_item(joined.shape, 1, rest_kernel.shape[1])))
    large = _convolved(convolution, rest, rest_kernel, None)
    small = _convolved(convolution, makers[parts[found[0]]].args[0], own_kernel, bias)
    total = Node(aten.add.Tensor, (*large.outputs, *small.outputs), {}, convolution.outputs, convolution.location)
    return [Node(join.op, (others, 1), {}, [rest], join.location), large, small, total]
