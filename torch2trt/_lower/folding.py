"""Computes a layer at conversion when all its operands are constants.

So one piece of code gives tables of indices and weights for fixed shapes, and the layers that compute them otherwise.
"""

from __future__ import annotations

from typing import Callable

import torch

from .layers import Tensor

_LARGEST_TABLE = 1 << 17  # elements; a larger broadcast is better computed than stored
_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "SUM": torch.add,
    "SUB": torch.sub,
    "PROD": torch.mul,
    "DIV": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "MULTIPLY_ADD": lambda a, b, c: (a.double() * b.double() + c.double()).float(),
    "MAX": torch.maximum,
    "MIN": torch.minimum,
    "EQUAL": torch.eq,
    "LESS": torch.lt,
    "GREATER": torch.gt,
    "AND": torch.logical_and,
    "OR": torch.logical_or,
    "NOT": torch.logical_not,
    "ABS": torch.abs,
    "FLOOR": torch.floor,
    "SELECT": torch.where,
}


def folded(operation: str, *operands: Tensor) -> torch.Tensor | None:
    # Older torch has few half-precision kernels for the CPU.
    values = [x.constant for x in operands if x.constant is not None and x.dtype != torch.float16]
    if operation not in _FUNCTIONS or len(values) < len(operands):
        return None
    if torch.broadcast_shapes(*(value.shape for value in values)).numel() > _LARGEST_TABLE:
        return None
    return _FUNCTIONS[operation](*(value.cpu() for value in values))
