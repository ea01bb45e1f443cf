"""Finds the recurrent layers and cells that remember for so long that half precision's roundings add up.

A gate of 0.9999 rounds to 1, and a state stands still once its steps are too small. A short sample shows neither.
"""

from __future__ import annotations

import math
import operator
from typing import Any, Mapping, Sequence

import torch
from torch.overrides import TorchFunctionMode

from .._base.trees import map_leaves
from .._capture import Capture, run_graph
from .._ir.graph import Graph, Node, Value
from .._ir.limits import peak
from .._ir.recurrent import RECURRENCE, step_by_step
from .._numerics import Rounding
from .._numerics.eager import unless_eager_rejects
from .._numerics.full_float32 import full_float32
from .._numerics.simulation import varied_runs
from . import ops
from .extents import Extent

_MOST_STEPS = 4096  # twice as many equal steps as half can add up
_MOST_SEQUENCES = 4
_WEIGHINGS = ("mul", "lerp", "addcmul")
# Each step may round by 2**-11. Under some steps that is as in any layer, and under many it stays within 3%.
_SOME_STEPS, _MANY_STEPS = 8, 60
_NEAR_ONE = 0.99  # above it, half rounds what a gate lets go of by over 2%


class _InHalf(TorchFunctionMode):
    """Rounds every result, as a loop's layers may. Older versions of torch cannot compute in half on the CPU."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        return _rounded(result) if isinstance(result, torch.Tensor) else result


def drifting(graph: Graph, captured: Capture) -> frozenset[int]:
    """Their origins. Each is given the sample's steps over and over, up to its greatest length or from call to call."""
    loops = [node for node in graph.nodes if node.op is RECURRENCE and node.is_half]
    if not loops:
        return frozenset()
    found: set[int] = set()
    ages = _ages(graph, captured)

    def after(node: Node, args: Any, results: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if node in loops and node.origin not in found and args[0].numel():
            greatest = captured.symbols.ranges.extremes(node.args[0].shape[0])[1]
            steps = min(max(greatest, *(ages.get(x, 0) for x in node.args[1])), _MOST_STEPS)
            if _drifts(int(steps), *args):
                found.add(node.origin)
        return results

    run, needed = varied_runs(captured)[0], graph.pruned([node.outputs[0] for node in loops])
    with unless_eager_rejects(), full_float32():
        run_graph(needed, run.inputs, run.lengths, captured.custom_calls, after)
    return frozenset(found)


def long_memories(graph: Graph, captured: Capture, seen: Mapping[Value, Extent]) -> frozenset[int]:
    """The origins of the half gates that weigh a value time and again, as a cell's do, and of what they weigh."""
    ages = _ages(graph, captured)
    spans: dict[Value, float] = {}  # the greatest age of what each value is weighed into
    found: set[int] = set()
    for node in filter(ops.passes_on, reversed(graph.nodes)):
        y, weighs = node.outputs[0], node.op_name in _WEIGHINGS
        span = max(ages.get(y, 0) if weighs else 0, *(spans.get(part, 0) for part in node.outputs))
        spans.update({x: max(span, spans.get(x, 0)) for x in node.inputs})
        is_gate = node.op_name in ops.SWITCHES
        is_near_one = is_gate and span >= _SOME_STEPS and seen[y].high > _NEAR_ONE
        if node.precision == torch.float16 and (is_near_one or (span >= _MANY_STEPS and (is_gate or weighs))):
            found.add(node.origin)
    return frozenset(found)


def _ages(graph: Graph, captured: Capture) -> dict[Value, float]:
    """How often each value has been weighed. There is no bound for the state, nor for what a caller may pass back."""
    count = min(len(captured.state), len(captured.written_inputs))
    ages = dict.fromkeys([*graph.inputs[::-1][:count], *_passed_back(graph)], math.inf)
    for node in graph.nodes:
        if age := max((ages.get(x, 0) for x in _carried_by(node)), default=0) + (node.op_name in _WEIGHINGS):
            ages.update(dict.fromkeys(node.outputs, age))
    return ages


def _passed_back(graph: Graph) -> list[Value]:
    """The inputs that live on in a result, with no product between."""
    kept = set(graph.outputs)
    for node in reversed(graph.nodes):
        kept.update(() if kept.isdisjoint(node.outputs) else _carried_by(node))
    return [x for x in graph.inputs if x in kept and x.dtype.is_floating_point]


def _carried_by(node: Node) -> Sequence[Value]:
    if node.op is RECURRENCE:
        return list(node.args[1])
    return ops.data_of(node) if ops.passes_on(node) else []


def _drifts(steps: int, terms: torch.Tensor, states: list[torch.Tensor], mask: Any, *settings: Any) -> bool:
    """The mask is left out, since any sequence may be as long as the batch."""
    repeated = terms[:, :, :_MOST_SEQUENCES][torch.arange(steps, device=terms.device) % len(terms)]
    args: Any = repeated, [state[:, :_MOST_SEQUENCES] for state in states], None, *settings
    exact = step_by_step(*map_leaves(torch.Tensor, torch.Tensor.float, args))
    args = map_leaves(torch.Tensor, _rounded, args)
    with _InHalf():
        in_half = step_by_step(*args)
    bounds = [Rounding("half").large * peak(want) for want in exact]
    errors = [peak(got - want) for got, want in zip(in_half, exact)]
    if terms.dtype == torch.float16 and any(map(operator.gt, errors, bounds)):
        bounds = [max(bound, 2 * peak(got - want)) for bound, got, want in zip(bounds, _as_in_eager(*args), exact)]
    return any(map(operator.gt, errors, bounds))


def _as_in_eager(terms: torch.Tensor, states: list[torch.Tensor], *settings: Any) -> list[torch.Tensor]:
    """Its half kernels round the states, and not the gates."""
    outputs = []
    for given in terms.split(1):
        output, *states = map(_rounded, step_by_step(given, states, *settings))
        outputs.append(output)
    return [torch.cat(outputs), *states]


def _rounded(x: torch.Tensor) -> torch.Tensor:
    return x.half().float()
