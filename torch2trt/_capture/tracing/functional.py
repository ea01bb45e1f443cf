"""Turns writes in place into ops that return new tensors, with torch's own functionalization."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch._dispatch.python import enable_python_dispatcher

from ..._base.errors import Location
from ..._ir.custom_calls import CustomCall
from ..._ir.graph import Graph, Node, call_op
from .recorder import Recorder
from .symbols import Symbols


def without_writes(graph: Graph, symbols: Symbols, calls: Sequence[CustomCall], written_inputs: Sequence[int]) -> Graph:
    """The last values of the written inputs become more outputs."""
    if not any(node.op._schema.is_mutable for node in graph.nodes):
        return graph.pruned()
    location = Location()
    recorder = Recorder(symbols, lambda: location, calls)
    sources = [*graph.inputs, *graph.constants()]

    def call(node: Node, args: Any, kwargs: Any) -> list[torch.Tensor]:
        nonlocal location
        location = node.location
        symbols.next_count = node.outputs[0].shape[0] if node.count_made else None
        first = len(recorder.graph.nodes)
        results = call_op(node, args, kwargs)
        for made in recorder.graph.nodes[first:]:
            made.may_be_tf32 = node.may_be_tf32  # the model may have had other settings at that line
        return results

    def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
        copies = {sources[number]: tensors[number].clone() for number in written_inputs}
        return [*graph.run({**dict(zip(sources, tensors)), **copies}, call, symbols.number), *copies.values()]

    fakes = [recorder.stand_in(value) for value in sources]
    # The same ops ask what they asked the first time, so their guards are already known.
    with symbols.questions_set_aside(), recorder.recording(), enable_python_dispatcher():
        outputs = torch.func.functionalize(run)(*fakes)
    return Graph(graph.inputs, recorder.graph.nodes, [recorder.value_of(tensor) for tensor in outputs]).pruned()
