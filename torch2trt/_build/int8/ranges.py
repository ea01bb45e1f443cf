"""Measures the range of each product's activations, and marks them for Q/DQ layers."""

from __future__ import annotations

from typing import Any, Collection, Iterable, Sequence

import torch

from ..._capture import Capture, run_graph
from ..._ir.graph import Graph, Node, Value
from ..._ir.ops import BATCH_NORM, define
from ..._ir.signature import Input, axis_lengths
from ..._lower.operators import LARGEST_STEP
from .cache import CalibrationCache
from .choice import weighted_operand

QUANTIZED = define("quantized(Tensor x, float limit) -> Tensor", None, lambda x, limit: torch.empty_like(x))
_BINS_PER_OCTAVE, _OCTAVES = 16, 128  # around 1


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
    limits = cache.read()
    if limits is None:
        limits = [_limit(counts, clips) for counts in _histograms(graph, captured, ports, batches, values)]
        cache.write(limits)
    return _marked(graph, {x: limit for x, limit in zip(values, limits) if limit}, kept)


def _histograms(
    graph: Graph,
    captured: Capture,
    ports: Sequence[Input],
    batches: Iterable[Sequence[torch.Tensor]],
    values: Sequence[Value],
) -> list[torch.Tensor]:
    """Of the magnitudes' logarithms, which need no first pass to find their range."""
    bins = _BINS_PER_OCTAVE * _OCTAVES
    histograms = {x: torch.zeros(bins, dtype=torch.float64, device="cpu") for x in values}

    def count(made: Sequence[Value], tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        for value, x in zip(made, tensors):
            if value in histograms:
                places = (x[x.isfinite() & (x != 0)].float().abs().log2() * _BINS_PER_OCTAVE).ceil() + bins // 2
                histograms[value] += places.clamp(0, bins - 1).long().bincount(minlength=bins).cpu()
        return tensors

    def after(node: Node, args: Any, results: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return count(node.outputs, results)

    for batch in batches:
        lengths = axis_lengths(ports, [x.shape for x in batch])
        run_graph(graph, count(graph.inputs, batch), lengths, captured.custom_calls, after)
    return list(histograms.values())


def _limit(counts: torch.Tensor, clips: bool) -> float:
    """The one with the least squared error, of rounding below it and clipping above. 0 if there were only zeros."""
    (places,) = counts.nonzero(as_tuple=True)
    if not len(places):
        return 0.0
    sizes = 2.0 ** ((places.double() - len(counts) // 2) / _BINS_PER_OCTAVE)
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
