"""Parts of torch that do not work under a mode, or give other results there, in plain Python and plain ops."""

from __future__ import annotations

import math
import sys
from types import FunctionType
from typing import Any, Callable

import torch
from torch import nn

from .patching import in_this_thread, substituted

_COND_MODULES = (
    "torch",
    "torch._higher_order_ops",
    "torch._higher_order_ops.cond",
    "functorch.experimental.control_flow",
)


def plain_forms() -> list[tuple[Any, str, Callable[..., Any]]]:
    """For `substituted`."""
    modules: list[Any] = [
        module for module in map(sys.modules.get, _COND_MODULES) if callable(getattr(module, "cond", None))
    ]
    return [
        *((module, "cond", _cond) for module in modules),
        *((type(module.cond_op), "__call__", _operator) for module in modules if hasattr(module, "cond_op")),
        (nn.TransformerEncoder, "forward", _encoder),
    ]


def plain_form_of(item: Any) -> Any:
    """For a `cond` that the model has imported by its name. None for anything else."""
    is_cond = type(item) is FunctionType and (item.__globals__.get("__name__"), item.__name__) == (
        "torch._higher_order_ops.cond",
        "cond",
    )
    return in_this_thread(item, _cond) if is_cond else None


def _cond(real: Any, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    return true_fn(*operands) if pred else false_fn(*operands)


def _operator(real: Any, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """As an exported program calls it. In older torch, other operators have the same class."""
    return _cond(real, *args, **kwargs) if operator.__name__ == "cond" else real(operator, *args, **kwargs)


def _encoder(
    real: Any, self: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """If all the padding is at the ends, eager computes only the other places, and leaves zeros there."""
    padding = src_key_padding_mask
    is_enabled = not hasattr(torch.backends, "mha") or torch.backends.mha.get_fastpath_enabled()
    may_skip = is_enabled and getattr(self, "use_nested_tensor", False) and not self.layers[0].training
    with substituted([(torch, "_nested_tensor_from_mask_left_aligned", lambda real, *args: False)]):
        if not may_skip or src.ndim != 3 or padding is None or mask is not None or torch.is_autocast_enabled():
            return real(self, src, mask, padding, *args, **kwargs)
        is_token = padding.logical_not()
        is_tail = torch.arange(src.shape[1], device=src.device) >= is_token.sum(1, keepdim=True)
        if getattr(self, "mask_check", True):
            is_tail = is_tail & (is_tail != is_token).all()
        else:  # torch then takes it to be so
            padding = torch.zeros_like(padding)
        padding = padding.masked_fill(is_tail, -math.inf) if padding.is_floating_point() else padding | is_tail
        y = real(self, src, None, padding, *args, **kwargs)
    nothing = y.new_zeros(1, 1, y.shape[2])
    return torch.where(is_tail[..., None], self.norm(nothing) if self.norm is not None else nothing, y)
