"""Turns fake quantisation into marks, where Q/DQ layers can express it. Its converter computes the rest."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from ..._ir.environment import Environment
from ..._ir.graph import Graph, Node, Value
from ..._ir.quantization import FAKE_QUANTIZATIONS, HIGHEST, LOWEST, QUANTIZED
from .choice import keeps_levels, output_axis, weighted_operand

aten = torch.ops.aten


def with_own_steps(graph: Graph, env: Environment) -> Graph:
    """New weights would bring new steps, which TensorRT builds into its kernels. So a refittable engine gets none."""
    if env.options.refittable or not any(node.op in FAKE_QUANTIZATIONS for node in graph.nodes):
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
    """By an activation, which fuses into the product before it."""
    x = node.args[0]
    if (low, high) == (LOWEST, HIGHEST):
        return []
    if (low, high) == (0, HIGHEST):
        return [Node(aten.relu.default, (x,), {}, [replace(x)], node.location)]
    return [Node(aten.hardtanh.default, (x, low * step, high * step), {}, [replace(x)], node.location)]
