"""Turns fake quantisation into marks, where Q/DQ layers can express it. Its converter computes the rest."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from ..._ir.environment import Environment
from ..._ir.graph import Graph, Node, Value
from ..._ir.ops import BATCH_NORM
from ..._ir.options import Options
from ..._ir.quantization import FAKE_QUANTIZATIONS, HIGHEST, LOWEST, QUANTIZED
from .choice import keeps_levels, output_axis, weighted_operand

aten = torch.ops.aten


def _has_fake_quantization(graph: Graph) -> bool:
    return any(node.op in FAKE_QUANTIZATIONS for node in graph.nodes)


def may_have_own_steps(graph: Graph, options: Options) -> bool:
    """TensorRT builds the steps into its kernels, where no refit reaches. And one Q layer would stop its calibrator."""
    is_ruled_out = options.refittable or options.int8_route == "calibrator" or options.rounds_in_floats
    return not is_ruled_out and _has_fake_quantization(graph)


def with_own_steps(graph: Graph, env: Environment) -> Graph:
    if not may_have_own_steps(graph, env.options):
        return graph
    used = set(graph.used_values())
    steps: dict[Value, float] = {}  # of the values that are a level times a step
    marked: set[Value] = set()

    def mark(x: Value, step: float, node: Node) -> Node:
        y = replace(x)
        steps[y] = step
        marked.add(y)
        return Node(QUANTIZED, (x, step), {}, [y], node.location)

    def rewritten(node: Node) -> tuple[list[Node], list[Value]]:
        if node.op in FAKE_QUANTIZATIONS and used.isdisjoint(node.outputs[1:]) and not env.non_finite_source(node):
            if levels := _levels(node):
                step, low, high = levels
                clipping = _clipping(node, step, low, high)
                last = mark(clipping[0].outputs[0] if clipping else node.args[0], step, node)
                return [*clipping, last], last.outputs
        elif keeps_levels(node) and len(own := {steps.get(x) for x in node.inputs}) == 1 and (kept := own.pop()):
            steps[node.outputs[0]] = kept
        elif output_axis(node) is not None and (x := weighted_operand(node)) in steps and x not in marked:
            again = mark(x, steps[x], node)  # which changes no value, and shows TensorRT that the product is INT8
            return [again, node.with_values({x: again.outputs[0]})], node.outputs
        return [node], node.outputs

    return graph.replaced(rewritten)


def with_norms_beside_convolutions(graph: Graph, env: Environment) -> Graph:
    """`torch.ao` rounds weights with their norm folded in, and divides that out again before the norm itself."""
    if not _has_fake_quantization(graph):
        return graph
    makers = {node.outputs[0]: node for node in graph.nodes}

    def by_channel(x: Value, op: Any) -> tuple[Value, torch.Tensor] | None:
        if (maker := makers.get(x)) is None or maker.op is not op or maker.kwargs or len(maker.inputs) < 2:
            return None
        source, other = maker.inputs
        is_by_channel = other.shape == (1, x.shape[1], *[1] * (len(x.shape) - 2)) and source.shape == x.shape
        return (source, other.constant.detach().flatten()) if is_by_channel and other.constant is not None else None

    def merged(node: Node) -> tuple[list[Node], list[Value]]:
        if node.op is not BATCH_NORM or not all(x is not None and x.constant is not None for x in node.args[1:4]):
            return [node], node.outputs
        x, mean, variance, weight, *others = node.args
        x, bias = by_channel(x, aten.add.Tensor) or (x, 0)
        if not (divided := by_channel(x, aten.div.Tensor)) or not divided[1].all():
            return [node], node.outputs
        x, divisor = divided
        mean, weight = (
            Value.of((mean.constant.detach() - bias) * divisor, False),
            Value.of(weight.constant.detach() / divisor, True),
        )
        return [replace(node, args=(x, mean, variance, weight, *others))], node.outputs

    return graph.replaced(merged)


def _levels(node: Node) -> tuple[float, int, int] | None:
    """The step, and the lowest and highest multiple of it. A zero point only moves those."""
    call = FAKE_QUANTIZATIONS[node.op](*node.args)
    scale, zero, is_enabled = map(_number, (call.scale, call.zero_point, call.is_enabled))
    if scale is None or zero is None or not is_enabled or call.x.dtype != torch.float32 or 0 in call.x.shape:
        return None
    if call.is_learnable:
        zero = min(max(round(zero), call.lowest), call.highest)
    low, high = call.lowest - zero, call.highest - zero
    fits_half = torch.finfo(torch.float16).tiny <= scale <= torch.finfo(torch.float16).max / -LOWEST
    is_expressible = zero == int(zero) and LOWEST <= low < high <= HIGHEST and fits_half and call.x.shape
    return (scale, int(low), int(high)) if is_expressible else None


def _number(x: Any) -> float | None:
    if isinstance(x, Value):
        return float(x.constant) if x.constant is not None and x.constant.numel() == 1 else None
    return x if isinstance(x, (int, float)) else None


def _clipping(node: Node, step: float, low: int, high: int) -> list[Node]:
    x = node.args[0]
    if (low, high) == (LOWEST, HIGHEST):
        return []
    if (low, high) == (0, HIGHEST):
        return [Node(aten.relu.default, (x,), {}, [replace(x)], node.location)]
    return [Node(aten.hardtanh.default, (x, low * step, high * step), {}, [replace(x)], node.location)]
