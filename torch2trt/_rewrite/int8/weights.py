"""Rounds the weights of each product whose activations are marked, with a step for each output channel."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable, Sequence

import torch

from ..._ir.graph import Graph, Node, Value
from ..._ir.quantization import HIGHEST, LOWEST, QUANTIZED, Ranges
from .choice import output_axis, weighted_operand

aten = torch.ops.aten
_OFF_A_LEVEL = 1e-4  # of a step: what float32 loses when a norm is folded in


def with_int8_weights(graph: Graph, ranges: Ranges, is_exempt: Callable[[Node], bool]) -> Graph:
    """The nodes keep their precisions."""
    marked: set[Value] = set()
    nodes = []
    for node in graph.nodes:
        if node.op is QUANTIZED or (node.op.is_view and node.inputs[0] in marked):
            marked.update(node.outputs)
        axis = output_axis(node)
        is_int8 = axis is not None and weighted_operand(node) in marked and not is_exempt(node)
        nodes.append(_quantized(node, axis or 0, ranges) if is_int8 else node)
    return replace(graph, nodes=nodes)


def _quantized(node: Node, axis: int, ranges: Ranges) -> Node:
    """Weights that the model has rounded keep their values. Others are rounded only in a calibrated product."""
    weight = node.args[1 if node.op is aten.convolution.default else -1]
    rows = weight.constant.detach().float().movedim(axis, 0)
    if (steps := _own_steps(rows.flatten(1))) is not None:
        return replace(node, weight_steps=steps)
    if node.origin not in ranges.of_products or not rows.isfinite().all():
        return node
    steps = _largest(rows.flatten(1)) / HIGHEST
    by_row = steps.reshape(-1, *[1] * (rows.ndim - 1))
    is_plain = node.op is aten.convolution.default and axis == 0  # a transposed kernel's taps go to different sums
    rounded = (_rounded_by_window(rows / by_row) if is_plain else (rows / by_row).round()) * by_row
    args = [Value.of(rounded.movedim(0, axis).to(x.dtype), True) if x is weight else x for x in node.args]
    if (means := ranges.of_products[node.origin].means) and (is_plain or node.op is aten.addmm.default):
        _correct_bias(node, args, rows - rounded, means)
    return replace(node, args=tuple(args), weight_steps=steps)


def _largest(rows: torch.Tensor) -> torch.Tensor:
    """Any step serves a row of zeros, but TensorRT divides the bias by it."""
    largest = rows.abs().amax(1)
    return largest.where(largest > torch.finfo(largest.dtype).tiny ** 0.5, 1)


def _own_steps(rows: torch.Tensor) -> torch.Tensor | None:
    """For each row, a step of which all its values are INT8 multiples. They outlast folding, as scales would not."""
    if len(rows) > 1 and _own_steps(rows[:1]) is None:  # which spares most of the search
        return None
    largest = _largest(rows)
    steps, pending = torch.empty_like(largest), torch.arange(len(rows), device=rows.device)
    for level in range(-LOWEST, 0, -1):
        steps[pending] = largest[pending] / level
        levels = rows[pending] / steps[pending, None]
        pending = pending[~((levels - levels.round().clamp(max=HIGHEST)).abs().amax(1) <= _OFF_A_LEVEL)]
        if not len(pending):
            return steps
    return None


def _rounded_by_window(levels: torch.Tensor) -> torch.Tensor:
    """Neighbouring pixels are alike, so errors that cancel within a window do little harm.

    Where a window's errors add up to whole steps, that many of its nearest ties are rounded the other way.
    """
    windows = levels.flatten(2)
    rounded = windows.round()
    lacking = (windows - rounded).sum(2, keepdim=True).round()
    ranks = ((rounded - windows) * lacking.sign()).argsort(dim=2, stable=True).argsort(2)
    return (rounded + lacking.sign() * (ranks < lacking.abs())).clamp(-HIGHEST, HIGHEST).reshape(levels.shape)


def _correct_bias(node: Node, args: list[Value], lost: torch.Tensor, means: Sequence[float]) -> None:
    """Gives back to each output channel what the rounding of its weights takes from its mean."""
    is_convolution = node.op is aten.convolution.default
    place, groups = (2, node.args[-1]) if is_convolution else (0, 1)
    bias, by_channel = args[place], lost.reshape(*lost.shape[:2], -1).sum(2)
    if (bias is not None and bias.constant is None) or node.kwargs or len(means) != groups * lost.shape[1]:
        return
    shift = (by_channel.reshape(groups, -1, lost.shape[1]) * lost.new_tensor(means).reshape(groups, 1, -1)).sum(2)
    total = shift.flatten() if bias is None or bias.constant is None else bias.constant.detach() + shift.flatten()
    args[place] = Value.of(total.to(node.outputs[0].dtype), is_learned=True)
