"""Measures the range of each product's activations, and marks them for Q/DQ layers."""

from __future__ import annotations

from typing import Collection, Iterable, Sequence

import torch

from ..._capture import Capture, run_graph
from ..._ir.graph import Graph, Node, Value
from ..._ir.ops import BATCH_NORM, define
from ..._ir.signature import Input, axis_lengths
from ..._lower.operators import LARGEST_STEP
from .cache import CalibrationCache
from .choice import weighted_operand

QUANTIZED = define("quantized(Tensor x, float limit) -> Tensor", None, lambda x, limit: torch.empty_like(x))
_BINS_PER_OCTAVE = 16
_BINS = 128 * _BINS_PER_OCTAVE  # around 1


def with_ranges(
    graph: Graph,
    captured: Capture,
    ports: Sequence[Input],
    batches: Iterable[Sequence[torch.Tensor]],
    cache: CalibrationCache,
    clips: bool,
    kept: Collection[str] = (),
) -> Graph:
    """`graph` is the captured one with its constants folded. Without `clips`, each range takes in every value.

    The `kept` submodules are measured too, so that one cache serves whichever those are.
    """
    operands = dict.fromkeys(filter(None, map(weighted_operand, graph.nodes)))
    values = [x for x in operands if not any(map(captured.symbols.is_counted, x.shape))]
    histograms = {x: torch.zeros(_BINS, dtype=torch.float64, device="cpu") for x in values}

    def count(made: Sequence[Value], tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        for value, x in zip(made, tensors):
            if value in histograms:
                histograms[value] += _histogram(x)
        return tensors

    if (limits := cache.read()) is None:
        for batch in batches:
            count(graph.inputs, batch)
            lengths = axis_lengths(ports, [x.shape for x in batch])
            run_graph(graph, batch, lengths, captured.custom_calls, lambda node, _, made: count(node.outputs, made))
        limits = [_limit(counts, clips) for counts in histograms.values()]
        cache.write(limits)
    return _marked(graph, {x: limit for x, limit in zip(values, limits) if limit}, kept)


def _histogram(x: torch.Tensor) -> torch.Tensor:
    """Of the magnitudes' logarithms, which need no first pass to find their range."""
    places = (x[x.isfinite() & (x != 0)].float().abs().log2() * _BINS_PER_OCTAVE).ceil() + _BINS // 2
    return places.clamp(0, _BINS - 1).long().bincount(minlength=_BINS).cpu()


def _limit(counts: torch.Tensor, clips: bool) -> float:
    """The one with the least squared error, of rounding below it and clipping above. 0 if there were only zeros."""
    (places,) = counts.nonzero(as_tuple=True)
    if not len(places):
        return 0.0
    sizes = 2.0 ** ((places.double() - _BINS // 2) / _BINS_PER_OCTAVE)
    limits = sizes[:, None]
    rounding = torch.minimum(sizes**2, (limits / LARGEST_STEP) ** 2 / 12)
    errors = torch.where(sizes > limits, (sizes - limits) ** 2, rounding) @ counts[places]
    return float(sizes[errors.argmin() if clips else -1])


def _marked(graph: Graph, limits: dict[Value, float], kept: Collection[str]) -> Graph:
    # A batch norm is folded into the convolution before it.
    normed = {node.args[0] for node in graph.nodes if node.op is BATCH_NORM and node.location.submodule in kept}
    twins: dict[Value, Value] = {}

    def mark(node: Node) -> tuple[list[Node], list[Value]]:
        x, added = weighted_operand(node), []
        if x is None or x not in limits or node.location.submodule in kept or node.outputs[0] in normed:
            return [node], node.outputs
        if x not in twins:
            twins[x] = Value(x.shape, x.dtype, x.device)
            added = [Node(QUANTIZED, (x, limits[x]), {}, [twins[x]], node.location)]
        return [*added, node.with_values({x: twins[x]})], node.outputs

    return graph.replaced(mark)
