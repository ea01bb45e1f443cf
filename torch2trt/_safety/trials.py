"""Runs the graph on the harshest inputs of a given magnitude, and measures how near each value comes to overflow."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Collection, Mapping, Sequence, Union

import torch

from .._base.trees import leaves, map_leaves, replace_leaves
from .._capture import Run, run_graph
from .._capture.inputs import drawn
from .._capture.isolation.indices import IndexGuard
from .._ir.custom_calls import CustomCall
from .._ir.graph import Graph, Node, Value
from .._ir.limits import peak
from .._ir.ops import ATTENTION, CHOSEN
from .._ir.recurrent import RECURRENCE
from .._ir.safeguards import factors_of
from .._ir.schemas import scalar_operands
from .._ir.sizes import Size
from .._numerics.eager import unless_eager_rejects
from .._numerics.simulation import REARRANGING
from . import ops, roles
from .exposure import Exposure
from .extents import Extent, Unread
from .tape import Drawn, Place, Tape

Source = Union[Value, Node]  # an input, or a product whose operands are checked
_WITHIN_THE_MARGIN = 2
_FEW = 32  # values, which may lie at two ends by chance
_MOST_UNREAD = 64


class _Overflowed(Exception):
    """Later ops have read the value, before its peak was known."""


@dataclass
class Outcome:
    peaks: dict[Value, float] = field(default_factory=dict)
    scores: dict[Node, float] = field(default_factory=dict)  # the peak of those inside each attention or recurrence
    operands: dict[Node, float] = field(default_factory=dict)  # the magnitudes that checked products were given
    overflowed: set[Value] = field(default_factory=set)
    answers: set[tuple[Value, bool]] = field(default_factory=set)  # that each bool tensor had somewhere
    saturated: set[Value] = field(default_factory=set)  # of the curves that were asked about

    def peak_at(self, place: Place) -> float:
        return self.peaks.get(place, 0.0) if isinstance(place, Value) else self.scores.get(place, 0.0)


class Trials:
    """At one run's shapes. Masks and NMS keep every row.

    Indices, and the operands of ops that we do not know, stay that run's: others could crash a CUDA kernel.
    """

    def __init__(self, graph: Graph, run: Run, custom_calls: Sequence[CustomCall]) -> None:
        self._graph, self._run, self._custom_calls = graph, run, custom_calls
        self.lengths, self.device = run.lengths, run.inputs[0].device
        self._steered = set(_steered(graph))
        self._tables = _tables_read(self._steered)
        self._steering = {node: set(node.inputs if ops.is_opaque(node) else ops.steering(node)) for node in graph.nodes}
        named = [x for node in graph.nodes if ops.is_opaque(node) for x in leaves(Value, node.kwargs)]
        self._unvaried = set(graph.pruned(named).used_values())  # keywords cannot be held, so their sources are
        self._rearranging = {n for n in graph.nodes if n.op_name in REARRANGING and not self._steering[n]}
        self._held: dict[Value, torch.Tensor] = {}
        self.seen = {x: Extent.of(sample) for x, sample in zip(graph.inputs, self._run.inputs)}
        run_graph(graph, self._run.inputs, self._run.lengths, self._custom_calls, self._observe, self._hold)

    @classmethod
    def if_possible(cls, graph: Graph, run: Run, custom_calls: Sequence[CustomCall]) -> Trials | None:
        """For a run that eager has not made, and that an op may reject."""
        with unless_eager_rejects(ValueError), IndexGuard():  # type: ignore[no-untyped-call]
            return cls(graph, run, custom_calls)
        return None

    def _hold(self, node: Node, args: Any) -> Any:
        given = zip(leaves(Value, node.args), leaves(torch.Tensor, args))
        self._held.update((x, tensor) for x, tensor in given if x in self._steering[node])
        return args

    def _observe(self, node: Node, args: Any, results: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        same = self.seen.get(node.args[0]) if self._rearranges(node, args, results) else None
        self.seen.update((y, same or Extent.of(tensor)) for y, tensor in zip(node.outputs, results))
        return results

    def _rearranges(self, node: Node, args: Any, results: Sequence[torch.Tensor]) -> bool:
        """Its result then needs no measuring. On a side of a branch that is not taken, it may have failed."""
        if node not in self._rearranging:
            return False
        return (args[0].dtype, args[0].numel()) == (results[0].dtype, results[0].numel())

    def run(
        self,
        pattern: str,
        magnitudes: Mapping[Source, float],
        exposure: Exposure,
        planted: Mapping[Value, float],
        tape: Tape | None = None,
        curves: Collection[Value] = (),
    ) -> Outcome:
        """NaN and infinities do not get past the checked products. A `planted` number fills half of its input, and
        a planted truth fills its condition where the pattern is positive.

        A tape's values take the pattern's place. Half is then computed in float32, to show how far it overflows.
        """
        trial = partial(self._trial, pattern, magnitudes, exposure, planted, tape, curves)
        with contextlib.suppress(_Overflowed):
            return trial(waits=False)
        if tape:
            tape.clear()
        return trial(waits=True)

    def _trial(
        self,
        pattern: str,
        magnitudes: Mapping[Source, float],
        exposure: Exposure,
        planted: Mapping[Value, float],
        tape: Tape | None,
        curves: Collection[Value],
        waits: bool,
    ) -> Outcome:
        """Only one that `waits` for each value's peak can go on after an overflow."""
        all_rows: dict[Node, int] = {}
        unread = Unread()
        rearranged: dict[Value, Value] = {}  # and what they were made of
        outcome = Outcome()
        gains: dict[Node | None, float] = {}  # by which an unknown op's results grow, as its operands would have
        generator = torch.Generator(self.device).manual_seed(0)

        def harsh(key: Drawn, like: torch.Tensor, magnitude: float) -> torch.Tensor:
            if tape is None:
                return drawn(pattern, like, generator, magnitude)
            unit = tape.units.setdefault(key, drawn(pattern, like.float(), generator))
            return ((unit.clamp(min=0) if like.dtype == torch.uint8 else unit) * magnitude).to(like.dtype)

        def operand(node: Node, x: Value, tensor: torch.Tensor) -> torch.Tensor:
            if node.count_made:
                all_rows[node] = len(tensor) if tensor.ndim else 1
                return torch.ones_like(tensor) if node.op_name == "nonzero" else tensor[:1]
            if node.op is RECURRENCE and x is node.args[2]:  # any sequence may be as long as the batch
                return torch.ones_like(tensor)
            if x in self._steering[node] and not (tape and x in tape.switches and x in ops.choosing(node)):
                if ops.is_opaque(node) and x.constant is None and x.dtype.is_floating_point:
                    gains[node] = max(gains.get(node, 0.0), peak(tensor) / (peak(self._held[x]) or math.inf))
                return _tiled(self._held[x], tensor.shape)
            if node not in exposure.checked or x not in factors_of(node):
                return tensor
            tensor = tensor.nan_to_num(0.0, 0.0, 0.0)
            if node in magnitudes:
                tensor = harsh((node, x), tensor, magnitudes[node])
                outcome.operands[node] = magnitudes[node]
            return tensor

        def before(node: Node, args: Any) -> Any:
            if node.count_made or self._steering[node] or node in exposure.checked:
                pairs = zip(leaves(Value, node.args), leaves(torch.Tensor, args))
                args = replace_leaves(torch.Tensor, [operand(node, x, tensor) for x, tensor in pairs], args)
            return _in_float32(node, args) if tape and not ops.is_opaque(node) else args

        def read_peaks() -> None:
            for y, largest in unread.read():
                if not math.isfinite(largest):
                    raise _Overflowed
                outcome.peaks[y] = largest

        def measured(node: Node | None, y: Value, tensor: torch.Tensor, made_of: Value | None = None) -> torch.Tensor:
            if tape and y in tape.switches:
                tensor, made_of = _switched(tensor, (harsh(y, tensor.float(), 1) + 1) / 2, tape.switches[y]), None
            if tensor.dtype == torch.bool and y in planted:
                return tensor.masked_fill(drawn(pattern, tensor.float(), generator) > 0, planted[y])
            if tensor.dtype == torch.bool and tensor.numel():
                outcome.answers.update([(y, bool(tensor.any())), (y, bool(tensor.all()))])
            if not tensor.is_floating_point():
                return tensor
            tensor = tensor * min(gains[node], torch.finfo(tensor.dtype).max) if gains.get(node) else tensor
            if y in curves and _is_saturated(tensor):
                outcome.saturated.add(y)
            if made_of and made_of.constant is None and made_of not in exposure.sources:
                rearranged[y] = made_of
                return tensor
            if not waits and y not in exposure.sources and tensor.numel():
                unread.add(y, tensor)
                return tensor
            extent = Extent.of(tensor)
            outcome.peaks[y] = extent.peak
            if y in exposure.sources or not extent.non_finite:
                return tensor
            outcome.overflowed.add(y)
            return tensor.nan_to_num(0.0, 0.0, 0.0)  # or every later value would seem to overflow too

        def after(node: Node, args: Any, results: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
            if len(unread) >= _MOST_UNREAD:
                read_peaks()
            if node.op is ATTENTION:
                outcome.scores[node] = float(ops.largest_score(args[0], args[1], args[5]))
            if node.op is RECURRENCE:
                outcome.scores[node] = _peak_gate(args[0], [args[1][0], results[0]], args[-1])
            if node.count_made and node.op_name != "nonzero":
                return [torch.arange(all_rows[node], device=results[0].device)]
            if node.op is CHOSEN and args[1].shape == args[2].shape and args[1].is_floating_point():
                results = [torch.where(args[1].abs() >= args[2].abs(), args[1], args[2])]  # either may be taken
            if node in self._tables:  # any of its rows may be the next to be looked up
                results = [harsh(node.outputs[0], results[0], self._tables[node])]
            elif node in self._steered:
                results = [_as_large_as_any_operand(node, args, results[0]), *results[1:]]
            if tape and node.op_name == "_to_copy" and results[0].dtype == torch.float16:
                results = [args[0].float()]
            made_of = node.args[0] if self._rearranges(node, args, results) else None
            results = [measured(node, y, tensor, made_of) for y, tensor in zip(node.outputs, results)]
            if tape:
                tape.record(node, args, results)
            return results

        def given(x: Value, sample: torch.Tensor) -> torch.Tensor:
            if x in self._unvaried and not x.dtype.is_floating_point:
                return sample
            if x.dtype == torch.bool:
                return drawn(pattern, sample.float(), generator) > 0
            tensor = harsh(x, sample, magnitudes[x]) if x in magnitudes else sample
            return tensor.masked_fill(drawn("signs", sample, generator) > 0, planted[x]) if x in planted else tensor

        inputs = [measured(None, x, given(x, sample)) for x, sample in zip(self._graph.inputs, self._run.inputs)]
        # With every row kept, what is left beside them may be too short for the indices.
        has_counts = any(node.count_made for node in self._graph.nodes)
        guard = IndexGuard() if has_counts else contextlib.nullcontext()  # type: ignore[no-untyped-call]
        with unless_eager_rejects(), guard:  # as for an integer divided by 0
            run_graph(self._graph, inputs, self._run.lengths, self._custom_calls, after, before)
        read_peaks()
        for y, x in rearranged.items():
            outcome.peaks[y] = outcome.peak_at(x)
        return outcome


def _is_saturated(x: torch.Tensor) -> bool:
    """Whether many of its values are at each end of their range, and few between."""
    if x.numel() < _FEW:
        return False
    x = x.float().nan_to_num(0.0, 0.0, 0.0)
    share = (x - x.min()) / (x.max() - x.min())
    low, high = (float(end.float().mean()) for end in (share < 0.1, share > 0.9))
    return min(low, high) > 0.1 and low + high > 0.8


def _switched(x: torch.Tensor, share: torch.Tensor, least: float | None) -> torch.Tensor:
    if x.dtype == torch.bool:
        return share > 0.5
    finite = x.float().nan_to_num(0.0, 0.0, 0.0)
    low, high = finite.aminmax() if least is None and x.numel() else (least or 0.0, 1.0)
    return share * high + (1 - share) * low


def _steered(graph: Graph) -> list[Node]:
    """The reads and writes of floats whose places follow the inputs' values."""
    varying = roles.varying(graph)
    moves = (node for node in graph.nodes if node.op_name in ops.PICKS | ops.WRITES)
    return [n for n in moves if n.outputs[0].dtype.is_floating_point and not varying.isdisjoint(ops.steering(n))]


def _tables_read(steered: Collection[Node]) -> dict[Node, float]:
    """The lookups in a constant, and that constant's peak."""
    tables = ((node, node.args[0].constant) for node in steered if node.op_name in ops.PICKS)
    return {node: peak(table) for node, table in tables if table is not None}


def _as_large_as_any_operand(node: Node, args: Any, result: torch.Tensor) -> torch.Tensor:
    """The places are held to one run's, and other places may bring any of them into the result."""
    floats = [x for x in leaves(torch.Tensor, args) if x.is_floating_point()]
    numbers = (n for n in scalar_operands(node.op, args, node.kwargs) if not isinstance(n, Size))
    fills = [abs(n) for n in numbers if math.isfinite(n)]
    if (fill := max([0, *fills, *(peak(x) for x in floats[1:] if not x.ndim)])) > _WITHIN_THE_MARGIN * peak(args[0]):
        return torch.full_like(result, fill)
    largest, reached = max(map(peak, floats)), peak(result)
    if largest <= _WITHIN_THE_MARGIN * reached:
        return result
    return result / reached * largest if reached else result + largest


def _in_float32(node: Node, args: Any) -> Any:
    if all(x.dtype != torch.float16 for x in node.inputs):
        return args
    args = map_leaves(torch.Tensor, lambda x: x.float() if x.dtype == torch.float16 else x, args)
    return (*args[:2], False) if node.op_name in ("_softmax", "_log_softmax") else args  # not from half to float


def _tiled(x: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    if x.shape == shape or not x.numel():
        return x if x.shape == shape else x.new_zeros(shape)
    return x.flatten().repeat(-(-shape.numel() // x.numel()))[: shape.numel()].view(shape)


def _peak_gate(terms: torch.Tensor, states: Sequence[torch.Tensor], weight: torch.Tensor) -> float:
    """The squashed results do not show it. No trial steers the states, so their terms count as of one sign."""
    return peak(terms) + max(peak(hidden.float().abs() @ weight.float().abs()) for hidden in states)
