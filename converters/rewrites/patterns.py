"""What more than one rewrite looks for in a graph."""

from __future__ import annotations

from torch2trt._ir.graph import Node

from .._vocabulary import aten

ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)


def is_pointwise_convolution(node: Node) -> bool:
    if node.op is not aten.convolution.default:
        return False
    _, weight, bias, stride, padding, _, is_transposed, _, groups = node.args
    is_constant = weight.constant is not None and (bias is None or bias.constant is not None)
    is_plain = is_constant and groups == 1 and not is_transposed and not any(padding)
    return bool(is_plain and all(length == 1 for length in (*weight.shape[2:], *stride)))
