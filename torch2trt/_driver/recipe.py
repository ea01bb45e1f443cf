"""What a refittable engine keeps of its conversion, so that other weights can be lowered to the same network."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Iterable

from .._build.building import Build
from .._build.outline import outline
from .._build.request import Request
from .._capture import Capture, tf32

_KEYWORDS = (
    *("fp16_mode", "widen_sums", "resize", "plugins", "keep_network", "build_cache", "for_profiling"),
    *("max_workspace_size", "workspace_limit", "optimization_level", "avg_timing_iterations"),
)
_SETS = ("infinite", "checked_masks", "beyond_half", "near_poles")  # of `Safeguards`


@dataclass(frozen=True)
class Recipe:
    """Plain containers, which a checkpoint holds as they are. A node is known by its place in the captured graph."""

    keywords: dict[str, Any]  # after any fallback
    may_have_islands: bool
    edges_between_fences: int | None
    kept: list[str]
    nodes: dict[str, list[int]]  # those that each decision was made for
    non_finite: dict[int, str]
    checked: dict[int, float]
    is_called_by_name: bool
    sample_shapes: list[list[int]]
    allows_tf32: list[bool]
    operations: list[str]
    layers: list[list[Any]]  # the network's outline

    @staticmethod
    def of(build: Build) -> Recipe:
        request = build.request
        options, safeguards, nodes = request.options, request.safeguards, request.captured.graph.nodes

        def places(origins: Iterable[int]) -> list[int]:
            wanted = set(origins)
            return [place for place, node in enumerate(nodes) if node.origin in wanted]

        def by_place(entries: dict[int, Any]) -> dict[int, Any]:
            return {place: entries[nodes[place].origin] for place in places(entries)}

        decisions = {name: places(getattr(safeguards, name)) for name in _SETS}
        decisions["to_widen"] = places(location.origin for location in request.to_widen)
        decisions["unbuilt_resizes"] = places(node.origin for node in nodes if node.location in options.unbuilt_resizes)
        decisions["islands"] = places(options.islands)
        return Recipe(
            {name: getattr(options, name) for name in _KEYWORDS},
            options.may_have_islands,
            options.edges_between_fences,
            sorted(request.kept),
            decisions,
            by_place(safeguards.non_finite),
            by_place(safeguards.checked),
            request.structure.tree[0] == "dict",
            sample_shapes(request),
            allows_tf32(),
            operations_of(request.captured),
            [list(layer) for layer in outline(build.engine.network)],
        )

    def with_decisions(self, request: Request) -> Request:
        """For a request with the same operations, before its safeguards are measured."""
        to_widen, unbuilt, islands = (
            [request.captured.graph.nodes[place].location for place in self.nodes[name]]
            for name in ("to_widen", "unbuilt_resizes", "islands")
        )
        request = request.changed(may_have_islands=self.may_have_islands, unbuilt_resizes=frozenset(unbuilt))
        request = request.changed(islands=frozenset(location.origin for location in islands))
        request = request.changed(edges_between_fences=self.edges_between_fences)
        return replace(request, kept=frozenset(self.kept), to_widen=to_widen)

    def with_earlier_safeguards(self, request: Request) -> Request:
        """One that the new weights do not need is harmless, and is in the engine. The limits are the new ones alone."""
        new, origins = request.safeguards, [node.origin for node in request.captured.graph.nodes]
        # An exact form would displace a check that is needed now.
        exact = {origins[place]: text for place, text in self.non_finite.items() if origins[place] not in new.checked}
        both = replace(
            new,
            non_finite={**exact, **new.non_finite},
            checked={**{origins[place]: limit for place, limit in self.checked.items()}, **new.checked},
            **{name: getattr(new, name) | {origins[place] for place in self.nodes[name]} for name in _SETS},
        )
        return replace(request, safeguards=both)


def operations_of(captured: Capture) -> list[str]:
    """One line for each node, and a last one for the result and the state."""
    graph, structure, state = captured.graph, captured.output_structure, [slot.name for slot in captured.state]
    result = f"the result {', '.join(map(str, graph.outputs))}, nested as {structure and structure.schema()}"
    return [*map(str, graph.nodes), result + f", with the state {state}" * bool(state)]


def sample_shapes(request: Request) -> list[list[int]]:
    return [list(x.shape) for x in request.samples]


def allows_tf32() -> list[bool]:
    return [tf32.eager_allows_convolutions(), tf32.eager_allows_matrix_products()]
