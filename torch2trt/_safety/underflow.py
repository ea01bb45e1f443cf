"""Finds the layers whose values are too small for half precision, where that shows in the results.

Small inputs drown in an ordinary network's biases. A model that is invariant to scale, as by `F.normalize` or an
argmax, makes them large again, so the graph is also tried on inputs far smaller than its sample.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Collection

import torch

from .._base.trees import leaves
from .._capture import Capture
from .._ir.graph import Graph, Node, Value
from .._ir.limits import peak
from .._numerics import Rounding, is_product
from .._numerics.simulation import Simulation, varied_run
from . import ops

_SCALES = (1, 2.0**-12, 2.0**-24, 2.0**-40)  # the last is as small as the eps of F.normalize
_HALF = Rounding("half")
_NEARLY_TINY = 16 * _HALF.smallest  # most of a tensor's values are well below its largest


def underflowing(graph: Graph, captured: Capture) -> set[Node]:
    if not (in_half := {node for node in graph.nodes if node.precision == torch.float16}):
        return set()
    weights = {id(x.constant) for x in graph.constants()}  # a small one is already kept from half precision

    def underflowed(x: torch.Tensor) -> torch.Tensor:
        """Other values stay exact, so that a model which amplifies their rounding is not taken to underflow."""
        x = x.float() if x.dtype == torch.float16 else x
        if not x.is_floating_point() or id(x) in weights:
            return x
        return torch.where(x.abs() < _HALF.smallest, x.half().float(), x)

    run, found = varied_run(captured), set()
    held: dict[Value, torch.Tensor] = {}
    usual: dict[Value, float] = {}  # an error is harmless beside a result's usual values, but not beside a score's
    for scale in _SCALES[:1] if any(map(ops.is_opaque, graph.nodes)) or _is_untrained(captured.graph) else _SCALES:
        inputs = [x * scale if x.is_floating_point() else x for x in run.inputs]
        trial = Simulation(replace(captured, graph=graph), replace(run, inputs=inputs), held)
        usual = usual or {y: peak(want) for y, want in zip(trial.watched, trial.exact) if y in graph.outputs}
        for y, got, want in zip(trial.watched, trial.rounded_in(in_half - found, underflowed), trial.exact):
            allowed = _HALF.least * max(peak(want), usual.get(y, 0.0))
            if not torch.allclose(got, want, rtol=0, atol=allowed, equal_nan=True):
                found |= _with_tiny_values(trial, in_half)
                break
    return found


def _is_untrained(graph: Graph) -> bool:
    """Libraries start biases at 0, so a network with layer norms is invariant to scale only until it is trained."""
    products = (node for node in graph.nodes if is_product(node))
    biases = (node.args[2 if ops.name_of(node) == "convolution" else 0] for node in products)
    return any(x and x.is_learned and x.constant is not None and not x.constant.any() for x in biases)


def _with_tiny_values(trial: Simulation, nodes: Collection[Node]) -> set[Node]:
    found = set()

    def note(node: Node, args: Any, y: torch.Tensor) -> torch.Tensor:
        if node in nodes and any(0 < peak(x) < _NEARLY_TINY for x in leaves(torch.Tensor, (args, y))):
            found.add(node)
        return y

    trial.results(note)
    return found
