"""Finds the recurrent layers that remember for so long that half precision's roundings add up.

A gate of 0.9999 rounds to 1, and a state stands still once its steps are too small. A short sample shows neither.
"""

from __future__ import annotations

from typing import Any, Sequence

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

_MOST_STEPS = 4096  # twice as many equal steps as half can add up
_MOST_SEQUENCES = 4


class _InHalf(TorchFunctionMode):
    """Rounds every result, as a loop's layers may. Older versions of torch cannot compute in half on the CPU."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        return _rounded(result) if isinstance(result, torch.Tensor) else result


def drifting(graph: Graph, captured: Capture) -> frozenset[int]:
    """Their origins. Each is given the sample's steps over and over, up to its greatest length."""
    loops = [node for node in graph.nodes if node.op is RECURRENCE and node.precision == torch.float16]
    if not loops:
        return frozenset()
    found: set[int] = set()

    def after(node: Node, args: Any, results: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if node in loops and node.origin not in found and args[0].numel():
            greatest = captured.symbols.ranges.extremes(node.args[0].shape[0])[1]
            if _drifts(min(greatest, _MOST_STEPS), *args):
                found.add(node.origin)
        return results

    run, needed = varied_runs(captured)[0], graph.pruned([node.outputs[0] for node in loops])
    with unless_eager_rejects(), full_float32():
        run_graph(needed, run.inputs, run.lengths, captured.custom_calls, after)
    return frozenset(found)


def gates_of_the_state(graph: Graph, count: int) -> frozenset[int]:
    """The origins of the half sigmoids that weigh the last `count` inputs, as a cell's do. Calls have no bound."""
    remembered = set(graph.inputs[::-1][:count])
    for node in filter(ops.passes_on, graph.nodes):
        remembered.update(() if remembered.isdisjoint(node.inputs) else node.outputs)
    weights: set[Value] = set()
    found: set[int] = set()
    for node in filter(ops.passes_on, reversed(graph.nodes)):
        is_weight = not weights.isdisjoint(node.outputs)
        if is_weight and node.op_name == "sigmoid":
            found.update([node.origin] if node.precision == torch.float16 else [])
        elif is_weight or (node.op_name in ("mul", "lerp", "addcmul") and not remembered.isdisjoint(node.inputs)):
            weights.update(x for x in node.inputs if x not in remembered)
    return frozenset(found)


def _drifts(steps: int, terms: torch.Tensor, states: list[torch.Tensor], mask: Any, *settings: Any) -> bool:
    """The mask is left out, since any sequence may be as long as the batch."""
    repeated = terms[:, :, :_MOST_SEQUENCES][torch.arange(steps, device=terms.device) % len(terms)]
    args: Any = repeated, [state[:, :_MOST_SEQUENCES] for state in states], None, *settings
    exact, args = step_by_step(*args), map_leaves(torch.Tensor, _rounded, args)
    with _InHalf():
        in_half = step_by_step(*args)
    return any(peak(got - want) > Rounding("half").large * peak(want) for got, want in zip(in_half, exact))


def _rounded(x: torch.Tensor) -> torch.Tensor:
    return x.half().float()
