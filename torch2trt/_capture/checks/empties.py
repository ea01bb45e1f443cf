"""Finds the empty calls that a model answers with empty results.

The trace takes every dynamic length to be positive, and never sees `if x.shape[0] == 0`. So eager has to be asked.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Sequence

import torch

from ..._base.errors import Location, Problem, tensor_text
from ..._ir.empty_calls import EmptyCalls, is_empty, shapes_at, zeros_text
from ..._ir.graph import Graph
from ..._ir.ports import Input, axis_lengths
from ..._ir.sizes import Condition, Lengths, Shape, all_hold, evaluate
from ..._ir.structure import Structure
from ..inputs import fresh_values
from ..rehearsal.runs import Rehearsal, Run

_MOST_AXES_TO_COMBINE = 6  # of more, each is tried alone, and all together
_ADVICE = "Start that axis at 1 in min_shapes, and handle an empty input before the call."


@dataclass
class EmptySearch:
    rehearsal: Rehearsal
    graph: Graph
    output_structure: Structure | None
    conditions: Sequence[Condition]
    ports: Sequence[Input]
    samples: Sequence[torch.Tensor]

    def run(self, axes: Sequence[str]) -> tuple[EmptyCalls, list[Problem]]:
        """It is a problem if one of `axes` cannot be 0, either alone or with others."""
        counts = range(1, len(axes) + 1) if len(axes) <= _MOST_AXES_TO_COMBINE else (1, len(axes))
        cases = [frozenset(case) for count in counts for case in itertools.combinations(axes, count)]
        outcomes = {case: self._problem_with(case, points) for case in cases if (points := self._points(case))}
        found = EmptyCalls([case for case, problem in outcomes.items() if problem is None], self._shapes)
        problems = []
        for axis in [axis for axis in axes if axis not in found.axes]:
            untried = Problem(f"The model's conditions on shapes rule out that only {axis} is 0.", Location(), _ADVICE)
            problems.append(next((p for case, p in outcomes.items() if p and axis in case), untried))
        return found, list(dict.fromkeys(problems))

    @property
    def _shapes(self) -> list[Shape]:
        return [value.shape for value in self.graph.outputs]

    def _points(self, case: frozenset[str]) -> list[Lengths]:
        """The other axes vary, so that a fixed shape which the model returns for no rows cannot pass by luck."""
        ends = [p.min_shape for p in self.ports], [x.shape for x in self.samples], [p.max_shape for p in self.ports]
        points: list[Lengths] = []
        for shapes in ends:
            lengths = {**axis_lengths(self.ports, shapes), **dict.fromkeys(case, 0)}
            tests = [condition.test for condition in self.conditions if condition.test.axes <= lengths.keys()]
            if lengths not in points and all_hold(tests, lengths, 1).all():
                points.append(lengths)
        return points

    def _problem_with(self, case: frozenset[str], points: Sequence[Lengths]) -> Problem | None:
        return next(filter(None, (self._problem_at(f"Where {zeros_text(case)}", lengths) for lengths in points)), None)

    def _problem_at(self, where: str, lengths: Lengths) -> Problem | None:
        predicted = list(zip(self.graph.outputs, shapes_at(self._shapes, lengths)))
        for value, shape in predicted:  # before eager runs, which may read out of bounds to fill such a result
            if not is_empty(shape):
                what = f"{where}, this result is not empty. It needs the engine, whose dynamic axes start at 1."
                return Problem(what, self.graph.location_of(value), _ADVICE)
        shapes = [[evaluate(length, lengths) for length in port.shape] for port in self.ports]
        run = Run("an empty call", fresh_values(self.samples, shapes), lengths)
        if failure := self.rehearsal.failure(run):
            return Problem(failure, Location(), _ADVICE)
        if run.structure != self.output_structure:
            return Problem(f"{where}, the model returns another kind of result.", Location(), _ADVICE)
        for (value, shape), result in zip(predicted, run.results):
            forms = (result.dtype, tuple(result.shape), result.device.type), (value.dtype, shape, value.device.type)
            if forms[0] != forms[1]:
                got, want = (f"{tensor_text(dtype, size)} on {device}" for dtype, size, device in forms)
                what = f"{where}, the model takes another path. It gives {got}, and this line would give {want}."
                return Problem(what, self.graph.location_of(value), _ADVICE)
        return None
