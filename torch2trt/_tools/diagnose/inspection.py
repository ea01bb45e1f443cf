"""Marks every value, and tests each operation on the engine's own inputs to it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Iterator, Sequence

import torch

from ..._base.errors import ConversionError
from ..._capture import Run
from ..._ir.graph import Graph, Node, Value
from ..._numerics import Finding
from ..._numerics.eager import is_uninitialised
from .engines import Engines, Runner
from .judge import SMALLEST_ERROR, Departure, Judge, peak
from .marks import Marks, windows

_MOST_BYTES = 1 << 30  # of marked values at once, with no GPU
_MOST_REFUSALS = 8
_FAR_OFF = 0.25  # of the largest value


@dataclass(frozen=True)
class Mismatch:
    """An operation that is wrong by itself."""

    nodes: list[Node]
    run: Run
    finding: Finding
    largest: float  # of its operands and of eager's result


class Inspection:
    def __init__(self, engines: Engines, marks: Marks, judge: Judge) -> None:
        self.engines, self.marks, self.judge = engines, marks, judge
        self.departures: dict[tuple[str, Value], Departure] = {}  # by the run's label
        self.differs_unmarked = False  # a value was worse in an engine that did not mark those before it
        self.tested: set[Value] = set()
        self.faint: Mismatch | None = None  # the first
        self.sizes: dict[Value, int] = {}  # the most bytes in eager's runs
        self.peaks: dict[Value, float] = {}
        for run in {run.label: run for run in (engines.captured.runs[0], *engines.runs)}.values():
            self._measure(marks.graph.inputs, run.inputs)
            judge.in_eager(marks.graph, run, lambda node, results: self._measure(node.outputs, results))

    def _measure(self, values: Sequence[Value], tensors: Sequence[torch.Tensor]) -> None:
        for value, x in zip(values, tensors):
            self.sizes[value] = max(self.sizes.get(value, 0), x.numel() * x.element_size())
            self.peaks[value] = max(self.peaks.get(value, 0.0), peak(x))

    def mismatches(self, values: Sequence[Value], runs: Sequence[Run]) -> Iterator[Mismatch]:
        """In the order of the graph. It builds no more engines than it takes to give those that are asked for."""
        pending, refusals = windows(values, self.sizes, self._most_bytes()), 0
        while pending and refusals < _MOST_REFUSALS:
            window = pending.pop(0)
            marked = [*self.marks.read_by(window), *window]
            try:
                engine = self.engines.marking(marked)
            except ConversionError as error:
                refusals, self.engines.refusal = refusals + 1, str(error)
                pending[:0] = self._smaller(window)
                continue
            for run in runs:
                yield from self._tested(engine, marked, window, run)
            del engine  # before the next is built

    def _most_bytes(self) -> int:
        return _MOST_BYTES if self.engines.target else torch.cuda.mem_get_info()[0] // 4

    def _smaller(self, window: list[Value]) -> list[list[Value]]:
        """What to try where TensorRT will not return all of these. One that is left out is tested with its reader."""
        if len(window) == 1:
            self.marks.values.remove(window[0])
            return []
        return [window[: len(window) // 2], window[len(window) // 2 :]]

    def _tested(self, engine: Runner, marked: list[Value], window: list[Value], run: Run) -> Iterator[Mismatch]:
        outcome = engine(run)
        if outcome.results is None:
            self.engines.refusal = outcome.failure
            return
        got = dict(zip(marked, outcome.results))
        given = {**dict(zip(self.marks.graph.inputs, run.inputs)), **got}
        in_floats = replace(self.judge, precision=self.engines.float_precision)
        for y in window:
            segment = self.marks.segment(y, got)
            if _takes_bad_indices(segment, outcome.failed_at):
                return
            judge = self.judge if self.engines.quantises(segment.nodes) else in_floats
            finding = None if is_uninitialised(segment.nodes[-1]) else judge.alone(segment, run, given)
            if not outcome.failure:
                self.tested.add(y)
            if finding and (not finding.agrees or (not self.faint and _is_faint(finding))):
                largest = max(map(peak, (finding.want, *(given[x] for x in segment.inputs))))
                if finding.agrees:
                    worst = finding.difference, judge.large_share * peak(finding.want)
                    self.faint = Mismatch(segment.nodes, run, replace(finding, worst=worst), largest)
                else:
                    yield Mismatch(segment.nodes, run, finding, largest)
        for y, departure in self.judge.departures(run, got).items():
            first = self.departures.setdefault((run.label, y), departure)
            if departure.is_large and not departure.follows_a_flip and departure.error > 4 * first.error:
                self.differs_unmarked = True


def _is_faint(finding: Finding) -> bool:
    """Far off, but it passes for being tiny. That matters only if a later op scales it up."""
    return _FAR_OFF * peak(finding.want) < finding.difference <= SMALLEST_ERROR and peak(finding.want) > 0


def _takes_bad_indices(segment: Graph, failed_at: str) -> bool:
    """If the engine found them out of range, eager must not get them: that would end the process's use of the GPU."""
    sites = [node for node in segment.nodes if node.location.with_source() == failed_at]
    return any(x.dtype in (torch.int64, torch.int32) for node in sites for x in node.inputs)
