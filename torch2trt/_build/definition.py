"""Makes the network that is to be built: by rewriting and lowering the graph, or through ONNX."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Callable, ContextManager, Sequence

from .. import _trt
from .._base.errors import ConversionError, report
from .._capture import Capture
from .._driver import arguments
from .._driver.request import Request
from .._ir.graph import Graph
from .._ir.limits import Limit
from .._ir.registry import has_users_ops
from .._ir.routes import Route
from .._ir.safeguards import Safeguards
from .._ir.signature import LENGTHS_OUTPUT, Output, Signature
from .._lower import Lowering, Step, uses_half
from .._lower.context import Conversion
from .._lower.needed_limits import needed_limits
from .._lower.net import Net
from .._lower.unconvertible import check
from .._rewrite import rewrite
from .._rewrite.fold import folded
from .._trt import weak_typing
from . import engine_cache, onnx
from .builder import configure
from .int8.cache import CalibrationCache
from .int8.calibrating import calibrating
from .int8.choice import quantizable
from .int8.ranges import with_ranges


@dataclass
class Definition:
    builder: Any
    config: Any
    network: Any
    signature: Signature
    borrowed: object  # what the network points into, and must not outlive
    uses_half: bool
    pins_half: bool = False
    has_plugins: bool = False
    routes: list[Route] = field(default_factory=list)
    digest: str | None = None  # the graph's, if its engine may be cached
    steps: Sequence[Step] = ()  # none for an ONNX model
    around_the_build: Callable[[], ContextManager[Any]] = contextlib.nullcontext


def define(
    request: Request, captured: Capture, target: str | None, messages: list[str], is_for_this_gpu: bool
) -> Definition:
    options, builder = request.options, _trt.library().Builder(_trt.logger())
    config = configure(builder, request.ports, options, target)
    if request.placement:
        request.placement.configure(builder, config)
    if options.use_onnx:
        definition = _parsed(request, captured, builder, config)
    else:
        conversion = Conversion(captured.custom_calls, options, config, is_for_this_gpu, safeguards=request.safeguards)
        definition = _lowered(request, captured, builder, conversion, messages)
    if request.calibration and request.calibrates:
        owner = partial(engine_cache.fingerprint_of_tensors, captured.graph, definition.network, _trt.version())
        cache, algorithm = _calibration_cache(request, owner), options.int8_calib_algorithm
        if request.safeguards.changes_layers and cache.is_anothers():
            # A table is tied to the layers' numbers, and one that version 1.0.0 saved knows no safeguards among them.
            plain = replace(request, safeguards=Safeguards(request.safeguards.limits))
            return define(plain, captured, target, messages, is_for_this_gpu)
        definition.around_the_build = partial(calibrating, builder, config, request.calibration, algorithm, cache)
    return definition


def _lowered(
    request: Request, captured: Capture, builder: Any, conversion: Conversion, messages: list[str]
) -> Definition:
    marked = _with_ranges(request, captured) if request.calibration and not request.calibrates else captured
    # With a calibrator, the builder chooses the precision of all that may be quantised.
    in_half = request.options.fp16_mode and not request.calibrates
    rewritten = rewrite(marked, conversion, in_half, request.kept, request.to_widen)
    graph, trims = rewritten.graph, rewritten.trims
    is_beyond_a_digest = conversion.calls or has_users_ops(graph) or request.calibration or request.placement
    digest = engine_cache.graph_digest(graph) if request.caches_timings and not is_beyond_a_digest else None
    has_half = uses_half(graph) or (request.calibrates and request.options.fp16_mode)
    net = Net(_trt.create_network(builder), has_half or request.calibrates, messages, captured.symbols.ranges)
    net.conversion = conversion
    guarded = {*request.safeguards.non_finite, *request.safeguards.beyond_half}
    quantised = {node for node in quantizable(graph) if node.origin not in guarded} if request.calibrates else set()
    lowering = Lowering(net, left_to_the_builder=quantised)
    lowering.add_nodes(graph, [port.name for port in request.ports], skipped=check(graph))
    if request.on_lowered:
        request.on_lowered(lowering)
    problems = [*lowering.problems, *rewritten.problems, *captured.problems]
    if problems or captured.output_structure is None:
        raise report(request.model_name, problems)

    signature = _signature(request, captured, graph, trims)
    # Only the engine knows the lengths that a user's layers make, so it checks the conditions on those.
    lowering.add_assertions([test for test in captured.conditions if test not in signature.conditions])
    lowering.mark_outputs(graph, [*(port.name for port in signature.outputs), *[LENGTHS_OUTPUT] * any(trims)])
    if lowering.problems:
        raise report(request.model_name, lowering.problems)
    if request.placement:
        for step in lowering.steps:
            for layer in map(net.network.get_layer, step.layers):
                request.placement.place(conversion.builder_config, layer, step.location.submodule)

    # A loop's test and a user's plugin may do work on the host, which a graph would leave out.
    is_plain = _trt.count_layers(net.network, "PLUGIN") == net.own_plugin_layers and not net.has_loops
    signature = replace(
        signature,
        overflow_sites=lowering.overflow_sites,
        index_sites=lowering.index_sites,
        is_replayable=is_plain and not request.placement,
        fault_reasons=net.fault_reasons,
        limits=_by_name(
            request, needed_limits(lowering.steps, conversion.trusting, graph.inputs, request.safeguards.limits)
        ),
    )
    return Definition(
        builder,
        conversion.builder_config,
        net.network,
        signature,
        (builder, net.arrays),
        has_half,
        pins_half=has_half and net.pins_precisions,
        has_plugins=bool(net.own_plugin_layers),
        routes=conversion.routes,
        digest=digest,
        steps=lowering.steps,
    )


def _by_name(request: Request, limits: dict[int, Limit]) -> dict[str, Limit]:
    return {request.ports[number].name: limit for number, limit in limits.items()}


def _with_ranges(request: Request, captured: Capture) -> Capture:
    if captured.problems or request.calibration is None:
        return captured
    clips = getattr(request.options.int8_calib_algorithm, "name", None) != "MINMAX_CALIBRATION"
    cache = _calibration_cache(request, partial(engine_cache.graph_digest, captured.graph))
    graph = with_ranges(
        folded(captured.graph), captured, request.ports, request.calibration, cache, clips, request.kept
    )
    return replace(captured, graph=graph)


def _calibration_cache(request: Request, owner: Callable[[], str]) -> CalibrationCache:
    """Finding the owner hashes every weight, so that is done only for a file."""
    path = request.options.int8_calib_cache
    return CalibrationCache(path, "" if path is None else owner())


def _parsed(request: Request, captured: Capture, builder: Any, config: Any) -> Definition:
    """What capture refuses, such as a branch on a value, the exporter would freeze with no error."""
    if captured.problems:
        raise report(request.model_name, captured.problems)
    if request.calibration and not request.calibrates:
        raise ConversionError(f"{_trt.version()} has no calibrator for an ONNX model. Convert without use_onnx.")
    if request.placement and request.placement.by_submodule:
        raise ConversionError("An ONNX model has no submodules for device_types. Convert without use_onnx.")
    signature = _signature(request, captured, captured.graph, [[] for _ in captured.graph.outputs])
    signature = replace(signature, limits=_by_name(request, request.safeguards.limits))
    network = _trt.create_network(builder)
    parser = onnx.parse(request, captured, network, [port.name for port in signature.outputs])
    has_half = request.options.fp16_mode or uses_half(captured.graph)
    if not _trt.is_strongly_typed():
        weak_typing.hold_parsed(config, network, has_half, request.calibrates)
    return Definition(builder, config, network, signature, (builder, parser), has_half)


def _signature(request: Request, captured: Capture, graph: Graph, trims: Sequence[Any]) -> Signature:
    assert captured.output_structure is not None
    input_names = [port.name for port in request.ports]
    written = [f"{input_names[number]}_after" for number in captured.written_inputs]
    taken = [*input_names, *written, *[LENGTHS_OUTPUT] * any(trims)]
    names = arguments.tensor_names(request.options.output_names, len(trims) - len(written), "output", taken)
    input_axes = {name for port in request.ports for name in port.dynamic_axes.values()}
    structure, parameters, keyword_only = arguments.as_arguments(request.model, request.structure)
    return Signature(
        request.ports,
        [
            Output(name, y.dtype, y.device.type != request.device.type, own)
            for name, y, own in zip([*names, *written], graph.outputs, trims)
        ],
        structure,
        captured.output_structure,
        [condition for condition in captured.conditions if condition.test.axes <= input_axes],
        written_inputs=captured.written_inputs,
        parameters=parameters,
        keyword_only=keyword_only,
        dla_core=request.placement.core if request.placement else 0,
        empty_calls=captured.empty_calls,
        needs_dense=captured.needs_dense,
    )
