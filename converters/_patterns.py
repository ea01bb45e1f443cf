"""What more than one rewrite looks for in a graph."""

from __future__ import annotations

from torch2trt._graph import Node

from ._vocabulary import aten

ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


def is_plain_convolution(node: Node) -> bool:
    """Of constant weights, with one group, and not transposed."""
    if node.op is not aten.convolution.default:
        return False
    _, weight, bias, *_, is_transposed, _, groups = node.args
    is_constant = weight.constant is not None and (bias is None or bias.constant is not None)
    return bool(is_constant and groups == 1 and not is_transposed)


def is_pointwise_convolution(node: Node) -> bool:
    if not is_plain_convolution(node):
        return False
    _, weight, _, stride, padding, *_ = node.args
    return not any(padding) and all(length == 1 for length in (*weight.shape[2:], *stride))
