"""Rewrite: from the captured graph to one that is ready to lower."""

from __future__ import annotations

from dataclasses import replace
from typing import Collection

from .._base.errors import Location
from .._capture import Capture
from .._ir.environment import Environment
from .._ir.graph import Graph
from .._ir.registry import fused
from .decompose import decomposed
from .fold import folded
from .padded import Padded, padded
from .precision import assign_precisions


def simplified(captured: Capture) -> Padded:
    """The part that needs no TensorRT."""
    graph = folded(decomposed(folded(captured.graph), captured.symbols))
    result = padded(graph, captured.symbols, captured.count_conditions)
    return (
        result if result.graph is graph else replace(result, graph=folded(decomposed(result.graph, captured.symbols)))
    )


def rewrite(
    captured: Capture,
    conversion: Environment,
    in_half: bool,
    kept: Collection[str] = (),
    to_widen: Collection[Location] = (),
) -> Padded:
    """`kept` are the submodules that stay in float32, and `to_widen` the products that must add in it."""
    result = simplified(captured)
    kept_values = {y for node in result.graph.nodes if node.location.submodule in kept for y in node.outputs}
    result.graph = fused(result.graph, conversion)
    for node in result.graph.nodes:
        # A fused node has the location of one of its parts, and the results of the last.
        node.is_kept = node.location.submodule in kept or not kept_values.isdisjoint(node.outputs)
    assign_precisions(result.graph, in_half, to_widen, conversion.safeguards.beyond_half)
    return result


def as_computed(captured: Capture, in_half: bool, kept: Collection[str]) -> Graph:
    """A graph that PyTorch can run, whose values are those that the engine computes, in the same precisions."""
    graph = fused(folded(decomposed(folded(captured.graph), captured.symbols)), conversion=None)
    for node in graph.nodes:
        node.is_kept = node.location.submodule in kept
    assign_precisions(graph, in_half)
    return graph
