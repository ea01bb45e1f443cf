"""Chooses what goes to inner engines, among the steps for which TensorRT 8 would need an algorithm selector."""

from __future__ import annotations

from typing import Any, Collection, Iterable, List, Sequence

import torch

from .. import _trt
from .._ir.graph import Graph, Node
from .._ir.registry import Precision, precision_of
from .._lower import Step
from .._rewrite.islands import in_parts
from .._rewrite.padded.ops import SUPPRESS
from .._trt import weak_typing

Group = List[Step]

MOST_BY_CHOICE = 4  # each island is a build of its own


def wanted_at_once(network: Any, steps: Sequence[Step], movable: Collection[int]) -> set[int]:
    """All the groups, if a few islands would end the selector and lose nothing in half. Else those from NMS on."""
    groups = _groups(network, steps)
    everything = _origins(groups)
    is_free = not any(_is_slower_in_an_island(step) for group in groups for step in group)
    # A cast from or to uint8 at the network's edge is in no step, and needs the selector whatever moves.
    in_steps = {index for step in steps for index in step.layers}
    is_free = is_free and all(starting <= in_steps for starting, _ in weak_typing.float32_groups(network))
    if is_free and everything.issubset(movable) and _islands(steps, everything, movable) <= MOST_BY_CHOICE:
        return everything
    first = next((place for place, step in enumerate(steps) if step.op is SUPPRESS), len(steps))
    late = _origins([steps[first:]])
    return _origins(group for group in groups if (own := _origins([group])) & late and own.issubset(movable))


def wanted_after(network: Any, steps: Sequence[Step], blamed: Sequence[Step]) -> set[int]:
    """The groups that a build has failed for, and those like them, as in a model's other blocks. If in doubt, all."""
    groups = _groups(network, steps)
    loops = {index for index, layer in enumerate(_trt.layers_of(network)) if _trt.layer_type(layer) == "LOOP_OUTPUT"}
    origins = _origins([blamed or [step for step in steps if not loops.isdisjoint(step.layers)]])
    kinds = [{step.op for step in group} for group in groups if _origins([group]) & origins]
    return _origins(group for group in groups if {step.op for step in group} in kinds or not kinds)


def _groups(network: Any, steps: Sequence[Step]) -> list[Group]:
    """The casts and reshapes around a convolution or a plugin do not put it in one."""
    return [
        [step for step in steps if not (starting if _is_product(step) else touched).isdisjoint(step.layers)]
        for starting, touched in weak_typing.float32_groups(network)
    ]


def _islands(steps: Sequence[Step], wanted: Collection[int], movable: Collection[int]) -> int:
    """How many there would be. Lowering has emptied the nodes themselves."""
    nodes = [
        Node(s.op, (s.operands, s.uncast), {}, s.outputs, s.location, torch.float16 if s.is_rounded else None)
        for s in steps
    ]
    return len(in_parts(Graph([], nodes), wanted, movable)) // 2


def _origins(groups: Iterable[Sequence[Step]]) -> set[int]:
    return {step.origin for group in groups for step in group}


def _is_slower_in_an_island(step: Step) -> bool:
    """A half product loses its speed there, and a half tensor is rounded by arithmetic."""
    has_half = any(x.dtype == torch.float16 for x in (*step.operands, *step.uncast, *step.outputs))
    return has_half or (step.is_rounded and _is_product(step))


def _is_product(step: Step) -> bool:
    return precision_of(step.op) is Precision.HALF
