"""Compares an engine's values with eager's, as far as the rounding of its precision lets one."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Mapping, Sequence

import torch

from ..._capture import Capture, Run, run_graph
from ..._ir import limits
from ..._ir.graph import Graph, Node, Value
from ..._ir.sizes import Size
from ..._numerics import Finding, Rounding, compare_with_graph, differs
from ..._numerics.eager import as_in_an_engine
from ..._numerics.full_float32 import full_float32

SMALLEST_ERROR = 1e-6  # that is worth a word


@dataclass(frozen=True)
class Departure:
    """How far a value is from that of eager's own run, with all the error that came before it."""

    error: float
    is_large: bool  # only floats can be
    follows_a_flip: bool  # a label, index or mask on the way to it differs from eager's


@dataclass(frozen=True)
class Judge:
    captured: Capture
    precision: str

    @property
    def large_share(self) -> float:
        return Rounding(self.precision).large

    def is_large(self, error: float, want: torch.Tensor) -> bool:
        return want.is_floating_point() and error > max(self.large_share * peak(want), SMALLEST_ERROR)

    def from_the_start(
        self, run: Run, values: Sequence[Value], names: Sequence[str], got: Sequence[torch.Tensor]
    ) -> list[Finding]:
        return self._compared(self.captured.graph.pruned(values), run, names, got)

    def departures(self, run: Run, got: Mapping[Value, torch.Tensor]) -> dict[Value, Departure]:
        found: dict[Value, Departure] = {}
        flipped: set[Value] = set()

        def note(node: Node, results: Sequence[torch.Tensor]) -> None:
            wanted = {y: want for y, want in zip(node.outputs, results) if y in got}
            errors = {y: _difference(got[y], want) for y, want in wanted.items()}
            if flipped.intersection(node.inputs) or any(e and not y.dtype.is_floating_point for y, e in errors.items()):
                flipped.update(node.outputs)
            found.update({y: Departure(e, self.is_large(e, wanted[y]), y in flipped) for y, e in errors.items()})

        self.in_eager(self.captured.graph.pruned(list(got)), run, note)
        return found

    def alone(self, segment: Graph, run: Run, known: Mapping[Value, torch.Tensor]) -> Finding | None:
        """Feeds eager the engine's own inputs to the segment. None if eager has no answer for those."""
        inputs, got = [known[x] for x in segment.inputs], known[segment.outputs[0]]
        # A length that depends on values may differ from eager's.
        axes = ((n, own) for value, x in known.items() for n, own in zip(value.shape, x.shape) if isinstance(n, Size))
        lengths = {**{n.args[0]: own for n, own in axes if n.op == "axis"}, **run.lengths}
        fed = Run(run.label, inputs, lengths)
        try:
            self.in_eager(segment, fed)
        except torch.cuda.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError, KeyError):  # such as for the largest of no rows, where a near-tie left none
            return None
        return self._compared(segment, fed, ["Its result"], [got], is_inside=True)[0]

    def _compared(
        self, graph: Graph, run: Run, names: Sequence[str], got: Sequence[torch.Tensor], is_inside: bool = False
    ) -> list[Finding]:
        """An op inside the model may follow a product that is not in `graph`."""
        rounding = Rounding.in_a_conversion(self.precision, is_everywhere=is_inside and self.precision != "float32")
        return compare_with_graph(replace(self.captured, graph=graph), run, names, got, rounding)

    def in_eager(self, graph: Graph, run: Run, note: Any = lambda node, results: None) -> None:
        def after(node: Node, args: Any, results: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
            results = as_in_an_engine(node, args, results)
            note(node, results)
            return results

        with full_float32():
            run_graph(graph, run.inputs, run.lengths, self.captured.custom_calls, after)


def peak(x: torch.Tensor) -> float:
    """The largest finite magnitude of floats."""
    return limits.peak(x) if x.is_floating_point() else 0.0


def _difference(got: torch.Tensor, want: torch.Tensor) -> float:
    """The largest error of floats, and otherwise a count."""
    if got.shape != want.shape:
        return math.inf
    is_other = differs(got, want)
    if not want.is_floating_point() or not is_other.any():
        return float(is_other.sum())
    return float(torch.where(is_other, got.float() - want.float(), 0).abs().nan_to_num(math.inf, math.inf).max())
