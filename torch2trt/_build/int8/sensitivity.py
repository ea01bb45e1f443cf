"""Finds the few activations whose rounding to INT8 causes most of the error, and is not worth the time it saves."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from dataclasses import replace
from typing import Any, Iterator

import torch

from ..._capture import Capture, Run
from ..._ir.dtypes import as_real
from ..._ir.graph import Node
from ..._ir.ports import axis_lengths
from ..._ir.quantization import HIGHEST, LOWEST, QUANTIZED, Ranges
from ..._numerics.full_float32 import full_float32
from ..._numerics.simulation import Simulation, in_groups
from ..._rewrite import as_computed
from .batches import Batches

_TOLERATED = 0.003**2  # the results' variance, as a share of their largest value's square
_LEAST_GAIN = 1.5  # a tensor's share of the error that is left, as a multiple of its products' share of the work
_MOST_WORK = 1 / 3  # the share that may stay in floats
_SAMPLES, _FEWEST_BATCHES = 16, 2


def sensitive_products(captured: Capture, ranges: Ranges, batches: Batches) -> set[int]:
    """Their origins."""
    graph = as_computed(captured, False, (), ranges)
    readers: dict[Node, list[Node]] = {}
    marks = {node.outputs[0]: node for node in graph.nodes if node.op is QUANTIZED}
    for node in graph.nodes:
        for x in marks.keys() & node.inputs if node.origin in ranges.of_products else ():
            readers.setdefault(marks[x], []).append(node)
    errors: Counter[tuple[Node, ...]] = Counter()
    costs: dict[tuple[Node, ...], float] = {}
    runs = list(_runs(batches)) if len(readers) > 1 else []
    # If the simulation fails, as for want of memory, the runs so far decide.
    with contextlib.suppress(RuntimeError, IndexError), full_float32():
        for run in runs:
            trial = Simulation(replace(captured, graph=graph), run, {})
            groups = in_groups([mark for mark in marks.values() if trial.sums.keys() & readers.get(mark, ())])
            for group, rest in zip(groups, trial.from_each(groups)):
                errors[group] += rest.error_of(group, _rounded) / len(runs)  # type: ignore[assignment]
                costs[group] = sum(trial.sums[n].cost for mark in group for n in readers[mark] if n in trial.sums)
    return {node.origin for group in _worst(errors, costs) for mark in group for node in readers[mark]}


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


def _worst(errors: Any, costs: dict[tuple[Node, ...], float]) -> Iterator[tuple[Node, ...]]:
    error, work = math.fsum(errors.values()), math.fsum(costs.values())
    least_work = (1 - _MOST_WORK) * work
    for group in sorted(costs, key=lambda group: -errors[group] / costs[group]):
        if error <= _TOLERATED or errors[group] * work < _LEAST_GAIN * error * costs[group]:
            return
        if work - costs[group] >= least_work:
            error, work = error - errors[group], work - costs[group]
            yield group
