"""The products, which are convolutions, matrix products, attention and recurrences, and the sums that they make."""

from __future__ import annotations

import math
from typing import Any

import torch

from .._base.trees import leaves
from .._ir.graph import Node
from .._ir.ops import ATTENTION
from .._ir.recurrent import RECURRENCE, RECURRENT
from .._ir.safeguards import is_users
from .rounding import TERMS_PER_STEP

aten: Any = torch.ops.aten
_WITH_A_BIAS = (aten.addmm.default, aten.baddbmm.default)
_PRODUCTS: tuple[Any, ...] = (aten.convolution.default, aten.mm.default, aten.bmm.default, *_WITH_A_BIAS, ATTENTION)
_PRODUCTS += (RECURRENT, RECURRENCE)
# In multiplications, on a GPU such as Orin's: moving one value at twice its width, and the kernels that cast.
_COST_OF_A_VALUE, _COST_OF_CASTS = 200, 10**8


class Sums:
    """How many steps each has, and the cost of making them in float32."""

    def __init__(self, node: Node, args: Any, result: torch.Tensor) -> None:
        terms = _terms(node, args, result)
        values = sum(x.numel() for x in leaves(torch.Tensor, (args, result)))
        steps = _steps_by_pixel(args) if node.op is aten.convolution.default else None
        self.steps = steps or math.ceil(terms / TERMS_PER_STEP)
        self.cost = terms * result.numel() + _COST_OF_A_VALUE * values + _COST_OF_CASTS


def is_product(node: Node) -> bool:
    is_one = node.op in _PRODUCTS or (node.op.name() == "torchvision::deform_conv2d" and not is_users(node))
    return is_one and node.outputs[0].dtype.is_floating_point


def without_bias(node: Node, args: Any, result: torch.Tensor) -> torch.Tensor:
    """A kernel adds the bias last, so that plays no part in the roundings before."""
    if node.op in _WITH_A_BIAS:
        return result.sub(args[0], alpha=node.kwargs.get("beta", 1))
    if node.op is aten.convolution.default and args[2] is not None:
        return result.sub(args[2].reshape(-1, *[1] * (result.ndim - 2)))
    return result


def steps_of_a_score(key: torch.Tensor) -> int:
    """The last counts twice: it rounds the whole of a short sum, where an average step rounds half."""
    return math.ceil(key.shape[-1] / TERMS_PER_STEP) + 1


def _steps_by_pixel(args: Any) -> int | None:
    """A plain convolution's step takes one pixel's channels, however few. A usual stem has a kernel of its own."""
    _, weight, _, stride, _, _, is_transposed, _, groups = args
    channels, *window = weight.shape[1:]
    if is_transposed or groups > 1 or (channels <= 8 and set(stride) == {2} and max(window) <= 7):
        return None
    return int(math.prod(window) * math.ceil(channels / TERMS_PER_STEP))


def _terms(node: Node, args: Any, result: torch.Tensor) -> int:
    if node.op is not aten.convolution.default:
        return int(args[2 if node.op is ATTENTION else -1].shape[-2])
    x, weight, is_transposed = args[0], args[1], args[6]
    terms: int = math.prod(weight.shape[1:])
    return terms * x.numel() // max(result.numel(), 1) if is_transposed else terms
