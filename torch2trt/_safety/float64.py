"""An engine computes float64 in float32. This finds whether that shows, and from which magnitude of the inputs it does.

The graph runs both ways in PyTorch. They are compared where the float64 values end: in a result, or in another dtype.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Mapping, Sequence

import torch

from .._base.errors import ConversionError
from .._capture import Capture
from .._capture.inputs import is_varied
from .._ir.dtypes import LARGEST_EXACT
from .._ir.graph import Graph, Node, Value
from .._ir.limits import Limit, peak
from .._ir.schemas import scalar_operands
from .._numerics.simulation import varied_runs
from . import ops, roles
from .float64_trials import VALUES_PER_NEAR_TIE, differs_on, least_scale, moved, unlimited
from .whole_numbers import DRAWS, Tie, first_tie

_FLOAT32 = torch.finfo(torch.float32)
_LARGEST = float(LARGEST_EXACT)
_RUNGS = [4.0**power for power in range(13)]
_DRAWN_UP_TO = DRAWS - 1.0  # of the whole numbers that are tried. Its halves pass through 255
_CHOOSERS = ("amax", "amin", "max", "min", "topk", "sort")
_ADVICE = (
    "TensorRT has no float64, so an engine computes it in float32. Do this step before the converted module, such as "
    "taking an origin off times or coordinates, or call .float() first if float32 is enough."
)
_ADVICE_FOR_TIES = (
    "TensorRT has no float64. Do this step outside the converted module. If it may round otherwise than it does now, "
    "keep to integers, as in n * 7 // 10, or make its tensors and constants float32."
)


def with_float64_limits(graph: Graph, captured: Capture, limits: dict[int, Limit]) -> dict[int, Limit]:
    """Raises if float32 is not enough for the samples themselves."""
    graph = graph.pruned(_ends(graph))
    if not graph.outputs:
        return limits
    numbers = [n for n, x in enumerate(graph.inputs) if x.dtype != torch.bool and roles.reaches_floats(graph, x)]
    numbers = [n for n in numbers if graph.inputs[n] in graph.used_values()]
    _check_samples(graph, captured, numbers)
    sample, run = captured.runs[:2]  # the second has no constant input, whose differences would all be 0
    is_scalable = not any((ops.is_opaque(n) and not n.count_made) or ops.works_by_values(n) for n in graph.nodes)
    room = 0.0
    for rung in _RUNGS if is_scalable else ():
        if any(differs_on(graph, captured, other) for other in moved(run, numbers, rung)):
            break
        room = rung
    found, floats, fading = dict(limits), {}, least_scale(graph, captured, run, numbers) if is_scalable else 0.0
    for number in numbers:
        x, limit = run.inputs[number], limits.get(number, Limit(_FLOAT32.max))
        given = peak(sample.inputs[number])
        seen = max(peak(x), given if is_varied([sample.inputs[number]]) else min(given, 1))
        magnitude = min(seen + (room if is_scalable else seen / 2), limit.magnitude, max(_LARGEST, seen))
        if x.is_floating_point() or magnitude < torch.iinfo(x.dtype).max:
            found[number] = replace(limit, magnitude=magnitude, is_for_float64=True)
        if x.is_floating_point():
            found[number] = replace(found[number], least=fading * peak(x))
            floats[number] = min(seen, magnitude)
    found = _below_ties(graph, captured, found, floats)
    for number in filter(found.__contains__, numbers):
        if (given := peak(sample.inputs[number])) > found[number].magnitude:
            raise ConversionError(
                f"Input {number} holds {given:.6g} throughout, and for values that vary, float32 is enough only up to "
                f"{found[number].magnitude:.6g}.\n{_ADVICE}"
            )
    return found


def _below_ties(
    graph: Graph, captured: Capture, limits: dict[int, Limit], seen: Mapping[int, float]
) -> dict[int, Limit]:
    """Whatever a float input's sample holds, a call may bring pixels. Its limit ends before any that would be tied."""
    most = {n: limits[n].magnitude for n in seen}
    while most and (tie := _tie(graph, captured, most)):
        if most == seen:
            raise _refusal_of(tie)
        top = min(max(most[n] for n in seen if most[n] > seen[n]), _DRAWN_UP_TO)
        most = {n: max(seen[n], min(most[n], top // 2)) for n in seen}
    return {**limits, **{n: replace(limits[n], magnitude=most[n]) for n in most}}


def _tie(graph: Graph, captured: Capture, most: Mapping[int, float]) -> Tie | None:
    whole = {graph.inputs[number]: magnitude for number, magnitude in most.items()}
    return first_tie(graph, captured.symbols.ranges, captured.runs[0].lengths, VALUES_PER_NEAR_TIE, whole)


def _refusal_of(tie: Tie) -> ConversionError:
    return ConversionError(
        f"{tie.node} needs float64 to round some whole numbers {tie.node.location.with_source()}\n"
        f"It gives {tie.in_float32} in float32 and {tie.in_eager} in float64. {_ADVICE_FOR_TIES}"
    )


def _ends(graph: Graph) -> list[Value]:
    """A float64 input that is only moved and then made float32 is exactly as in eager, so that is no end."""
    computed: set[Value] = set()
    ends = [y for y in graph.outputs if y.dtype == torch.float64 and y.constant is None]
    used = set(graph.used_values())
    for node in graph.nodes:
        wide = [x for x in node.inputs if x.dtype == torch.float64 and (x.constant is None or x.shape)]
        only_moves = node.op_name in ops.COPIES | ops.PICKS and node.op_name not in _CHOOSERS
        is_exact = only_moves and computed.isdisjoint(wide)
        for y in filter(used.__contains__, node.outputs):
            if y.dtype == torch.float64:
                computed.update([] if is_exact else [y])
            elif wide and not (is_exact and y.dtype.is_floating_point):
                ends.append(y)
    return list(dict.fromkeys(ends))


def _check_samples(graph: Graph, captured: Capture, numbers: Sequence[int]) -> None:
    for node in graph.nodes:
        is_wide = any(x.dtype == torch.float64 and x.constant is None for x in (*node.inputs, *node.outputs))
        for number in scalar_operands(node.op, node.args, node.kwargs) if is_wide else ():
            if isinstance(number, float) and (
                0 < abs(number) < _FLOAT32.tiny or _FLOAT32.max < abs(number) < torch.inf
            ):
                raise _refusal(node, f"is given {number:g}, which float32 cannot hold")
    everything = graph.pruned([y for node in graph.nodes for y in node.outputs if y in graph.used_values()])
    is_of_numbers = all(x.numel() == 1 for x in captured.runs[0].inputs)  # which only seem to be constant
    runs = captured.runs if is_of_numbers else varied_runs(captured)
    for run, differing in [*((run, differs_on) for run in runs), *unlimited(graph, captured.runs[1], numbers)]:
        if found := differing(graph, captured, run):
            first = [*differing(everything, captured, run), *found][0]
            node = next(node for node in graph.nodes if first in (*node.outputs, *node.inputs))
            raise _refusal(node, f"needs more than float32's precision or range on {run.label}")
    if tie := _tie(graph, captured, {}):
        raise _refusal_of(tie)
    for number in numbers:
        x = captured.runs[0].inputs[number]
        if x.element_size() > 2 and x.dtype != torch.float32 and peak(x) > _LARGEST:
            raise ConversionError(
                f"Input {number} holds {peak(x):.6g} and is used in float64. Beyond {_LARGEST:.0f}, float32 does not "
                f"even tell whole numbers apart.\n{_ADVICE}"
            )


def _refusal(node: Node, fault: str) -> ConversionError:
    return ConversionError(f"{node} {fault}. It is {node.location.with_source()}\n{_ADVICE}")
