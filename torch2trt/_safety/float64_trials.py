"""Runs a graph with its float64 as it is, and as float32 would hold it, on the inputs that tell the two apart."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, Callable, Collection, Iterator, List, Sequence

import torch

from .._base.trees import map_leaves
from .._capture import Capture, Run, run_graph
from .._capture.isolation.indices import IndexGuard
from .._ir.graph import Graph, Node, Value
from .._ir.limits import peak
from .._numerics import Rounding, differs
from .._numerics.decisions import ROUNDINGS
from .._numerics.eager import as_in_an_engine, unless_eager_rejects
from .._numerics.full_float32 import full_float32
from .._numerics.tolerances import Scales

VALUES_PER_NEAR_TIE = 1000
_TINY = torch.finfo(torch.float32).tiny
_CROWDING = 128  # of the values' size to their spread
_LEVELS = (0.3, 0.7, 0.9)  # of a flat input, to its peak. A sum of one may happen to be exact
# An engine's are exact where the values are all the same, and torch's in float32 are not.
_CENTRING = ("mean", "native_layer_norm", "native_group_norm", "channel_norm")
_MOST_OF_THE_USUAL = 1e-3
# Several, since float64 itself underflows at the later ones, in a product of many factors.
_FAINT, _FAINTER = (2.0**-2, 2.0**-4, 2.0**-10), (2.0**-20, 2.0**-26, 2.0**-32, 2.0**-40)

Differing = Callable[[Graph, Capture, Run], List[Value]]


def unlimited(graph: Graph, run: Run, numbers: Sequence[int]) -> Iterator[tuple[Run, Differing]]:
    """Inputs that no limit tells from the run's, each with the way to find the outputs that it spoils."""

    def changed(label: str, change: Callable[[torch.Tensor], torch.Tensor], which: Sequence[int] = numbers) -> Run:
        return replace(_changed(run, which, change), label=label)

    if not numbers:
        return
    if narrow := [n for n in numbers if graph.inputs[n].dtype != torch.float64]:  # each call checks the others' digits
        yield changed("values that lie close together", _crowded, narrow), differs_on
    for level in _LEVELS:
        yield changed("values that are all the same", partial(_flat, level)), partial(_differs_visibly_on, run)
    for scale in (*_FAINT, _FAINTER[0]):
        yield changed("smaller values", partial(_faint, scale)), partial(_underflows_on, scale in _FAINTER)


def least_scale(graph: Graph, captured: Capture, run: Run, numbers: Sequence[int]) -> float:
    """By which the inputs may shrink before underflow shows, or 0 if it never does."""
    for safe, scale in zip(_FAINTER, _FAINTER[1:]):
        if _underflows_on(True, graph, captured, _changed(run, numbers, partial(_faint, scale))):
            return safe
    return 0.0


def _changed(run: Run, numbers: Sequence[int], change: Callable[[torch.Tensor], torch.Tensor]) -> Run:
    return replace(run, inputs=[change(x) if n in numbers else x for n, x in enumerate(run.inputs)])


def _crowded(x: torch.Tensor) -> torch.Tensor:
    """A difference bears such values, and a variance from a mean of squares does not."""
    values = x[x.isfinite()].double()
    if not (spread := float(values.std()) if len(values) > 1 else 0):
        return x
    top = values[values.abs().argmax()]
    y = top + (x.double() - top) * min(1, float(top.abs()) / spread / _CROWDING)
    return (y if x.is_floating_point() else y.round()).to(x.dtype)


def _flat(level: float, x: torch.Tensor) -> torch.Tensor:
    return torch.full_like(x, level * peak(x), dtype=torch.float32).to(x.dtype)


def _faint(scale: float, x: torch.Tensor) -> torch.Tensor:
    return x * scale if x.is_floating_point() else ((x.double().abs() * scale).ceil() * x.sign()).to(x.dtype)


def moved(run: Run, numbers: Sequence[int], room: float) -> list[Run]:
    """With larger inputs: stretched, and shifted either way, so that their differences have fewer digits."""

    def shifted(x: torch.Tensor, direction: int) -> torch.Tensor:
        y = x.double() + direction * room if direction else x.double() * (1 + room / (peak(x) or 1))
        bounds = torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(x.dtype)
        return torch.where(y.isfinite(), y.clamp(float(bounds.min), float(bounds.max)), y).to(x.dtype)

    return [_changed(run, numbers, partial(shifted, direction=direction)) for direction in (0, 1, -1)]


def differs_on(graph: Graph, captured: Capture, run: Run) -> list[Value]:
    """The outputs that float32 changes by more than its own rounding."""
    return [y for y, got, want in _both_ways(graph, captured, run) if not _agree(got, want)]


def _differs_visibly_on(usual: Run, graph: Graph, captured: Capture, run: Run) -> list[Value]:
    """Flat inputs leave rounding error alone in many a result, and tie every choice. Only usual sizes count here."""
    floats = ((y, got, want) for y, got, want in _both_ways(graph, captured, run, _CENTRING) if got.shape == want.shape)
    errors = ((y, peak(got - want), peak(want)) for y, got, want in floats if y.dtype.is_floating_point)
    suspects = [(y, error) for y, error, size in errors if error > _MOST_OF_THE_USUAL * size]
    sizes = {y: peak(want) for y, _, want in _both_ways(graph, captured, usual)} if suspects else {}
    return [y for y, error in suspects if error > _MOST_OF_THE_USUAL * sizes.get(y, 0)]


def _underflows_on(may_vanish: bool, graph: Graph, captured: Capture, run: Run) -> list[Value]:
    """With all of float64's digits, so that no tie is broken. A result that `may_vanish` can be too small itself.

    A choice among values that have all vanished may be right by chance, so those values count as results too.
    """
    choosers = (node for node in graph.nodes if any(not y.dtype.is_floating_point for y in node.outputs))
    scores = (x for node in choosers for x in node.inputs if x.dtype == torch.float64 and x.constant is None)
    graph = replace(graph, outputs=[*graph.outputs, *scores])

    def flushed(x: torch.Tensor) -> torch.Tensor:
        return x.masked_fill(x.abs() < _TINY, 0) if x.dtype == torch.float64 else x

    call = graph, run.inputs, run.lengths, captured.custom_calls
    with unless_eager_rejects(), full_float32(), IndexGuard():  # type: ignore[no-untyped-call]
        wanted = run_graph(*call, as_in_an_engine)
        results = run_graph(*call, lambda *step: list(map(flushed, as_in_an_engine(*step))))
        pairs = zip(results, map(flushed, wanted) if may_vanish else wanted)
        return [y for y, (got, want) in zip(graph.outputs, pairs) if not _agree(got, want)]
    return []


def _both_ways(
    graph: Graph, captured: Capture, run: Run, exact: Collection[str] = ()
) -> list[tuple[Value, torch.Tensor, torch.Tensor]]:
    """Each output, in float32 and then as in eager. Of the `exact` ops, only operands and results are rounded."""

    def narrowed(tree: Any) -> Any:
        return map_leaves(torch.Tensor, lambda x: x.float() if x.dtype == torch.float64 else x, tree)

    rounded: dict[Node, torch.Tensor] = {}

    def noted(node: Node, args: Any, results: Sequence[torch.Tensor]) -> Any:
        if node.op_name in ROUNDINGS and results[0].dtype == torch.float64:
            rounded[node] = results[0].float()
        return as_in_an_engine(node, args, results)

    def before(node: Node, args: Any) -> Any:
        is_exact = node.is_exact and node.op_name in exact
        return map_leaves(torch.Tensor, torch.Tensor.double, narrowed(args)) if is_exact else narrowed(args)

    def after(node: Node, args: Any, results: Sequence[torch.Tensor]) -> Any:
        results = narrowed(as_in_an_engine(node, args, results))
        want = rounded.pop(node, None)
        return [want] if want is not None and _are_near_ties(results[0], want) else results

    call = graph, run.inputs, run.lengths, captured.custom_calls
    with unless_eager_rejects(), full_float32(), IndexGuard():  # type: ignore[no-untyped-call]
        wanted = run_graph(*call, noted)
        return list(zip(graph.outputs, run_graph(*call, after, before), wanted))
    return []


def _are_near_ties(got: torch.Tensor, want: torch.Tensor) -> bool:
    """Whether only a few values were rounded to the next whole number, as some in any large image are."""
    if got.shape != want.shape:
        return False
    steps = (got - want)[differs(got, want)].abs()
    return len(steps) <= want.numel() // VALUES_PER_NEAR_TIE and bool((steps == 1).all())


def _agree(got: torch.Tensor, want: torch.Tensor) -> bool:
    if got.shape != want.shape:
        return False
    is_other = differs(got, want)
    if not want.is_floating_point():
        return int(is_other.sum()) <= want.numel() // VALUES_PER_NEAR_TIE
    like = want.float() if want.dtype == torch.float64 else want
    tolerance = Scales(like, Rounding("float32")).tolerances((), ())
    return not (is_other & ~((got.double() - want.double()).abs() <= tolerance)).any()
