"""Applies the comparer to a captured graph, and gives its verdict on each output in one line."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Sequence

import torch

from .._base.errors import Location, tensor_text
from .._capture import Capture, Run
from .._ir.graph import Value
from .._ir.signature import Output
from .eager import of_graph
from .judging import Judged, judge
from .oracle import Oracle
from .rounding import Rounding


@dataclass(frozen=True)
class Finding:
    """How one output compares. `difference` is the worst error of floats, and otherwise a count of `unit`."""

    name: str
    location: Location
    got: torch.Tensor
    want: torch.Tensor
    difference: float
    allowed: float
    unit: str = ""

    @property
    def agrees(self) -> bool:
        return self.difference <= self.allowed

    def __str__(self) -> str:
        if self.got.shape != self.want.shape or self.got.dtype != self.want.dtype:
            got, want = (tensor_text(x.dtype, x.shape) for x in (self.got, self.want))
            return f"{self.name} is {got}, where eager gives {want}"
        if not self.unit:
            return f"{self.name} is off by {self.difference:.3g}, where rounding explains {self.allowed:.3g}"
        return (
            f"{self.name} differs in {self.difference:,.0f} of {self.unit}, where near-ties explain {self.allowed:,.0f}"
        )


def compare(
    captured: Capture, run: Run, names: Sequence[str], results: Sequence[torch.Tensor], rounding: Rounding
) -> list[Finding]:
    """`results` are the engine's for the run's inputs, with the new values of those that the model writes to."""
    graph = captured.graph
    counts: dict[Any, int] = {}

    def port(name: str, y: Value) -> Output:
        counted = [(axis, n) for axis, n in enumerate(y.shape) if captured.symbols.is_counted(n)]
        return Output(name, y.dtype, trims=[(axis, counts.setdefault(n, len(counts))) for axis, n in counted])

    oracle = Oracle(of_graph(captured, run), rounding)
    judged = judge(oracle, list(map(port, names, graph.outputs)), [y.cpu() for y in results])
    return list(map(_summary, judged, map(graph.location_of, graph.outputs)))


def _summary(judged: Judged, location: Location) -> Finding:
    figures, unit = judged.figures, ""
    if figures.problem:
        difference, allowed = math.inf, 0.0
    elif judged.worst:
        difference, allowed = judged.worst
    elif figures.agrees and figures.max_error is not None:
        difference, allowed = figures.max_error, max(figures.max_error, figures.tolerance or 0.0)
    else:
        difference, allowed, unit = figures.differing, figures.near_ties, f"{figures.compared:,} {figures.unit}"
    return Finding(figures.name, location, judged.got, judged.want, difference, allowed, unit)
