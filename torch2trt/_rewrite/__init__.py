"""Rewrite: from the captured graph to one that is ready to lower."""

from __future__ import annotations

from .._capture import Capture
from .._graph import Graph
from .._lower.context import Conversion
from .._registry import fusions
from .decompose import decomposed
from .fold import folded
from .precision import assign_precisions


def simplified(captured: Capture) -> Graph:
    """The part that needs no TensorRT."""
    return folded(decomposed(folded(captured.graph), captured.symbols))


def rewrite(captured: Capture, conversion: Conversion) -> Graph:
    graph = simplified(captured)
    for fuse in fusions():
        graph = fuse(graph, conversion).pruned()
    assign_precisions(graph, conversion.arguments["fp16_mode"])
    return graph
