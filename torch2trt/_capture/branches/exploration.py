"""Traces the model once for each path, and gives one graph for them all."""

from __future__ import annotations

import copy
import math
import re
from functools import partial
from typing import Sequence, Tuple

import torch

from ..._base.errors import Location, Problem
from ..._ir.graph import Graph, Value
from ..._ir.ops import ASSERTED, CHOSEN
from ..._ir.ports import Input
from ..._ir.sizes import Lengths, Size
from ..patching import substituted
from ..rehearsal.runs import Run
from ..rehearsal.with_state import RehearsalWithState
from ..tracing import CaptureStopped, Symbols, counterexamples
from ..tracing.caught_errors import errors_noted, not_in_eager
from ..tracing.guards import settle_counts
from ..tracing.tracer import Tracer
from .outcomes import Fork, Outcome, joined
from .pool import Pool
from .size_shortcuts import without_needless_guards

MOST_PATHS = 100  # a batch of four, with two tests for no rows in each image, has 81
_TOO_MANY = f"With this branch on values, the model has more than {MOST_PATHS} paths, each of which must be traced."
_FEWER_ADVICE = "Choose with torch.where in the place of some branches, or move them out of the converted module."
_BATCH_ADVICE = (
    "If each image of a batch has its own test for no rows, convert that step for one image, and call it for each.\n"
    "Or remove the test, since most operations take a tensor with no rows."
)
Flips = Tuple[int, ...]


def trace(rehearsal: RehearsalWithState, runs: Sequence[Run], inputs: Sequence[Input], follows_python: bool) -> Tracer:
    explored = partial(_explored, rehearsal, runs, inputs, follows_python)
    tracer = explored({}, None, rewires=False)
    if not follows_python or tracer.recorder.problems or tracer.calls:
        return tracer
    return without_needless_guards(tracer, explored)


def _explored(
    rehearsal: RehearsalWithState,
    runs: Sequence[Run],
    inputs: Sequence[Input],
    follows_python: bool,
    asked_at: Lengths,
    like: Tracer | None,
    rewires: bool = True,
    decides_truths: bool = False,
) -> Tracer:
    """It starts again, and follows Python's own functions, if a trace shows that they may have frozen a number."""

    def new() -> _Exploration:
        symbols = Symbols(rehearsal.locator.here)
        symbols.follows_slices, symbols.named_lengths = follows_python, [run.lengths for run in runs]
        symbols.asked_at, symbols.least_room = asked_at, like.symbols.ranges.bounds if like else {}
        symbols.decides_truths = decides_truths
        return _Exploration(rehearsal, runs, inputs, symbols, rewires)

    tracer = (exploration := new()).run()
    if tracer.hashed_a_size and hasattr(torch.compiler, "is_compiling"):
        # Hugging Face's models cache by shape, unless they are told that they are being traced.
        with substituted([(torch.compiler, "is_compiling", lambda real: True)]):
            tracer = (exploration := new()).run()
    again = partial(_explored, rehearsal, runs, inputs, follows_python, asked_at, like)
    if tracer.needs_a_bool and follows_python and not decides_truths:
        return again(rewires, decides_truths=True)
    return again(True, decides_truths) if exploration.needs_rewiring else tracer


class _Ended(Exception):
    """The latest path is all that there is to give."""


class _Exploration:
    def __init__(
        self,
        rehearsal: RehearsalWithState,
        runs: Sequence[Run],
        inputs: Sequence[Input],
        symbols: Symbols,
        rewires: bool,
    ) -> None:
        self.needs_rewiring = False
        self._rehearsal, self._runs, self._inputs = rehearsal, runs, inputs
        self._symbols, self._follows_python, self._rewires = symbols, symbols.follows_slices, rewires
        self._tracers: list[Tracer] = []
        self._paths: dict[Flips, tuple[Outcome, list[Fork]]] = {}
        self._pool: Pool
        self._joins = 0

    def run(self) -> Tracer:
        try:
            outcome = self._from(())
        except _Ended:
            return self._alone(self._tracers[-1])
        except CaptureStopped as stop:
            self._tracers[0].recorder.problems.append(stop.problem)
            return self._alone(self._tracers[0])
        if outcome.raises:
            return self._alone(outcome.tracer)
        count = len(outcome.results) - len(self._inputs)
        last = dict(enumerate(outcome.results[count:]))
        written = [number for number, x in enumerate(self._pool.inputs) if last[number] is not x]
        graph = self._graph([*outcome.results[:count], *map(last.__getitem__, written)], outcome.checks)
        whole = copy.copy(outcome.tracer)
        whole.graph, whole.written_inputs = graph, written
        whole.paths = [tracer for tracer in self._tracers if not tracer.raised or tracer.is_doubted]
        return whole

    def _alone(self, tracer: Tracer) -> Tracer:
        if len(self._tracers) > 1:  # the other stages could only add problems that come from the missing paths
            tracer.graph = Graph(tracer.graph.inputs)
        if tracer.raised and not tracer.recorder.problems:
            tracer.recorder.problems.append(tracer.untraceable(tracer.raised))
        return tracer

    def _from(self, flips: Flips) -> Outcome:
        """Of all the paths that begin with these flips."""
        outcome, forks = self._path(flips)
        first = flips[-1] + 1 if flips else 0
        for place in reversed(range(first, len(forks))):
            other = self._from((*flips, place))
            if not outcome.raises and not other.raises:
                self._refuse_custom_calls(forks[place], place, outcome, other)
                self._joins += 1
                if self._joins >= MOST_PATHS:
                    advice = _BATCH_ADVICE if forks[place].is_shortcut else _FEWER_ADVICE
                    raise CaptureStopped(Problem(_TOO_MANY, forks[place].location, advice))
            outcome = joined(self._pool, forks[place], outcome, other)
        return outcome

    def _refuse_custom_calls(self, fork: Fork, place: int, *outcomes: Outcome) -> None:
        """Their results are known from the eager runs, which take only some paths."""
        for tracer in (outcome.tracer for outcome in outcomes):
            for call in tracer.calls[tracer.calls_by_question[place] :]:
                what = f"{call.sample.registration.method_str} has a custom converter, and is called after this branch."
                raise CaptureStopped(Problem(what, fork.location, _FEWER_ADVICE))

    def _path(self, flips: Flips) -> tuple[Outcome, list[Fork]]:
        if flips not in self._paths:
            known_code = self._rehearsal.sandbox.count_functions()
            tracer = Tracer(self._rehearsal, self._runs, self._symbols, flips, self._follows_python)
            self._tracers.append(tracer)
            with errors_noted(self._rehearsal, any(port.dynamic_axes for port in self._inputs)) as errors:
                tracer.trace(self._inputs, self._rewires)
            if self._follows_python and self._symbols.ranges.bounds and not tracer.recorder.problems:
                tracer.recorder.problems += not_in_eager(errors, self._rehearsal, self._runs[0])
            has_new_code = self._rehearsal.sandbox.count_functions() > known_code
            self.needs_rewiring = self._follows_python and (
                has_new_code if self._rewires else bool(errors) or self._may_freeze(tracer)
            )
            if self.needs_rewiring or tracer.recorder.problems or (tracer.path.is_straight and not flips):
                raise _Ended
            self._refuse_other_questions(flips, tracer)
            self._paths[flips] = self._pooled(tracer)
        return self._paths[flips]

    def _may_freeze(self, tracer: Tracer) -> bool:
        symbols = self._symbols
        if tracer.output_structure is None and not tracer.raised and (symbols.ranges.bounds or tracer.reads_values):
            return True
        if tracer.path.required or any(isinstance(question.test, Size) for question in tracer.path.questions):
            return True
        assumed = (guard.test for guard in symbols.guards.values() if guard.from_model)
        return any(counterexamples(test, symbols.ranges)[0] for test in assumed)

    def _refuse_other_questions(self, flips: Flips, tracer: Tracer) -> None:
        """Up to its last flip, a path must be the one that it forks from."""
        expected = [fork.location for fork in self._paths[flips[:-1]][1][: flips[-1] + 1]] if flips else []
        if [question.location for question in tracer.path.questions[: len(expected)]] != expected:
            what = "The model does not come to this branch on each call with the same inputs."
            raise CaptureStopped(Problem(what, expected[-1], "Look for state kept between calls."))

    def _pooled(self, tracer: Tracer) -> tuple[Outcome, list[Fork]]:
        if not self._paths:
            self._pool = Pool(self._symbols, tracer.graph.inputs)
        pool, questions = self._pool, tracer.path.questions
        values, names = pool.take(tracer.graph)
        results, written, tests, assertions = tracer.sorted_outputs(values)

        def condition(test: object, location: Location) -> Value:
            if isinstance(test, Size):
                return pool.scalar(test.renamed(names), torch.bool, location)
            return tests.pop(0)

        forks = [Fork(condition(one.test, one.location), one.location, one.is_shortcut) for one in questions]
        for test, location in [*tracer.path.required, *self._count_conditions()]:
            if test.axes & self._symbols.counts <= names.keys():  # or nothing uses the rows that it is about
                holds = condition(test, location)
                reason = re.sub(r"count #\d+", "count", f"The number of rows must be such that {test}")
                assertions.append(pool.call(ASSERTED, [holds, reason], holds, location))
        if tracer.raised:
            return Outcome(tracer), forks
        last = [written.get(number, x) for number, x in enumerate(pool.inputs)]
        return Outcome(tracer, [*results, *last], list(dict.fromkeys(assertions))), forks

    def _count_conditions(self) -> list[tuple[Size, Location]]:
        """Those of the latest path, which hold on it alone."""
        symbols = self._symbols
        conditions, problems = settle_counts(symbols, self._runs[0].lengths)
        symbols.guards = {key: guard for key, guard in symbols.guards.items() if not symbols.is_counted(guard.test)}
        symbols.divisors = {size: where for size, where in symbols.divisors.items() if not symbols.is_counted(size)}
        for problem in problems:
            raise CaptureStopped(problem)
        return conditions

    def _graph(self, outputs: list[Value], checks: Sequence[Value]) -> Graph:
        """The smallest result carries the checks. They come first, since a call reports its first fault."""
        pool, extremes = self._pool, self._symbols.ranges.extremes
        number = min(range(len(outputs)), key=lambda n: math.prod(extremes(length)[1] for length in outputs[n].shape))
        for check in checks:
            y = outputs[number]
            outputs[number] = pool.call(CHOSEN, [check, y, y, list(y.shape)], y, pool.makers[check].location)
        nodes = [node for needed in (*([check] for check in checks), outputs) for node in pool.nodes_for(needed)]
        return Graph(pool.inputs, list(dict.fromkeys(nodes)), outputs)
