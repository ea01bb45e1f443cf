"""Builds a graph's islands as float32 engines of their own, which a plugin runs inside the half-precision one.

This is for `quirks.OFFERS_LARGE_REGIONS_ONLY_IN_HALF`. It also spares the outer network its algorithm selector, with
which the builder ignores its saved timings.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Mapping, Sequence

import torch

from .. import _trt
from .._base.errors import BuildError, Problem
from .._ir.environment import Environment
from .._ir.graph import Graph, Node
from .._ir.ports import Input
from .._ir.routes import Route
from .._ir.sides import needed_only_when
from .._ir.sizes import Dim, Size, evaluate
from .._lower import Lowering, Step
from .._lower.layers import Tensor, storage_dtype
from .._lower.net import Net
from .._lower.unconvertible import check
from .._trt import quirks
from .._trt.plugins import library
from .._trt.plugins.inner_engine import FIXED, InnerEngine, Layout
from . import engine_cache, tf32, timing_cache
from .builder import build, configure
from .outline import outline
from .request import Request

_PASSED_AS = {torch.bool: torch.int32, torch.float16: torch.float32}
_REASON = "it is an engine of its own, so that it stays in float32 beside half precision"


def is_possible(request: Request, env: Environment) -> bool:
    is_ours = request.may_have_float32_parts and not request.on_lowered
    is_allowed = request.options.plugins is not False and request.options.may_have_islands
    return bool(is_ours and is_allowed and quirks.OFFERS_LARGE_REGIONS_ONLY_IN_HALF and env.is_for_this_gpu)


def has_plugin() -> bool:
    """The library is built now, if need be."""
    try:
        return bool(library.load([library.INNER_ENGINE]))
    except library.Unavailable:
        return False


@dataclass
class Islands:
    """Lowers a graph that is in parts, of which every second one becomes an inner engine."""

    outer: Lowering
    request: Request
    builder: Any
    messages: list[str]
    is_cached: bool

    def add(self, graph: Graph, parts: Sequence[list[Node]]) -> list[Net]:
        """Returns the inner networks."""
        graph = replace(graph, nodes=[node for part in parts for node in part])
        skipped, on_one_side, nets = check(graph), needed_only_when(graph), []
        conditions = {x for when in on_one_side.values() for way in when for x, _ in way}
        self.outer.add_inputs(graph, [port.name for port in self.request.ports])
        for place, part in enumerate(parts):
            if place % 2:
                later = {x for nodes in parts[place + 1 :] for node in nodes for x in node.inputs}
                later.update(graph.outputs, conditions)
                island = Graph.of(part, [y for node in part for y in node.outputs if y in later])
                nets.append(self._add_island(island, skipped, has_siblings=len(parts) > 3))
            else:
                self.outer.add_part(part, skipped)
        self._stop_at_problems()
        self.outer.excuse_checks(on_one_side)
        return nets

    def _stop_at_problems(self) -> None:
        """The whole network reports them, if it has them too."""
        if self.outer.problems:
            raise BuildError("a node was refused")

    def _add_island(self, island: Graph, skipped: Mapping[Node, Problem], has_siblings: bool) -> Net:
        outer, net, where = self.outer, self.outer.net, island.nodes[0].location
        digest = engine_cache.graph_digest(island) if self.is_cached else None
        inner = outer.into(Net(_trt.create_network(self.builder), False, self.messages, net.ranges, net.env))
        inner.net.carriers[torch.float16] = torch.float32
        net.label = inner.net.label = "input of a float32 part"
        sources = list(map(outer.tensor_of, island.inputs))
        operands = [_passable(net, x) for x in sources]
        own = [length for x in operands for length in x.shape]
        axes = [axis for axis in _axes_of(island) if axis not in own]
        given = [_add_input(inner.net, x) for x in operands]
        given_axes = [_add_input(inner.net, Tensor(torch.float32, (axis,))) for axis in axes]
        inner.net.take_weights = partial(_weights_from_outside, net, inner.net, operands, given)
        for value, x, like in zip(island.inputs, given, sources):
            inner.bind(value, _restored(inner.net, x, like))

        first_step, checks = len(outer.steps), [(each, len(each)) for each in (net.magnitudes, net.index_faults)]
        inner.add_part(island.nodes, skipped)
        steps = outer.steps[first_step:]
        outer.steps[first_step:] = [replace(step, layers=range(0)) for step in steps]  # none is in the outer network
        self._stop_at_problems()

        made = [*map(inner.tensor_of, island.outputs), *(y for each, first in checks for y in each[first:])]
        results = [_passable(inner.net, y) for y in made]
        for number, y in enumerate(results):
            inner.mark(y, f"output {number}")
        ports = []
        for number, x in enumerate([*given, *given_axes]):
            x.handle.name = f"input {number}"
            ports.append(_port(net, x.handle.name, x))
        if digest and net.shields_weights:  # so that a refit builds nothing
            digest = repr([(layer.form, layer.weights) for layer in outline(inner.net.network)])
        key = digest and repr((digest, [(x.limit, x.within) for x in sources], net.ranges))
        plan = self._plan(inner.net, steps, ports, key)

        lengths = [*axes, *(n for y in results for n in y.shape if isinstance(n, Size) and n not in own)]
        nothing = torch.empty(0, device="cpu")
        carriers = [net.reshape(net.constant(nothing), [0, length]) for length in dict.fromkeys(lengths)]
        shapes = [[_source(length, [*operands, *carriers]) for length in y.shape] for y in results]
        options = self.request.options
        shares_memory = has_siblings and options.workspace_limit is None and options.max_workspace_size is None
        layout = Layout(len(operands), len(carriers), shapes, shares_memory)
        built = InnerEngine(plan, layout, inner.net.network, inner.net.arrays)

        net.label = f"float32 part {built.digest[:8]}"  # the outer engine is cached by its layers' names
        handles = _add_plugin(net, built, [*operands, *carriers])
        returned = (
            _restored(net, net.with_shape(Tensor(y.dtype, (), handle), y.shape), like)
            for handle, y, like in zip(handles, results, made)
        )
        for value in island.outputs:
            y = next(returned)
            outer.bind(value, net.cast(y, value.dtype) if value.dtype == torch.float16 else y)
        for each, first in checks:
            each[first:] = [next(returned) for _ in each[first:]]
        net.routes.append(Route("a float32 part", str(where), "plugin", _REASON))
        return inner.net

    def _plan(self, net: Net, steps: Sequence[Step], ports: Sequence[Input], key: str | None) -> Any:
        request, network = self.request, net.network
        config = configure(self.builder, ports, replace(request.options, refittable=False), request.target)
        if tf32.is_available(request.target, request.device):
            tf32.switch_on_if_harmless(config, network, steps, tf32.Allowed.in_eager(request.captured.graph))

        def make_plan() -> Any:
            name, borrowed = f"a float32 part of {request.model_name}", (self.builder, net.arrays)
            return build(self.builder, network, config, False, name, self.messages, request.caches_timings, borrowed)

        if key is None:
            return make_plan()
        setting = timing_cache.setting(config)
        return engine_cache.saved_or_built(engine_cache.fingerprint(key, ports, network, setting), make_plan)


def _axes_of(island: Graph) -> list[Size]:
    """The model's dynamic axes that its nodes may compute a size from."""
    sizes = [n for node in island.nodes for x in (*node.inputs, *node.outputs) for n in x.shape if isinstance(n, Size)]
    sizes += [size for node in island.nodes for size in node.sizes]
    return [Size.axis(name) for name in sorted({name for size in sizes for name in size.axes})]


def _port(net: Net, name: str, x: Tensor) -> Input:
    """Its range spans all the outer engine's profiles."""
    least, most = zip(*map(net.extremes, x.shape))
    usual = tuple(int(evaluate(length, {**net.env.greatest_lengths, **net.env.usual_lengths})) for length in x.shape)
    return Input(name, x.dtype, least, usual, most)


def _add_input(net: Net, x: Tensor) -> Tensor:
    lengths = tuple(least if least == most else -1 for least, most in map(net.extremes, x.shape))
    handle = net.network.add_input(f"given {net.network.num_inputs}", _trt.to_trt_dtype(x.dtype), lengths)
    return net.with_shape(Tensor(x.dtype, (), handle), x.shape)


def _weights_from_outside(
    outer: Net, inner: Net, operands: list[Tensor], given: list[Tensor], weights: torch.Tensor
) -> Any:
    """A refitter reaches only the outer engine, so they stay there and become one more of the plugin's operands."""
    x = Tensor(weights.dtype, tuple(weights.shape) or (1,))
    operands.append(replace(x, handle=outer.add_shielded(torch.atleast_1d(weights))))
    given.append(_add_input(inner, x))
    return inner.reshape(given[-1], weights.shape).handle


def _source(length: Dim, inputs: Sequence[Tensor]) -> tuple[int, int]:
    if not isinstance(length, Size):
        return FIXED, length
    return next((number, x.shape.index(length)) for number, x in enumerate(inputs) if length in x.shape)


def _add_plugin(net: Net, inner: InnerEngine, inputs: Sequence[Tensor]) -> list[Any]:
    if inner.plugin is None:
        raise BuildError("the inner engine does not load")
    net.arrays.append(inner)
    layer = net.network.add_plugin_v2(list(map(net.handle, inputs)), inner.plugin)
    net.finish(layer, pin=lambda _: None)  # its types are the inner engine's
    net.own_plugin_layers += 1
    return [net.wrap(layer.get_output(number), torch.float32).handle for number in range(layer.num_outputs)]


def _passable(net: Net, x: Tensor) -> Tensor:
    """A plugin's tensors are float32 or int32, and have an axis."""
    x = net.identity(x) if x.dtype == torch.uint8 else x  # quirks.CANNOT_PUT_PLUGINS_BETWEEN_BYTE_CASTS
    return net.with_rank(net.cast(x, _PASSED_AS.get(x.dtype) or storage_dtype(x.dtype)), 1)


def _restored(net: Net, x: Tensor, like: Tensor) -> Tensor:
    """The reverse, with what was known of the values."""
    x = net.identity(x) if like.dtype == torch.uint8 else x
    x = net.reshape(net.cast(x, torch.bool) if like.dtype == torch.bool else x, like.shape)
    return replace(like, dtype=net.carrier(like.dtype), handle=x.handle, constant=None)
