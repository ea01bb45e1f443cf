"""Finds the layers whose values are too small for half precision, where that shows in the results.

Small inputs drown in an ordinary network's biases. A model that is invariant to scale, as by `F.normalize` or an
argmax, makes them large again, so the graph is also tried on inputs far smaller than its sample. So does a gain that
is an input too, and grows as the signal fades.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Collection, Iterator, Sequence

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .._base.trees import leaves
from .._capture import Capture
from .._ir.graph import Graph, Node, Value
from .._ir.limits import peak
from .._numerics import Rounding
from .._numerics.eager import unless_eager_rejects
from .._numerics.full_float32 import full_float32
from .._numerics.simulation import Simulation, varied_runs
from . import ops

_SCALES: tuple[float, ...] = (1, 2.0**-12, 2.0**-24, 2.0**-40)  # the last is as small as the eps of F.normalize
_HALF = Rounding("half")
_HALF_MAX = torch.finfo(torch.float16).max
_NEARLY_TINY = 16 * _HALF.smallest  # most of a tensor's values are well below its largest


def underflowing(graph: Graph, captured: Capture, unscaled: Graph | None = None) -> list[Node]:
    """In a scaled graph, the new weights may leave half's range too, and any harm counts against every node."""
    in_half = {node for node in graph.nodes if node.precision == torch.float16}
    in_half.update(node for node in graph.nodes if unscaled and node.outputs[0].dtype == torch.float16)
    # An op that we do not know may not survive values far from the sample's.
    is_scalable = any(x.dtype.is_floating_point for x in graph.inputs) and not any(map(ops.is_opaque, graph.nodes))
    scales = _SCALES if is_scalable else _SCALES[:1]
    if unscaled:  # harm at the others would have shown in that graph, where it is not half in eager too
        scales = scales[: 3 if any(node.outputs[0].dtype == torch.float16 for node in graph.nodes) else 2]
    run, weights = varied_runs(captured)[0], {id(x.constant) for x in (unscaled or graph).constants()}
    new_weights = {id(x.constant) for x in graph.constants()} - weights
    found: list[Node] = []
    held: dict[Value, torch.Tensor] = {}
    usual: dict[Value, float] = {}  # an error is harmless beside a result's usual values, but not beside a score's

    def underflowed(x: torch.Tensor) -> torch.Tensor:
        """Other values stay exact, so that a model which amplifies their rounding is not taken to underflow."""
        with torch._C.DisableTorchFunction(), _disable_current_modes():  # for speed
            if x.dtype != torch.float32 or id(x) in weights:  # a small weight is already kept from half precision
                return x.float() if x.is_floating_point() else x
            is_lost = x.abs() < _HALF.smallest
            is_lost = is_lost | (x.abs() > _HALF_MAX) if id(x) in new_weights else is_lost
            return torch.where(is_lost, x.half().float(), x)

    def is_harmed(y: Value, got: torch.Tensor, want: torch.Tensor) -> bool:
        allowed = _HALF.least * max(peak(want), usual.setdefault(y, peak(want)) if y in graph.outputs else 0.0)
        return not torch.allclose(got.float(), want.float(), rtol=0, atol=allowed, equal_nan=True)

    def note_if_tiny(node: Node, args: Any, y: torch.Tensor) -> torch.Tensor:
        if unscaled or any(0 < peak(x) < _NEARLY_TINY for x in leaves(torch.Tensor, (args, y))):
            found.append(node)
        return y

    # An op may take only half, in a model that is partly so. TF32 would round two runs apart, which looks like harm.
    with unless_eager_rejects(), full_float32():
        for inputs in _faded(graph, in_half, run.inputs, scales) if in_half else ():
            trial = Simulation(replace(captured, graph=graph), replace(run, inputs=inputs), held, by_parts=False)
            if sum(map(is_harmed, trial.watched, trial.with_rounding(in_half, underflowed), trial.exact)):
                trial.results(in_half, note_if_tiny)
                in_half.difference_update(found)
    return found


def _faded(
    graph: Graph, in_half: Collection[Node], inputs: Sequence[torch.Tensor], scales: Sequence[float]
) -> Iterator[list[torch.Tensor]]:
    """Only an input that no half layer reads can be a gain, since the others have limits."""
    read = set(graph.pruned([x for node in in_half for x in node.inputs]).used_values())
    floats = [x for x in graph.inputs if x.dtype.is_floating_point]
    gains = [x for x in floats if x not in read and x.dtype != torch.float16]
    has_gains = 0 < len(gains) < len(floats)
    for scale in scales:
        for growing in ([], gains) if has_gains and scale != 1 else ([],):
            factors = {x: 1 / scale if x in growing else scale for x in floats}
            yield [tensor * factors[x] if x in factors else tensor for x, tensor in zip(graph.inputs, inputs)]
