"""Capture: from a module and samples to a functional ATen graph. It imports no TensorRT."""

from __future__ import annotations

import threading
from dataclasses import dataclass, replace
from typing import Any, ContextManager, Sequence

import torch

from .._base.errors import ConversionError, Location, Problem
from .._ir.custom_calls import CustomCall
from .._ir.empty_calls import EmptyCalls
from .._ir.graph import Graph, Value
from .._ir.signature import Input, axis_lengths, is_dense
from .._ir.sizes import Condition, Size
from .._ir.structure import Structure
from .checks.batches import why_batch_is_fixed
from .checks.empties import EmptySearch
from .checks.layouts import dependence_on_layout
from .checks.races import has_race
from .checks.replay import agree, difference_from_eager, run_graph
from .hidden_state.search import dependence_on_history
from .inputs import fresh_values
from .isolation.sandbox import STATE_ADVICE, Sandbox
from .locations import Locator
from .patching import patched
from .rehearsal.interception import Interceptor
from .rehearsal.runs import Rehearsal, Run, isolated
from .tracing.functional import without_writes
from .tracing.guards import settle, settle_counts
from .tracing.self_check import check_torch
from .tracing.symbols import Symbols
from .tracing.tracer import Tracer

__all__ = [
    "Capture",
    "Run",
    "Sandbox",
    "capture",
    "dependence_on_history",
    "has_race",
    "run_graph",
    "why_batch_is_fixed",
]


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
    sandbox: Sandbox  # for later runs of the model
    empty_calls: EmptyCalls | None = None
    needs_dense: str = ""  # why the graph holds only for dense inputs

    def part(self, values: Sequence[Value]) -> Capture:
        """Of a model that returns a list of these values, and computes no more."""
        axes = {
            axis for x in self.graph.inputs for length in x.shape if isinstance(length, Size) for axis in length.axes
        }
        return replace(
            self,
            graph=self.graph.pruned(values),
            output_structure=Structure(["list", [["tensor", number] for number in range(len(values))]]),
            conditions=[condition for condition in self.conditions if condition.test.axes <= axes],
            written_inputs=[],
        )


def capture(
    model: Any,
    structure: Structure,
    samples: Sequence[torch.Tensor],
    inputs: Sequence[Input],
    may_be_zero: Sequence[str] = (),
) -> Capture:
    with isolated():
        check_torch()
        locator, interceptor = Locator(model), Interceptor(model)
        rehearsal = Rehearsal(model, structure, locator, interceptor)
        runs = _rehearse(rehearsal, samples, inputs)
        tracer = Tracer(locator, runs)
        tracer.trace(rehearsal.sandbox, structure, inputs, interceptor)
        if tracer.hashed_a_size and hasattr(torch.compiler, "is_compiling"):
            # Hugging Face's models cache by shape, unless they are told that they are being traced.
            tracer = Tracer(locator, runs)
            with _as_if_compiling():
                tracer.trace(rehearsal.sandbox, structure, inputs, interceptor)
        written = tracer.recorder.written_inputs
        graph = without_writes(tracer.recorder.graph, tracer.symbols, tracer.calls, written)
        conditions, problems = settle(tracer.symbols, [run.lengths for run in runs])
        on_counts, count_problems = settle_counts(tracer.symbols, runs[0].lengths)
        problems += [*count_problems, *tracer.recorder.problems]
        needs_dense = ""
        if not problems and not any(node.is_random for node in graph.nodes):
            mismatches = (difference_from_eager(graph, tracer, run) for run in runs)
            mismatch = _dependence_on_earlier_calls(rehearsal, runs)
            if not mismatch and (layout := dependence_on_layout(rehearsal, runs[1])):
                # The trace is of dense inputs. If the samples are too, each call can be held to that.
                needs_dense = f"{layout.what[:-1]} {layout.location.with_source()}"
                mismatch = None if all(map(is_dense, samples)) else layout
            mismatch = mismatch or next(filter(None, mismatches), None)
            problems = [mismatch] if mismatch else []
        outputs, empty_calls = tracer.output_structure, None
        if may_be_zero and not problems:
            empty_calls, problems = EmptySearch(rehearsal, graph, outputs, conditions, inputs, samples).run(may_be_zero)
    return Capture(
        graph,
        outputs,
        tracer.symbols,
        tracer.calls,
        conditions,
        problems,
        written,
        on_counts,
        runs,
        rehearsal.sandbox,
        empty_calls,
        needs_dense,
    )


def _as_if_compiling() -> ContextManager[None]:
    is_compiling, thread = torch.compiler.is_compiling, threading.get_ident()
    return patched([(torch.compiler, "is_compiling", lambda: threading.get_ident() == thread or is_compiling())])


def _dependence_on_earlier_calls(rehearsal: Rehearsal, runs: list[Run]) -> Problem | None:
    if not rehearsal.has_left_marks:
        return None
    by_shape = (_memory_of_shape(rehearsal, runs[1], run) for run in runs[2:])
    return dependence_on_history(rehearsal.sandbox, rehearsal.call, runs[0].inputs) or next(
        filter(None, by_shape), None
    )


def _memory_of_shape(rehearsal: Rehearsal, first: Run, run: Run) -> Problem | None:
    """A cache that the first call fills must not change what a call at other shapes gives."""
    earlier, later = (Run(one.label, one.inputs, one.lengths) for one in (first, run))
    try:
        rehearsal.perform(earlier, later)
    except ConversionError:
        return None  # eager gives no result
    if later.structure == run.structure and all(map(agree, later.results, run.results)):
        return None
    detour = next((step[1] for step, other in zip(run.steps, later.steps) if step != other), Location())
    what = f"The result at {run.label} depends on the shapes of an earlier call, and an engine keeps no state."
    return Problem(what, detour, STATE_ADVICE)


def _rehearse(rehearsal: Rehearsal, samples: Sequence[torch.Tensor], inputs: Sequence[Input]) -> list[Run]:
    def fresh_run(label: str, shapes: Sequence[Sequence[int]]) -> Run:
        return Run(label, fresh_values(samples, shapes), axis_lengths(inputs, shapes))

    sample_shapes = [tuple(sample.shape) for sample in samples]
    runs = [
        Run(
            "the sample inputs",
            [sample.detach() for sample in samples],
            axis_lengths(inputs, sample_shapes),
            is_sample=True,
        ),
        fresh_run("a second call with random values", sample_shapes),
    ]
    rehearsal.perform(*runs)
    smallest, usual, greatest = ([getattr(port, f"{end}_shape") for port in inputs] for end in ("min", "opt", "max"))
    others = {"min_shapes": smallest, "opt_shapes": usual}
    others = {label: shapes for label, shapes in others.items() if shapes != sample_shapes}
    # The greatest shapes are costly, and the trace covers them, except for what a user's converter stands for.
    if smallest != greatest and (runs[0].custom_calls or not others):
        others["max_shapes"] = greatest
    for label, shapes in others.items():
        runs.append(fresh_run(label, shapes))
        rehearsal.perform(runs[-1])
    return runs
