"""Scaled dot-product attention, as the two products around a softmax that TensorRT looks for."""

from __future__ import annotations

import math

import torch

from torch2trt._ir.ops import ATTENTION, define, zeroes_masked_rows

from ._vocabulary import Dim, Net, Precision, Tensor, converter

# What a mask adds to the scores of the attention plugin.
ATTENTION_BIAS = define(
    "attention_bias(Tensor? mask, bool is_causal, SymInt queries, SymInt keys, bool is_checked) -> Tensor", None, None
)
_NOTHING_TO_ATTEND_TO = (
    "A row's mask hides everything, which this torch answers with NaN. Convert the model on such a sample. It is"
)


@converter(ATTENTION, precision=Precision.HALF, uncast=(3,))  # a float32 mask often holds numbers beyond half's range
def attention(
    net: Net, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    rank = len(net.result_shape)
    query, key, value = (net.with_rank(x, rank) for x in (query, key, value))
    depth = query.shape[-1]
    if scale is None and isinstance(depth, int):
        scale = depth**-0.5
    factor = net.div(1.0, net.unary("SQRT", net.cast(depth, torch.float32))) if scale is None else scale
    # Scaled first, so that half precision does not overflow in the product.
    scores = net.matmul(net.mul(query, net.cast(factor, query.dtype)), net.transpose(key, rank - 2, rank - 1))
    # The layers share what is made from a mask, for quirks.COMPILES_MASKS_AS_ONE_REGION.
    masking = mask, is_causal, query.shape[-2], key.shape[-2]
    scores, bias = net.cast(scores, torch.float32), net.once(("bias", *masking), lambda: _bias(net, *masking))
    weights = net.softmax(net.add(scores, bias) if bias else scores, rank - 1)
    result = net.matmul(net.cast(weights, value.dtype), value)
    is_checked = net.node.origin in net.env.safeguards.checked_masks
    if not (mask and bias and (is_checked or zeroes_masked_rows())):
        return result
    sees_any = net.once(("open rows", bias), lambda: _open_rows(net, bias))
    if sees_any and is_checked:
        net.once(("checked rows", bias), lambda: net.fail_where(net.eq(sees_any, 0), _NOTHING_TO_ATTEND_TO))
        return result
    return net.where(sees_any, result, net.cast(0, result.dtype)) if sees_any else result


@converter(ATTENTION_BIAS, precision=Precision.EAGER)
def attention_bias(net: Net, mask: Tensor | None, is_causal: bool, queries: Dim, keys: Dim, is_checked: bool) -> Tensor:
    bias = _bias(net, mask, is_causal, queries, keys)
    assert bias
    if is_checked and (sees_any := _open_rows(net, bias)):
        net.fail_where(net.eq(sees_any, 0), _NOTHING_TO_ATTEND_TO)
    return net.with_rank(bias, 4)


def _open_rows(net: Net, bias: Tensor) -> Tensor | None:
    """None if all are known to be."""
    is_open = net.cast(net.unary("NOT", net.lt(bias, torch.finfo(torch.float32).min)), torch.int32)
    if is_open.constant is not None and bool(is_open.constant.any(-1).all()):
        return None
    return net.best("MAX", is_open, [bias.ndim - 1], keepdim=True)


def _bias(net: Net, mask: Tensor | None, is_causal: bool, queries: Dim, keys: Dim) -> Tensor | None:
    bias = None
    if mask:
        mask = net.with_rank(mask, 1)
        bias = net.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else net.cast(mask, torch.float32)
    if is_causal:
        is_later = net.gt(net.positions(keys), net.along(net.positions(queries), 0, 2))
        bias = net.where(is_later, -math.inf, bias or 0.0)
    return bias
