"""Keeps attention one node. torch would choose a backend's own op, by device, dtype and size."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch._dispatch.python import enable_python_dispatcher

from ...._ir.ops import ATTENTION
from ...patching import calling

scaled_dot_product_attention = F.scaled_dot_product_attention
multi_head_attention_forward = F.multi_head_attention_forward


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    if query.is_cuda and torch.is_autocast_enabled():  # which knows nothing of our op
        dtype = torch.get_autocast_gpu_dtype()
        query, key, value = (x.to(dtype) for x in (query, key, value))
        attn_mask = attn_mask.to(dtype) if attn_mask is not None and attn_mask.is_floating_point() else attn_mask
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    if isinstance(scale, torch.SymFloat):
        query, scale = query * scale, 1.0  # type: ignore[operator]
    result = ATTENTION(query, key, value, attn_mask, bool(is_causal), scale)
    return torch.dropout(result, dropout_p, True) if dropout_p else result  # so that it is refused as random


def multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    with enable_python_dispatcher():  # for torch 2.1's products
        return calling(multi_head_attention_forward, scaled_dot_product_attention=attention)(*args, **kwargs)
