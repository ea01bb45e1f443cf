"""Measures how far each tensor's rounding to INT8 moves the results."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, Iterable, Iterator

import torch

from ..._base.errors import warn_caller
from ..._capture import Capture, Run
from ..._ir.dtypes import as_real
from ..._ir.graph import Graph, Node
from ..._ir.ports import axis_lengths
from ..._ir.quantization import HIGHEST, LOWEST, QUANTIZED, Range, Ranges
from ..._numerics.full_float32 import full_float32
from ..._numerics.simulation import Simulation, in_groups
from ..._rewrite import as_computed
from .batches import Batches

_SAMPLES, _FEWEST_BATCHES = 16, 2


def calibrated_marks(graph: Graph, ranges: Ranges) -> dict[Node, list[Node]]:
    """Each with the products that read it, or else with the sum whose shortcut it is."""
    marks = {node.outputs[0]: node for node in graph.nodes if node.op is QUANTIZED}
    of_products: dict[Node, list[Node]] = {}
    of_sums: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        for readers, by_origin in (of_products, ranges.of_products), (of_sums, ranges.of_shortcuts):
            for x in marks.keys() & node.inputs if node.origin in by_origin else ():
                readers.setdefault(marks[x], []).append(node)
    readers = {**of_sums, **of_products}
    return {mark: readers[mark] for mark in marks.values() if mark in readers}


def range_read_by(node: Node, ranges: Ranges) -> Range:
    return ranges.of_products.get(node.origin) or ranges.of_shortcuts[node.origin]


def errors_by_reader(captured: Capture, ranges: Ranges, batches: Batches) -> dict[int, float]:
    """By its origin. The marks of a group share its error evenly."""
    graph = as_computed(captured, False, (), ranges)
    marks = calibrated_marks(graph, ranges)
    if len(marks) < 2:
        return {}
    measured, failure = [], ""
    for run in _runs(batches):
        try:
            measured.append(_errors(replace(captured, graph=graph), run, marks))
        except (RuntimeError, IndexError) as error:  # as for want of memory. The other runs decide
            failure = str(error).partition("\n")[0]
    if not measured:
        warn_caller(
            "The errors of INT8 could not be measured, so no layer is left in floats for int8_tolerance, also with a "
            f"calibration cache from this conversion. The cause: {failure}"
        )
        return {}
    errors = {mark: math.fsum(each.get(mark, 0) for each in measured) / len(measured) for mark in marks}
    return {node.origin: errors[mark] for mark, readers in marks.items() for node in readers}


def _errors(captured: Capture, run: Run, marks: Iterable[Node]) -> dict[Node, float]:
    errors: dict[Node, float] = {}
    with full_float32():
        trial = Simulation(captured, run, {})
        groups = in_groups(list(filter(trial.runs_through, marks)))
        for group, rest in zip(groups, trial.from_each(groups)):
            errors.update(dict.fromkeys(group, rest.error_of(group, _rounded) / len(group)))
    return errors


def _runs(batches: Batches) -> Iterator[Run]:
    """Spread over the data, which may be sorted."""
    first = batches[0][0]
    rows = max(len(first) if first.ndim else 1, 1)
    count = min(max(math.ceil(_SAMPLES / rows), _FEWEST_BATCHES), len(batches))
    for number in range(count):
        batch = batches[(2 * number + 1) * len(batches) // (2 * count)]
        yield Run("", list(map(as_real, batch)), axis_lengths(batches.ports, [x.shape for x in batch]))


def _rounded(mark: Node, args: Any, x: torch.Tensor) -> torch.Tensor:
    step: float = args[1]
    return x.div_(step).round_().clamp_(LOWEST, HIGHEST).mul_(step)
