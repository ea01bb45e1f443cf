"""One of Dynamo's graphs, split into engines and PyTorch's own operations."""

from __future__ import annotations

import itertools
import threading
from dataclasses import replace
from typing import Any, Iterator, Sequence

import torch

from ..._base.autocast import autocast_dtype
from ..._base.errors import ConversionError, UnsupportedOpError, warn_caller
from ..._base.trees import leaves
from . import report
from .engines import NoInput
from .graph import Graph, Op, Ref, Schedule, Step, Values, filled
from .part import Part
from .settings import Settings
from .trial import NEEDS_GRADIENTS, OFF_THE_GPU, tried

_NOTHING_TO_COMPUTE = "It gives only views, sizes, or results that are empty or not used."


class Program:
    def __init__(self, graph: Graph, settings: Settings) -> None:
        self._graph, self._settings = graph, settings
        self._returned = {ref.name for ref in leaves(Ref, graph.result)}
        self._plans: dict[Any, Schedule] = {}
        self._lock = threading.RLock()
        report.include(self)

    def call(self, *arguments: Any) -> Any:
        values = self._graph.values_for(arguments)
        if torch.autograd.forward_ad._current_level >= 0:  # an engine would drop the tangents
            Schedule(self._graph.ops, self._returned).run(values)
        elif (plan := self._plans.get(mode := self._mode())) is not None:
            plan.run(values)
        else:
            with self._lock:
                if mode in self._plans:  # by another thread
                    self._plans[mode].run(values)
                else:
                    self._plans[mode] = self._planned(values)
        return filled(self._graph.result, values)

    def _mode(self) -> Any:
        """What the operations depend on, and older versions of Dynamo do not guard."""
        return _autocast_state(), torch.is_grad_enabled(), *[module.training for module in self._graph.modules]

    def _planned(self, values: Values) -> Schedule:
        """Runs the call as it goes, so that each part is converted on real values and under the graph's autocast."""
        graph = self._graph
        steps: list[Step] = []
        pending: list[tuple[Any, list[str]]] = list(Schedule(graph.ops, self._returned).steps.items())
        while pending:
            seen, reason = tried(pending, values, graph.weights, self._settings.reference)
            step: Step
            if seen:
                spent = {name for _, names in pending[: len(seen)] for name in names}
                step = Part(seen, {each.op.name for each in seen} - spent, graph, self._settings)
                if refused := _refusals(step, values):
                    pending = [
                        (replace(op, obstacle=refused.get(op.name, op.obstacle)), names) for op, names in pending
                    ]
                    continue
            else:
                step, spent = replace(pending[0][0], obstacle=reason), set(pending[0][1])
            step.run(values)
            for name in spent:
                values.pop(name, None)
            steps.append(step)
            del pending[: len(seen) or 1]
        _warn_if_all_is_in_pytorch(steps)
        return Schedule(steps, {*self._returned, *graph.inputs, *graph.held})  # to drop those would free nothing

    def placements(self) -> Iterator[list[report.Placement]]:
        for plan in list(self._plans.values()):
            runs = itertools.groupby(plan.steps, lambda step: step.obstacle if isinstance(step, Op) else step)
            yield [_placement(key, list(steps)) for key, steps in runs]


def _placement(part_or_reason: Any, steps: Sequence[Any]) -> report.Placement:
    part = part_or_reason if isinstance(part_or_reason, Part) else None
    ops: Sequence[Op] = part.ops if part else steps
    return report.Placement(
        "engine" if part else "pytorch",
        tuple(op.title for op in ops),
        str(ops[0].location),
        "" if part else part_or_reason,
        tuple(", ".join(map(str, engine.signature.inputs)) for engine in part.engines) if part else (),
        dict(part.calls_in_pytorch) if part else {},
    )


def _autocast_state() -> tuple[Any, ...]:
    return (autocast_dtype("cuda"), autocast_dtype("cpu")) if torch._C._is_any_autocast_enabled() else ()


def _refusals(part: Part, values: Values) -> dict[str, str]:
    """Builds the part's engine, or else says which operations stay in PyTorch, and why."""
    names = [op.name for op in part.ops]
    if not part.results:
        return dict.fromkeys(names, _NOTHING_TO_COMPUTE)
    try:
        part.build(values)
    except ConversionError as error:
        problems = error.problems if isinstance(error, UnsupportedOpError) else ()
        at_fault = {one.location.submodule: one.what for one in reversed(problems) if one.location.submodule in names}
        if not at_fault and not isinstance(error, NoInput):
            warn_caller(f"{len(names)} operations from {part.ops[0].location} on stay in PyTorch. {error}")
        return at_fault or dict.fromkeys(names, str(error))
    return {}


def _warn_if_all_is_in_pytorch(steps: Sequence[Step]) -> None:
    """These two are most often an oversight."""
    reasons = [step.obstacle for step in steps if isinstance(step, Op)]
    if len(reasons) == len(steps):
        for reason in {NEEDS_GRADIENTS, OFF_THE_GPU}.intersection(reasons):
            warn_caller(f"No part of this graph runs in an engine. {reason}")
