"""Chooses the shapes at which a graph with dynamic axes is looked at."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from .._capture import Capture, Run
from .._capture.inputs import fresh_values
from .._ir.graph import Graph, Node, Value
from .._ir.sizes import Lengths, Size, evaluate
from . import ops
from .trials import Trials

_WIDE_VIEW = 224
_INTO_PLACES = ("scatter_add", "scatter_reduce", "index_add", "index_reduce", "index_put", "bincount")


def other_runs(captured: Capture) -> list[Run]:
    """The rehearsals at other shapes than the sample's, where a length of 1 may make NaN."""
    axes = _axes_of(captured.graph.inputs)
    return [run for run in captured.runs if any(run.lengths[axis] != captured.runs[0].lengths[axis] for axis in axes)]


def trials_at_the_greatest(graph: Graph, captured: Capture) -> Trials | None:
    """None unless some value grows with a dynamic length, as a sum along it does.

    The model may end before its range does, as at the last row of a table of positions. Calls beyond that raise.
    """
    tried = partial(_tried, graph, captured)
    greatest = {axis: captured.symbols.ranges.bounds[axis][1] for axis in _axes_of(graph.inputs)}
    longer = {axis for axis, length in greatest.items() if length > captured.runs[0].lengths[axis]}
    if not any(longer & _grows_with(node) for node in graph.nodes):
        return None
    if found := tried(greatest):
        return found
    reached = {axis: captured.runs[0].lengths[axis] for axis in greatest}
    for axis in sorted(longer):
        length, rejected = greatest[axis], greatest[axis] + 1
        while length > reached[axis]:
            if trials := tried({**reached, axis: length}):
                found, reached[axis] = trials, length
            else:
                rejected = length
            length = (reached[axis] + rejected) // 2
    return found


def trials_with_a_wide_view(graph: Graph, captured: Capture, trials: Trials) -> Trials:
    """These, or some on larger images. A deep layer's worst input fills all that it sees."""
    sides = {axis for x in graph.inputs if len(x.shape) > 2 for axis in _axes_of([replace(x, shape=x.shape[2:])])}
    most = {axis: min(captured.symbols.ranges.bounds[axis][1], _WIDE_VIEW) for axis in sides}
    longer = {axis: length for axis, length in most.items() if length > trials.lengths[axis]}
    if not longer or all(node.op_name != "convolution" for node in graph.nodes):
        return trials
    return _tried(graph, captured, {**trials.lengths, **longer}) or trials


def _tried(graph: Graph, captured: Capture, lengths: Lengths) -> Trials | None:
    shapes = [[evaluate(length, lengths) for length in x.shape] for x in graph.inputs]
    run = Run("max_shapes", fresh_values(captured.runs[0].inputs, shapes), lengths)
    return Trials.if_possible(graph, run, captured.custom_calls)


def smallest_lengths(captured: Capture) -> Lengths:
    return {axis: min(run.lengths[axis] for run in captured.runs) for axis in _axes_of(captured.graph.inputs)}


def _grows_with(node: Node) -> set[str]:
    name = node.op_name
    if name in ("arange", "full", "full_like", "scalar_tensor") or ops.is_pointwise(node):
        return set().union(*(size.axes for size in node.sizes))
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        depth = node.args[-1].shape[-2]
        return set(depth.axes) if isinstance(depth, Size) else set()
    if name == "recurrence":  # the other kinds squash their state
        return _axes_of(node.inputs) if "rnn_relu" in node.args else set()
    if name in ("cumsum", "cumprod", "fft_of_parts", *_INTO_PLACES):
        return _axes_of(node.inputs)
    is_a_total = name in ("sum", "prod", "linalg_vector_norm", "convolution")
    return _axes_of(node.inputs) - _axes_of(node.outputs) if is_a_total else set()


def _axes_of(values: list[Value]) -> set[str]:
    return {axis for x in values for length in x.shape if isinstance(length, Size) for axis in length.axes}
