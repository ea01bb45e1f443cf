"""Holds the paths that the sample does not take to what is asked of the one that it takes.

Eager is steered along each. Its results must be the graph's, and may not depend on earlier calls.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Iterator, Sequence

import torch

from ..._base.errors import Problem
from ..._ir.ports import Input, axis_lengths
from ..._ir.sizes import evaluate
from ..hidden_state.search import dependence_on_history
from ..inputs import fresh_values
from ..numbers import followed
from ..patching import patched
from ..rehearsal.runs import Rehearsal, Run
from ..rehearsal.steering import Steering
from ..rewiring import calls_rewired
from ..tracing.tracer import Tracer
from .earlier_calls import dependence_on_earlier_calls
from .replay import difference_from_eager

_LABEL = "a path that was forced on it"
_UNTRIED = (
    "The model keeps or draws something from call to call, and eager fails when it is made to take one side of this "
    "branch. So that side may depend on earlier calls."
)
_ADVICE = "Convert on a sample that takes that side, or choose with torch.where."


def problem_on_other_paths(
    rehearsal: Rehearsal, tracers: Sequence[Tracer], sample: Run, ports: Sequence[Input]
) -> Problem | None:
    """Of paths that differ only in which round of a loop takes a side, one is tried."""
    for tracer in tracers:
        if tracer.raised and not _fails_alike(rehearsal, tracer, sample, ports):
            return tracer.untraceable(tracer.raised)
    tracers = [tracer for tracer in tracers if not tracer.raised]
    if len(tracers) < 2:
        return None
    paths = {frozenset(one.path.answers): one for one in tracers}.values()
    code = rehearsal.sandbox.python_run() if any(one.path.number_lines for one in paths) else []
    with calls_rewired(code, {real: partial(followed, real) for real in (int, float)}):
        taken: dict[Tracer, tuple[Steering, Run]] = {}
        for tracer in paths:
            for steering, run in _attempts(rehearsal, tracer, sample, ports):
                with patched([(rehearsal, "steered", steering.call)]):
                    if rehearsal.failure(run, Run(run.label, run.inputs, run.lengths)) or not steering.is_obeyed:
                        continue
                difference = difference_from_eager(tracer.graph, tracer, run, steering.before)
                if tracer.path.holds_for(run.lengths):
                    taken[tracer] = steering, run
                    break
            if tracer in taken and difference:
                return _on_earlier_calls(rehearsal, taken[tracer]) or difference
        if not (rehearsal.may_remember or any(one.has_left_marks for one in tracers)):
            return None
        for tracer, way in taken.items():
            # What one path leaves behind may matter only to another.
            writers = {one.changes: taken[one] for one in taken if not one.changes <= tracer.changes}
            alone: list[list[tuple[Steering, Run]]] = [[]] if tracer.changes or not writers else []
            for others in [*alone, *([writer] for writer in writers.values())]:
                if problem := _on_earlier_calls(rehearsal, way, *others):
                    return problem
    tried = {answer for one in taken for answer in one.path.answers}
    untried = (answer for one in tracers for answer in one.path.answers if answer not in tried)
    return next((Problem(_UNTRIED, location, _ADVICE) for location, _ in untried), None)


def state_in_shortcuts(rehearsal: Rehearsal, tracer: Tracer, sample: Run, ports: Sequence[Input]) -> Problem | None:
    """A shortcut at some shapes was traced for the model as it is now. Later calls might go otherwise there."""
    for lengths in tracer.shortcut_lengths:
        inputs = fresh_values(sample.inputs, [[evaluate(length, lengths) for length in port.shape] for port in ports])
        runs = [Run(_LABEL, inputs, lengths) for _ in range(2)]
        if not rehearsal.failure(*runs) and (problem := dependence_on_earlier_calls(rehearsal, runs)):
            return problem
    return None


def _fails_alike(rehearsal: Rehearsal, tracer: Tracer, sample: Run, ports: Sequence[Input]) -> bool:
    """As `torch.cat` does, when every image has been skipped."""
    assert tracer.raised
    line = rehearsal.locator.of_error(tracer.raised).with_source()
    for steering, run in _attempts(rehearsal, tracer, sample, ports):
        with patched([(rehearsal, "steered", steering.call)]):
            if line in (rehearsal.failure(run) or ""):
                return True
    return False


def _on_earlier_calls(rehearsal: Rehearsal, way: tuple[Steering, Run], *others: tuple[Steering, Run]) -> Problem | None:
    """Each call along the first way is followed by one along the others."""

    def steered(steering: Steering, inputs: list[torch.Tensor]) -> Any:
        with patched([(rehearsal, "steered", steering.call)]):
            return rehearsal.call(inputs)

    def call(inputs: list[torch.Tensor]) -> Any:
        result = steered(way[0], inputs)
        for steering, run in others:
            steered(steering, [x.clone() for x in run.inputs])
        return result

    return dependence_on_history(rehearsal.sandbox, call, way[1].inputs)


def _attempts(
    rehearsal: Rehearsal, tracer: Tracer, sample: Run, ports: Sequence[Input]
) -> Iterator[tuple[Steering, Run]]:
    """Only masks are steered. So NMS finds nothing only if they keep no rows, and much only at the greatest shapes."""
    path = tracer.path
    steering = partial(Steering, path.truths, number_lines=path.number_lines, locate=rehearsal.locator.here)
    yield steering(path.rows), Run(_LABEL, sample.inputs, dict(sample.lengths))
    if path.rows:
        nothing = {name: (location, 0) for name, (location, _) in path.rows.items()}
        yield steering(nothing), Run(_LABEL, sample.inputs, dict(sample.lengths))
    if path.rows and (shapes := [port.max_shape for port in ports]) != [x.shape for x in sample.inputs]:
        yield steering(path.rows), Run(_LABEL, fresh_values(sample.inputs, shapes), axis_lengths(ports, shapes))
