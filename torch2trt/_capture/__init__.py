"""Capture: from a module and samples to a functional ATen graph. It imports no TensorRT.

The model runs in eager (`rehearsal`) and on fake tensors (`tracing`), once for each path (`branches`). Then `checks`
asks eager what a trace cannot see, with the help of `hidden_state`. `isolation` keeps the caller from harm.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field, replace
from typing import Any, Sequence

import torch

from .._base.errors import Location, Problem
from .._ir.custom_calls import CustomCall
from .._ir.empty_calls import EmptyCalls
from .._ir.graph import Graph, Value
from .._ir.ports import Input
from .._ir.signature import is_dense
from .._ir.sizes import Condition, Size
from .._ir.structure import Structure
from .branches.exploration import trace
from .checks.earlier_calls import dependence_on_earlier_calls
from .checks.empties import EmptySearch
from .checks.identities import dependence_on_autograd, dependence_on_identity
from .checks.interpreters import difference_from_torchs_interpreter
from .checks.layouts import dependence_on_layout
from .checks.other_paths import problem_on_other_paths, state_in_shortcuts
from .checks.replay import difference_from_eager, run_graph
from .isolation.model_code import STATE_ADVICE
from .rehearsal.runs import Run, isolated
from .rehearsal.with_state import RehearsalWithState
from .state.slots import NotCarried, Slot
from .tracing.guards import settle, settle_counts
from .tracing.recorder import WRITE_ADVICE
from .tracing.self_check import check_torch
from .tracing.symbols import Symbols

__all__ = ["Capture", "Run", "capture", "run_graph", "state_of"]


@dataclass
class Capture:
    """With problems, the graph holds what capture reached, so that later stages can add theirs to the same error."""

    graph: Graph
    output_structure: Structure | None
    symbols: Symbols
    custom_calls: list[CustomCall]
    conditions: list[Condition]
    problems: list[Problem]
    written_inputs: list[int]  # their new values are the graph's last outputs
    count_conditions: list[tuple[Size, Location]]
    runs: list[Run]
    empty_calls: EmptyCalls | None = None
    needs_dense: str = ""  # why the graph holds only for dense inputs
    needs_distinct: str = ""  # why it holds only if no tensor is given twice
    needs_detached: str = ""  # why it holds only for inputs that require no gradient
    follows_values_at: Location | None = None  # a branch or a number that ONNX's exporter would freeze
    state: Sequence[Slot] = ()  # the graph's last inputs, all of which are written
    aliases: dict[str, dict[str, Any]] = field(default_factory=dict)  # as in a `Signature`
    reordered: Graph | None = None  # as 1.0.0 traced its float arithmetic on sizes, to know its calibrations

    def part(self, values: Sequence[Value]) -> Capture:
        """Of a model that returns a list of these values, and computes no more."""
        axes = set().union(*(n.axes for x in self.graph.inputs for n in x.shape if isinstance(n, Size)))
        return replace(
            self,
            graph=self.graph.pruned(values),
            output_structure=Structure(["list", [["tensor", number] for number in range(len(values))]]),
            conditions=[condition for condition in self.conditions if condition.test.axes <= axes],
            written_inputs=[],
            aliases={},
        )


def capture(
    model: Any,
    structure: Structure,
    samples: Sequence[torch.Tensor],
    inputs: Sequence[Input],
    may_be_zero: Sequence[str] = (),
    follows_python: bool = True,
) -> Capture:
    """`may_be_zero` names the axes on which a call may be empty.

    Unless it `follows_python`, `min` and a slice that clamps are branches on sizes, and `len` freezes one.
    TorchScript's own interpreter then runs any script, and torch unrolls recurrent layers, all as in version 1.0.0.

    A model that is refused for the tensors which it keeps is captured again, with those as further inputs.
    """

    def with_state(state: Sequence[Slot]) -> tuple[Capture, list[Slot]]:
        with isolated():
            values = [*samples, *(slot.sample(samples[0].device) for slot in state)]
        ports = [*inputs, *(slot.port for slot in state)]
        return _capture(model, structure, values, ports, may_be_zero, follows_python, state)

    captured, further = with_state(())
    while further and any(captured.state or one.advice in (STATE_ADVICE, WRITE_ADVICE) for one in captured.problems):
        try:
            captured, further = with_state([*captured.state, *further])
        except NotCarried as stop:
            return replace(captured, problems=[stop.problem])
    return captured


def state_of(model: Any, structure: Structure, samples: Sequence[torch.Tensor]) -> Sequence[Slot]:
    """What a conversion on these samples would carry."""
    ports = [Input(f"input_{number}", x.dtype, *[tuple(x.shape)] * 3) for number, x in enumerate(samples)]
    return capture(model, structure, samples, ports).state


def _capture(
    model: Any,
    structure: Structure,
    samples: Sequence[torch.Tensor],
    inputs: Sequence[Input],
    may_be_zero: Sequence[str],
    follows_python: bool,
    state: Sequence[Slot],
) -> tuple[Capture, list[Slot]]:
    """Also gives the state that the trace has met beside `state`."""
    with isolated():
        check_torch()
        rehearsal = RehearsalWithState(model, structure, state)
        if not follows_python:
            rehearsal.sandbox.around = contextlib.nullcontext
        runs = rehearsal.rehearse(samples, inputs)
        tracer = trace(rehearsal, runs, inputs, follows_python)
        graph, symbols, outputs, written = tracer.graph, tracer.symbols, tracer.output_structure, tracer.written_inputs
        conditions, problems = settle(symbols, [run.lengths for run in runs])
        on_counts, count_problems = settle_counts(symbols, runs[0].lengths)
        problems += [*count_problems, *tracer.recorder.problems, *rehearsal.ledger.shared_writes()]
        captured = Capture(graph, outputs, symbols, tracer.calls, conditions, problems, written, on_counts, runs)
        captured.follows_values_at = tracer.follows_values_at
        if not problems and not any(node.is_random for node in graph.nodes):
            mismatch = dependence_on_earlier_calls(rehearsal, runs)
            if not mismatch and (layout := dependence_on_layout(rehearsal, runs[1])):
                # The trace is of dense inputs. If the samples are too, each call can be held to that.
                captured.needs_dense = f"{layout.what[:-1]} {layout.location.with_source()}"
                mismatch = None if all(map(is_dense, samples)) else layout
            mismatch = mismatch or next(filter(None, (difference_from_eager(graph, tracer, run) for run in runs)), None)
            mismatch = mismatch or problem_on_other_paths(rehearsal, tracer.paths, runs[0], inputs)
            mismatch = mismatch or state_in_shortcuts(rehearsal, tracer, runs[0], inputs)
            mismatch = mismatch or difference_from_torchs_interpreter(rehearsal, runs)
            captured.problems = [mismatch] if mismatch else []
            if not mismatch:  # a call already fails if an input that is written shares its memory
                ports = {n: port for n, port in enumerate(inputs[: len(inputs) - len(state)]) if n not in written}
                captured.needs_distinct = dependence_on_identity(rehearsal, runs[1], ports, len(tracer.paths) > 1)
                captured.needs_detached = dependence_on_autograd(rehearsal, runs[1], len(tracer.paths) > 1)
        if may_be_zero and not captured.problems:
            search = EmptySearch(rehearsal, graph, outputs, conditions, inputs, samples)
            captured.empty_calls, captured.problems = search.run(may_be_zero)
    # Later stages need no results, and a segmenter's can outweigh its weights.
    bare = [Run(run.label, run.inputs, run.lengths, steps=run.steps, is_sample=run.is_sample) for run in runs]
    for run in runs:  # tracers refer to each other, and so keep these until the next garbage collection
        run.results, run.inputs_after = [], []
    ledger = rehearsal.ledger
    return replace(captured, runs=bare, state=state, aliases=ledger.aliases()), ledger.further_slots()
