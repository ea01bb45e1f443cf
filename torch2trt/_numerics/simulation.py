"""Runs the captured graph with one kind of rounding at a time, and measures how far that moves its results."""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from typing import Any, Callable, Collection, Iterable, Iterator, Mapping, Sequence

import torch

from .._base.trees import map_leaves
from .._capture import Capture, Run, run_graph
from .._capture.inputs import drawn, is_varied
from .._ir.graph import Graph, Node, Value
from .._ir.limits import peak
from .._ir.ops import ATTENTION
from .._ir.sides import needed_only_when
from .eager import Given
from .products import Sums, is_product, steps_of_a_score, without_bias
from .rounding import error_of_a_half_sum, rounded_to_half, seeded

Change = Callable[[Node, Any, torch.Tensor], torch.Tensor]
_MOST_GROUPS = 64  # each costs a run from there on, so that the time grows only in step with the graph
REARRANGING = ("view", "_unsafe_view", "permute", "transpose", "t", "squeeze", "unsqueeze", "clone")
_MOST_PARTS = 4  # more are steps or tiles of one kind


def simulations(captured: Capture) -> list[Simulation]:
    """A sample of all zeros says nothing of the real inputs, and errors depend on those. So several kinds are tried."""
    runs = varied_runs(captured)[:1]
    if runs[0] is not captured.runs[0] and any(map(_is_image, runs[0].inputs)):
        runs += [_with_images(runs[0], kind) for kind in ("smooth", "normal")]
    held: dict[Value, torch.Tensor] = {}  # eager has taken the first run's indices, so those are in range
    return [Simulation(captured, run, held) for run in runs]


def varied_runs(captured: Capture) -> list[Run]:
    """Without the sample's, if that is constant. Such a sample ties everywhere."""
    return captured.runs[0 if is_varied(captured.runs[0].inputs) else 1 :]


def in_groups(nodes: Sequence[Node]) -> list[tuple[Node, ...]]:
    size = math.ceil(len(nodes) / _MOST_GROUPS) or 1
    return [tuple(nodes[start : start + size]) for start in range(0, len(nodes), size)]


def _is_image(x: torch.Tensor) -> bool:
    return x.is_floating_point() and x.ndim >= 4


def _with_images(run: Run, kind: str) -> Run:
    generator = torch.Generator().manual_seed(0)
    return replace(run, inputs=[drawn(kind, x, generator) if _is_image(x) else x for x in run.inputs])


class Simulation:
    """Errors are variances, which add. Indices and masks are `held`, so that no near-tie swamps the rest."""

    def __init__(self, captured: Capture, run: Run, held: dict[Value, torch.Tensor], by_parts: bool = True) -> None:
        """`by_parts` judges each part of a concatenated result by its own scale, as boxes and scores need."""
        self._run, self._custom_calls, self._held = run, captured.custom_calls, held
        self.watched = _watched(captured.graph, by_parts)
        self._graph = captured.graph.pruned(self.watched)
        self._used = set(self._graph.used_values())
        self.sums: dict[Node, Sums] = {}
        self.exact = self.results(set(filter(is_product, self._graph.nodes)), self._note)

    def runs_through(self, node: Node) -> bool:
        return node.outputs[0] in self._used

    def error_of_eager_half(self) -> float:
        """Grids and masks are left alone, since a model in half often makes those in float32."""
        in_half: set[Value] = set(self._graph.inputs)
        nodes = set()
        for node in self._graph.nodes:
            if any(x in in_half or x.is_learned for x in node.inputs if x.dtype.is_floating_point):
                nodes.add(node)
                in_half.update(node.outputs)
        return self._error(self.with_rounding(nodes, _in_half))

    def error_of_half_sums(self, products: Collection[Node]) -> float:
        generator = seeded(0)

        def relative_errors(like: torch.Tensor, steps: int) -> torch.Tensor:
            noise = torch.randn(like.shape, generator=generator(like.device), dtype=like.dtype, device=like.device)
            return noise.mul_(error_of_a_half_sum(steps))

        def noisy(node: Node, args: Any, y: torch.Tensor) -> torch.Tensor:
            if node.op is ATTENTION:
                # Eager keeps the scores in float32. Scaling each key moves them as rounding does, in far less memory.
                query, key, *others = args
                y = ATTENTION(query, key * relative_errors(key[..., :1], steps_of_a_score(key)).add_(1), *others)
            # Eager half makes the last rounding too.
            noise = relative_errors(y, max(self.sums[node].steps - 1, 0)).mul_(without_bias(node, args, y))
            return noise.nan_to_num_(0.0, 0.0, 0.0).add_(y)

        return self.error_of(products, noisy)

    def error_of(self, nodes: Collection[Node], change: Change) -> float:
        return self._error(self.results(nodes, change))

    def errors_of_half_sums(self, groups: Sequence[Sequence[Node]]) -> Iterator[float]:
        """Of each group alone."""
        return (rest.error_of_half_sums(group) for group, rest in zip(groups, self.from_each(groups)))

    def from_each(self, groups: Iterable[Sequence[Node]]) -> Iterator[Simulation]:
        """The groups are in the graph's order. What comes before one is exact, so it is run once."""
        rest = self
        for group in groups:
            rest = rest._from(group[0])
            yield rest

    def _from(self, first: Node) -> Simulation:
        place = self._graph.nodes.index(first)
        on_a_side = needed_only_when(self._graph)  # such a node may fail, which only the whole branch excuses
        if any(node.count_made or node in on_a_side for node in self._graph.nodes[:place]):  # a count is not a value
            return self
        rest = copy.copy(self)
        earlier, later = self._graph.split(place)
        rest._graph = earlier
        rest._graph, rest._run = later, replace(self._run, inputs=rest.results((), lambda node, args, y: y))
        return rest

    def _note(self, node: Node, args: Any, y: torch.Tensor) -> torch.Tensor:
        self.sums[node] = Sums(node, args, y)
        return y

    def _error(self, results: Sequence[torch.Tensor]) -> float:
        return math.fsum(map(_relative_variance, results, self.exact))

    def with_rounding(self, nodes: Collection[Node], rounded: Given) -> list[torch.Tensor]:
        return self.results(nodes, lambda node, args, y: rounded(y), rounded)

    def results(self, nodes: Collection[Node], change: Change, rounded: Given | None = None) -> list[torch.Tensor]:
        """The watched values. `change` takes each result of these nodes, and `rounded` each of their operands."""

        def before(node: Node, args: Any) -> Any:
            if rounded and node in nodes:
                return map_leaves(torch.Tensor, rounded, args)
            has_half = any(x.dtype == torch.float16 for x in node.inputs)
            return map_leaves(torch.Tensor, _in_float32, args) if has_half else args

        def after(node: Node, args: Any, results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            decided = _decisions(node, self._used)
            return [
                self._held.setdefault(value, y) if value in decided else change(node, args, y) if node in nodes else y
                for value, y in zip(node.outputs, results)
            ]

        return run_graph(self._graph, self._run.inputs, self._run.lengths, self._custom_calls, after, before)


def _decisions(node: Node, used: Collection[Value]) -> list[Value]:
    """The integers and bools that a node makes of floats."""
    made = [y for y in node.outputs if not y.dtype.is_floating_point and y in used]
    return made if made and any(x.dtype.is_floating_point for x in node.inputs) else []


def _watched(graph: Graph, by_parts: bool) -> list[Value]:
    """The float results, and the scores behind the labels and choices that no product goes on to read."""
    used = set(graph.used_values())
    inside = set(graph.pruned([node.outputs[0] for node in graph.nodes if is_product(node)]).nodes)
    scores = [x for node in graph.nodes if node not in inside and _decisions(node, used) for x in node.inputs]
    makers = {y: node for node in graph.nodes for y in node.outputs} if by_parts else {}
    results = [part for y in graph.outputs for part in _parts(y, makers)]
    return [y for y in dict.fromkeys([*results, *scores]) if y.dtype.is_floating_point and y.constant is None]


def _parts(y: Value, makers: Mapping[Value, Node]) -> list[Value]:
    source = y
    while source in makers and makers[source].op_name in REARRANGING:
        source = makers[source].inputs[0]
    is_joined = source in makers and makers[source].op_name == "cat" and len(makers[source].inputs) <= _MOST_PARTS
    return makers[source].inputs if is_joined else [y]


def _in_float32(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.dtype == torch.float16 else x


def _in_half(x: torch.Tensor) -> torch.Tensor:
    if x.dtype != torch.float32:
        return _in_float32(x)
    rounded = x.clone(memory_format=torch.contiguous_format)
    for piece in rounded.view(-1).split(1 << 22):  # to spare memory
        piece.copy_(rounded_to_half(piece))
    return rounded


def _relative_variance(got: torch.Tensor, want: torch.Tensor) -> float:
    largest = peak(want)
    return float((got - want).float().nan_to_num_(0.0, 0.0, 0.0).div_(largest).square_().mean()) if largest else 0.0
