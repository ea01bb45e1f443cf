"""Recognises an overflow in half precision, and finds the submodules that must stay in float32."""

from __future__ import annotations

from typing import Collection, Mapping, Sequence

import torch

from ..._ir.graph import Graph, Value
from ..._ir.quantization import QUANTIZED
from ..._ir.registry import Precision, find_converter
from ..._lower import Step
from ..._numerics import Finding

HALF_MAX, HALF_TINY = torch.finfo(torch.float16).max, torch.finfo(torch.float16).tiny
_LIMIT = 0.9 * HALF_MAX  # the engine's values are not quite eager's


def has_overflowed(finding: Finding, largest: float) -> bool:
    """Of an op in half precision that is wrong. `largest` is among its operands and eager's result."""
    got, want = finding.got, finding.want
    if got.shape != want.shape:
        return False
    return largest > HALF_MAX or bool((want.isfinite() & ~got.isfinite()).any())


def submodules_to_keep(
    graph: Graph, steps: Sequence[Step], peaks: Mapping[Value, float], culprits: Sequence[Step], kept: Collection[str]
) -> list[str]:
    """Names for `keep_float32`, with which no step takes or gives a large value in half precision."""
    by_origin = {node.origin: max(peaks[y] for y in node.outputs) for node in graph.nodes}
    makers = {y: step for step in steps for y in step.outputs}

    def is_large(x: Value) -> bool:
        """A value that a rewrite made is taken to be as large as the result of the op that it is part of."""
        if x not in peaks and makers[x].op is QUANTIZED:  # several products may share it
            return any(map(is_large, makers[x].operands))
        return (peaks[x] if x in peaks else by_origin.get(makers[x].origin, 0.0)) > _LIMIT

    def holds_a_large_value(step: Step) -> bool:
        return any(map(is_large, (*step.operands, *step.outputs)))

    # An overflow inside an op, as in attention's scores, shows in no value. The op's other uses are as suspect.
    suspects = () if any(map(holds_a_large_value, culprits)) else {step.op for step in culprits}
    names = set(kept)
    widened: set[Value] = set()
    for step in steps:
        is_widened = _follows_operands(step) and not widened.isdisjoint(step.operands)
        is_at_risk = step.is_rounded and (holds_a_large_value(step) or step.op in suspects)
        if is_at_risk and not is_widened:
            names.add(_nearest_submodule(step, makers))
        if is_at_risk or (step.is_rounded and (is_widened or _is_within(step.location.submodule, names))):
            widened.update(y for y in step.outputs if y.dtype.is_floating_point)
    order = {name: place for place, name in enumerate(dict.fromkeys(step.location.submodule for step in steps))}
    outermost = (name for name in names if not _is_within(name, names - {name}))
    return sorted(outermost, key=lambda name: (order.get(name, -1), name))


def _follows_operands(step: Step) -> bool:
    converter = find_converter(step.op)
    return converter is not None and converter.precision is Precision.OPERANDS


def _nearest_submodule(step: Step, makers: Mapping[Value, Step]) -> str:
    """For arithmetic in the model's own `forward`, it is enough that an operand arrives in float32."""
    while not step.location.submodule and _follows_operands(step):
        sources = [makers[x] for x in step.operands if x in makers and x.dtype.is_floating_point]
        if not sources:
            break
        step = sources[0]
    return step.location.submodule


def _is_within(submodule: str, names: Collection[str]) -> bool:
    return any(not name or f"{submodule}.".startswith(f"{name}.") for name in names)
