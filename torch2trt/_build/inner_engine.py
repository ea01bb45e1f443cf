"""Builds a graph's tail as a float32 engine of its own, which a plugin runs inside the half-precision one.

This is for `quirks.OFFERS_LARGE_REGIONS_ONLY_IN_HALF`. The outer network then seldom needs an algorithm selector.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Iterator, Sequence

import torch

from .. import _trt
from .._base.errors import BuildError
from .._ir.environment import Environment
from .._ir.graph import Graph
from .._ir.routes import Route
from .._lower import Lowering
from .._lower.layers import Tensor, storage_dtype
from .._lower.net import Net
from .._lower.unconvertible import check
from .._rewrite.padded.ops import SUPPRESS
from .._rewrite.tail import front_and_tail
from .._trt import quirks
from .._trt.plugins import library
from .._trt.plugins.inner_engine import InnerEngine
from . import engine_cache, tf32, timing_cache
from .builder import build, configure
from .request import Request

_REASON = "it is an engine of its own, so that it stays in float32 beside half precision"


def possible_split(request: Request, graph: Graph, env: Environment) -> tuple[Graph, Graph] | None:
    options = request.options
    is_ours = not (request.calibration or request.placement or request.on_lowered or env.custom_calls)
    is_allowed = options.fp16_mode and options.plugins is not False and options.has_inner_engine is not False
    is_needed = quirks.OFFERS_LARGE_REGIONS_ONLY_IN_HALF and env.is_for_this_gpu
    return front_and_tail(graph) if is_ours and is_allowed and is_needed else None


def is_taken(request: Request, tail: Graph) -> bool:
    """With NMS the engine needs the library anyway. Any other must first have failed without."""
    if request.options.refittable and any(x.is_learned for x in tail.constants()):
        return False  # a refitter does not reach into a plugin
    return (request.options.has_inner_engine or any(node.op is SUPPRESS for node in tail.nodes)) and has_plugin()


def has_plugin() -> bool:
    """The library is built now, if need be."""
    try:
        return bool(library.load([library.INNER_ENGINE]))
    except library.Unavailable:
        return False


def add_tail(outer: Lowering, tail: Graph, request: Request, builder: Any, messages: list[str], is_cached: bool) -> Net:
    """`outer` has the front. It gets the tail's results, checks, steps and problems. Returns the tail's own `Net`."""
    net, place = outer.net, tail.nodes[0].location
    digest = engine_cache.graph_digest(tail) if is_cached else None
    inner = Lowering(Net(_trt.create_network(builder), False, messages, net.ranges, net.env))
    inner.add_nodes(tail, [str(number) for number in range(len(tail.inputs))], skipped=check(tail))
    _hand_over(inner, outer)
    if outer.problems:
        return inner.net

    checks = [(net.magnitudes, inner.net.magnitudes), (net.index_faults, inner.net.index_faults)]
    made = list(map(inner.tensor_of, tail.outputs))
    results = [_passable(inner.net, y) for y in made]
    results += [inner.net.concat(own, 0) for _, own in checks if own]
    for number, result in enumerate(results, len(tail.inputs)):
        inner.mark(result, str(number))
    built = InnerEngine(_plan(inner, request, builder, messages, digest), inner.net.network, inner.net.arrays)

    net.label = f"float32 tail {built.digest[:8]}"  # the outer engine is cached by its layers' names
    given = _add_plugin(net, built, list(map(outer.tensor_of, tail.inputs)), results)
    for value, y, result in zip(tail.outputs, made, given):
        outer.bind(value, net.reshape(net.cast(result, y.dtype), y.shape))
    for all_checks, own in checks:
        all_checks += [next(given)] if own else []
    net.routes.append(Route("what follows the half-precision layers", str(place), "plugin", _REASON))
    return inner.net


def _hand_over(inner: Lowering, outer: Lowering) -> None:
    """All that a signature is made from. The tail's layers are not in the outer network."""
    outer.steps += [replace(step, layers=range(0)) for step in inner.steps]
    outer.problems += inner.problems
    outer.overflow_sites += inner.overflow_sites
    outer.index_sites += inner.index_sites
    outer.net.fault_reasons += inner.net.fault_reasons
    outer.net.routes += inner.net.routes


def _add_plugin(
    net: Net, inner: InnerEngine, operands: Sequence[Tensor], results: Sequence[Tensor]
) -> Iterator[Tensor]:
    if inner.plugin is None:
        raise BuildError("the inner engine does not load")
    net.arrays.append(inner)
    layer = net.network.add_plugin_v2(list(map(net.handle, operands)), inner.plugin)
    net.finish(layer, pin=lambda _: None)  # its types are the inner engine's
    net.own_plugin_layers += 1
    return (net.wrap(layer.get_output(number), y.dtype, y.limit) for number, y in enumerate(results))


def _passable(net: Net, x: Tensor) -> Tensor:
    """A plugin's tensors are float32 or int32, and have an axis."""
    return net.with_rank(net.cast(x, torch.int32 if x.dtype == torch.bool else storage_dtype(x.dtype)), 1)


def _plan(inner: Lowering, request: Request, builder: Any, messages: list[str], digest: str | None) -> Any:
    network, config = inner.net.network, configure(builder, (), replace(request.options, refittable=False))
    if tf32.is_available(None, request.device):
        tf32.switch_on_if_harmless(config, network, inner.steps, tf32.Allowed.in_eager(request.captured.graph))

    def make_plan() -> Any:
        name, borrowed = f"the end of {request.model_name}", (builder, inner.net.arrays)
        return build(builder, network, config, False, name, messages, request.caches_timings, borrowed)

    if digest is None:
        return make_plan()
    return engine_cache.saved_or_built(
        engine_cache.fingerprint(digest, (), network, timing_cache.setting(config)), make_plan
    )
