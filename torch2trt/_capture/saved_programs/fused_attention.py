"""A script of torch's attention modules takes their fused path, which Python leaves while it is captured."""

from __future__ import annotations

from typing import Any, Callable

import torch
import torch.nn.functional as F


def _self_attention(x: torch.Tensor, width: int, heads: int, weights: Any, *, gives: bool, averages: bool) -> Any:
    x, (inner_weight, inner_bias, *outer) = x.transpose(0, 1), weights
    options: Any = {"training": False, "need_weights": gives, "average_attn_weights": averages}
    arguments: Any = (width, heads, inner_weight, inner_bias, None, None, False, 0.0, *outer)
    y, attention = F.multi_head_attention_forward(x, x, x, *arguments, **options)
    return y.transpose(0, 1), attention


def _attention(query: Any, key: Any, value: Any, width: int, heads: int, *rest: Any) -> Any:
    *weights, mask, gives, averages, _ = rest
    if mask is not None or query.is_nested or query is not key or key is not value:
        return torch._native_multi_head_attention(query, key, value, width, heads, *rest)
    return _self_attention(query, width, heads, weights, gives=gives, averages=averages)


def _encoder_layer(x: torch.Tensor, width: int, heads: int, *rest: Any) -> Any:
    if rest[15] is not None or x.is_nested:  # what a row that is all masked gives depends on the kernel
        return torch._transformer_encoder_layer_fwd(x, width, heads, *rest)
    uses_gelu, norms_first, eps = rest[4:7]

    def attend(x: torch.Tensor) -> Any:
        return _self_attention(x, width, heads, rest[:4], gives=False, averages=True)[0]

    def feed_forward(x: torch.Tensor) -> torch.Tensor:
        x = F.linear(x, *rest[11:13])
        return F.linear(F.gelu(x) if uses_gelu else F.relu(x), *rest[13:15])

    for block, (weight, bias) in ((attend, rest[7:9]), (feed_forward, rest[9:11])):
        if norms_first:
            x = x + block(F.layer_norm(x, [width], weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), [width], weight, bias, eps)
    return x


UNFUSED: dict[str, Callable[..., Any]] = {
    "_native_multi_head_attention": _attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
}
