"""Finds out whether a model that leaves marks gives other results on later calls."""

from __future__ import annotations

from ..._base.errors import Location, Problem
from ..hidden_state.search import dependence_on_history
from ..isolation.model_code import STATE_ADVICE
from ..rehearsal.runs import Rehearsal, Run
from .replay import agree


def dependence_on_earlier_calls(rehearsal: Rehearsal, runs: list[Run]) -> Problem | None:
    if not rehearsal.may_remember:
        return None
    by_shape = (_memory_of_shape(rehearsal, runs[1], run) for run in runs[2:])
    by_history = dependence_on_history(rehearsal.sandbox, rehearsal.call, *(run.inputs for run in runs))
    return by_history or next(filter(None, by_shape), None)


def _memory_of_shape(rehearsal: Rehearsal, first: Run, run: Run) -> Problem | None:
    """A cache that the first call fills must not change what a call at other shapes gives."""
    earlier, later = (Run(one.label, one.inputs, one.lengths) for one in (first, run))
    if rehearsal.failure(earlier, later):
        return None
    if later.structure == run.structure and all(map(agree, later.results, run.results)):
        return None
    detour = next((step[1] for step, other in zip(run.steps, later.steps) if step != other), Location())
    what = f"The result at {run.label} depends on the shapes of an earlier call, which an engine cannot keep."
    return Problem(what, detour, STATE_ADVICE)
