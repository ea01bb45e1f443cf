"""Finds the inputs through which an engine can go wrong. The others need no check."""

from __future__ import annotations

from typing import Collection, Mapping, Sequence

import torch

from .._ir.graph import Value
from .._ir.limits import Limit
from . import Step


def needed_limits(
    steps: Sequence[Step], trusting: Collection[int], inputs: Sequence[Value], limits: Mapping[int, Limit]
) -> dict[int, Limit]:
    """`trusting` has the origins of the nodes whose layers are right only for finite values."""
    read: set[Value] = set()
    for step in reversed(steps):
        if step.is_rounded or step.origin in trusting or not read.isdisjoint(step.outputs):
            read.update(x for x in (*step.operands, *step.uncast) if _carries_magnitude(x, step))
    return {number: limit for number, limit in limits.items() if inputs[number] in read or limit.is_for_float64}


def _carries_magnitude(x: Value, step: Step) -> bool:
    """A comparison or an argmax is exact for any value, and passes none on."""
    gives_floats = any(y.dtype.is_floating_point for y in step.outputs)
    is_cast = step.op is torch.ops.aten._to_copy.default
    return x.dtype != torch.bool and (gives_floats or not x.dtype.is_floating_point or step.is_rounded or is_cast)
