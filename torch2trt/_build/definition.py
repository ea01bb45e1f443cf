"""Makes the network that is to be built: by rewriting and lowering the graph, or through ONNX."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Callable, ContextManager, Iterator, Sequence

import torch

from .. import _trt
from .._base.errors import BuildError, ConversionError, Refused, report
from .._capture import Capture
from .._ir.environment import Environment
from .._ir.limits import Limit
from .._ir.quantization import QUANTIZED, Ranges
from .._ir.registry import has_users_ops
from .._ir.routes import Route
from .._ir.safeguards import Safeguards
from .._ir.signature import LENGTHS_OUTPUT, Signature
from .._lower import Lowering, Step, fences, uses_half
from .._lower.needed_limits import needed_limits
from .._lower.net import Net
from .._lower.unconvertible import check
from .._rewrite import rewrite
from .._rewrite.fold import folded
from .._rewrite.int8.choice import quantizable, trunk
from .._rewrite.int8.fake import may_have_own_steps
from .._rewrite.islands import in_parts, movable
from .._trt import weak_typing
from .._trt.plugins.settings import KINDS
from . import engine_cache, inner_engine, onnx, selector_groups, tf32
from .builder import configure
from .int8.assumptions import as_far_as_probes_show
from .int8.batches import Batches
from .int8.cache import CalibrationCache
from .int8.calibrating import calibrating
from .int8.carrying_over import counterparts, renamed
from .int8.first_graph import first_graph, lists_ranges_alike
from .int8.placement import within_tolerance
from .int8.ranges import calibrated_ranges
from .interface import signature_for
from .request import Request


@dataclass(frozen=True)
class Definition:
    """A network and its builder's settings, ready to build."""

    request: Request
    builder: Any
    config: Any
    network: Any
    signature: Signature
    borrowed: object  # what the network points into, and must not outlive
    pins_half: bool = False
    has_plugins: bool = False
    routes: Sequence[Route] = ()
    digest: str | None = None  # the graph's, if its engine may be cached
    steps: Sequence[Step] = ()  # none for an ONNX model
    movable: frozenset[int] = frozenset()  # the origins that may go to inner engines
    around_the_build: Callable[[], ContextManager[Any]] = contextlib.nullcontext

    @property
    def is_rounded(self) -> bool:
        return self.signature.precision in ("half", "int8")


def define(request: Request, messages: list[str], builds: bool = True) -> Definition:
    """Unless it `builds`, nothing is asked of a GPU."""
    if request.calibration and not (request.calibrates or request.ranges or request.options.use_onnx):
        request = replace(request, ranges=_ranges(request, request.calibration))
    made = _uncalibrated(request, messages, builds)
    if not request.options.islands and (first := with_islands(made, _wanted_at_once(made))):
        del made  # with its copies of the weights
        made = _uncalibrated(first, messages, builds)
    if not (request.calibration and request.calibrates):
        return made
    cache = _table_file(made)
    if made.steps and cache.is_anothers():
        tables = (_carried_over(made, other, messages, builds) for other in _by_other_layers(request))
        cache = next(filter(None, tables), cache)
    algorithm = request.options.int8_calib_algorithm
    calibrate = partial(calibrating, made.builder, made.config, request.calibration, algorithm, cache)
    return replace(made, around_the_build=calibrate)


def with_islands(made: Definition, origins: set[int]) -> Request | None:
    """None if it would have no more than it has. Only captured origins are the same in each rewriting."""
    request = made.request
    more = (origins & made.movable & {node.origin for node in request.captured.graph.nodes}) - request.options.islands
    return request.changed(islands=request.options.islands | more) if more and inner_engine.has_plugin() else None


def _wanted_at_once(made: Definition) -> set[int]:
    """An engine that does not need the library anyway must first have failed without."""
    is_free = made.movable and made.has_plugins
    return selector_groups.wanted_at_once(made.network, made.steps, made.movable) if is_free else set()


def _by_other_layers(request: Request) -> Iterator[Request]:
    """How the same model may have been calibrated: with no library, or by version 1.0.0.

    That had no safeguards and no NMS plugin, used the other plugins at any size, and had plain dynamic views
    from TensorRT 10 on.
    """
    request = replace(request, on_lowered=None)
    plain = [replace(request, safeguards=Safeguards())] if request.safeguards.changes_layers else []
    yield from plain
    if request.options.plugins is not False:
        yield from (each.changed(plugins=False) for each in (request, *plain))
    captured = replace(request.captured, graph=first_graph(request.captured))
    first = replace(request, captured=captured, safeguards=Safeguards()).changed(has_first_layers=True)
    yield first.changed(plugins=False)
    if request.options.plugins is not False:
        yield first.changed(plugins=True)


def _carried_over(made: Definition, request: Request, messages: list[str], builds: bool) -> CalibrationCache | None:
    """The file's table under the names in `made`, if it is for the network of this other request."""
    try:
        other = _uncalibrated(request, messages, builds)
    except ConversionError:
        return None
    if (cache := _table_file(other)).is_anothers():
        return None
    names = counterparts(made.network, made.steps, other.network, other.steps)
    return replace(cache, adapted=partial(renamed, names=names))


def _table_file(made: Definition) -> CalibrationCache:
    owner = partial(engine_cache.fingerprint_of_tensors, made.request.captured.graph, made.network, _trt.version())
    return _calibration_cache(made.request, owner)


def _uncalibrated(request: Request, messages: list[str], builds: bool) -> Definition:
    options, captured, builder = request.options, request.captured, _trt.library().Builder(_trt.logger())
    config = configure(builder, request.ports, options, request.target)
    if request.placement:
        request.placement.configure(builder, config)
    has_tf32 = builds and tf32.is_available(request.target, request.device)
    allowed = tf32.Allowed.in_eager(captured.graph)
    if has_tf32 and not (request.lowers_precision or options.use_onnx):
        captured = tf32.with_exact_products(captured, allowed)
    if options.use_onnx:
        made = _parsed(request, builder, config)
    else:
        is_for_this_gpu = builds and request.target is None
        usual = {name: port.opt_shape[axis] for port in request.ports for axis, name in port.dynamic_axes.items()}
        greatest = captured.symbols.ranges.greatest
        env = Environment(options, is_for_this_gpu, request.safeguards, captured.custom_calls, config, usual, greatest)
        if may_have_own_steps(captured.graph, options):
            env = as_far_as_probes_show(env)
        made = _lowered(request, captured, builder, env, messages)
    uses_tf32 = has_tf32 and tf32.switch_on_if_harmless(config, made.network, made.steps, allowed)
    precision = "int8" if request.calibration else made.signature.precision or ("tf32" if uses_tf32 else "float32")
    return replace(made, signature=replace(made.signature, precision=precision))


def _lowered(request: Request, captured: Capture, builder: Any, env: Environment, messages: list[str]) -> Definition:
    ranges = request.ranges if request.calibration and not request.calibrates else None
    # With a calibrator, the builder chooses the precision of all that may be quantised.
    in_half = request.options.fp16_mode and not request.calibrates
    rewritten = rewrite(captured, env, in_half, request.kept, request.to_widen, ranges)
    graph, trims, safeguards = rewritten.graph, rewritten.trims, request.safeguards
    is_beyond_a_digest = env.custom_calls or has_users_ops(graph) or request.calibration or request.placement
    # Now, since lowering empties the graph, to free each weight that it has copied.
    digest = engine_cache.graph_digest(graph) if request.caches_timings and not is_beyond_a_digest else None
    has_half = uses_half(graph) or (request.calibrates and request.options.fp16_mode)
    has_bfloat16 = any(x.dtype == torch.bfloat16 and x.constant is None for x in graph.used_values())
    net = Net(_trt.create_network(builder), has_half or request.calibrates, messages, captured.symbols.ranges, env)
    net.has_bfloat16 = _trt.is_strongly_typed() and tf32.is_available(request.target, request.device)  # from Ampere
    guarded = {*safeguards.non_finite, *safeguards.beyond_half}
    quantised = {node for node in quantizable(graph) if node.origin not in guarded} if request.calibrates else set()
    if any(node.op is QUANTIZED for node in graph.nodes) and not _trt.is_strongly_typed():
        quantised = trunk(graph)
    lowering = Lowering(net, left_to_the_builder=quantised)
    may_move: frozenset[int] = frozenset()
    if has_half and inner_engine.is_possible(request, env):
        may_move = movable(graph, request.options.refittable)
    nets, parts = [net], in_parts(graph, request.options.islands, may_move)
    if len(parts) == 1:
        lowering.add_nodes(graph, [port.name for port in request.ports], skipped=check(graph))
    else:
        try:
            nets += inner_engine.Islands(lowering, request, builder, messages, digest is not None).add(graph, parts)
        except (BuildError, Refused):  # the fallbacks of a whole network know what to do
            return _uncalibrated(request.changed(may_have_islands=False), messages, builds=True)
    if request.on_lowered:
        request.on_lowered(lowering)
    problems = [*lowering.problems, *rewritten.problems, *captured.problems]
    if problems or captured.output_structure is None:
        raise report(request.model_name, problems)

    signature = signature_for(request, graph, trims)
    # Only the engine knows the lengths that a user's layers make, so it checks the conditions on those.
    lowering.add_assertions([test for test in captured.conditions if test not in signature.conditions])
    names = [port.name for port in signature.outputs]
    fed_back = names[len(signature.returned) :]
    lowering.mark_outputs(graph, [*names, *[LENGTHS_OUTPUT] * any(trims)], fed_back)
    if lowering.problems:
        raise report(request.model_name, lowering.problems)
    if net.edges_between_fences:
        fences.add_fences(net, net.edges_between_fences)
    if request.placement:
        for step in lowering.steps:
            for layer in map(net.network.get_layer, step.layers):
                request.placement.place(env.builder_config, layer, step.location.submodule)

    # A loop's test and a user's plugin may do work on the host, which a graph would leave out.
    is_plain = all(_trt.count_layers(n.network, "PLUGIN") == n.own_plugin_layers and not n.has_loops for n in nets)
    signature = replace(
        signature,
        precision="half" if has_half else "bfloat16" if has_bfloat16 else None,
        overflow_sites=lowering.overflow_sites,
        index_sites=lowering.index_sites,
        is_replayable=is_plain and not request.placement,
        fault_reasons=net.fault_reasons,
        safe_indices=net.safe_indices,
        from_plugins=_unread_results_of_plugins(net.network) if net.own_plugin_layers else [],
        limits=_by_name(request, needed_limits(lowering.steps, env.assumed_finite, graph.inputs, safeguards.limits)),
    )
    return Definition(
        request,
        builder,
        env.builder_config,
        net.network,
        signature,
        (builder, net.arrays),
        pins_half=has_half and net.pins_precisions,
        has_plugins=bool(net.own_plugin_layers),
        routes=net.routes,
        digest=digest,
        steps=lowering.steps,
        movable=may_move,
    )


def _unread_results_of_plugins(network: Any) -> list[str]:
    layers = list(_trt.layers_of(network))
    read = {x.name for layer in layers for x in map(layer.get_input, range(layer.num_inputs)) if x is not None}
    plugins = (layer for layer in layers if _trt.layer_type(layer) == "PLUGIN_V2")
    made = (layer.get_output(0) for layer in plugins if _trt.downcast(layer).plugin.plugin_type in KINDS)
    return [y.name for y in made if y.is_network_output and y.name not in read]


def _parsed(request: Request, builder: Any, config: Any) -> Definition:
    """What capture refuses, such as a branch on a value, the exporter would freeze with no error."""
    graph = request.captured.graph
    if request.captured.problems:
        raise report(request.model_name, request.captured.problems)
    if request.calibration and not request.calibrates:
        raise ConversionError(f"{_trt.version()} has no calibrator for an ONNX model. Convert without use_onnx.")
    if request.placement and request.placement.by_submodule:
        raise ConversionError("An ONNX model has no submodules for device_types. Convert without use_onnx.")
    has_half = request.options.fp16_mode or uses_half(graph)
    signature = replace(
        signature_for(request, graph, [[] for _ in graph.outputs]),
        precision="half" if has_half else None,
        limits=_by_name(request, request.safeguards.limits),
    )
    network = _trt.create_network(builder)
    parser = onnx.parse(request, network, [port.name for port in signature.outputs])
    if not _trt.is_strongly_typed():
        weak_typing.hold_parsed(config, network, has_half, request.calibrates)
    return Definition(request, builder, config, network, signature, (builder, parser))


def _by_name(request: Request, limits: dict[int, Limit]) -> dict[str, Limit]:
    return {request.ports[number].name: limit for number, limit in limits.items()}


def _ranges(request: Request, batches: Batches) -> Ranges:
    if (captured := request.captured).problems:
        return Ranges()
    clips = getattr(request.options.int8_calib_algorithm, "name", None) != "MINMAX_CALIBRATION"
    cache = _calibration_cache(request, partial(engine_cache.graph_digest, captured.graph))
    if cache.is_anothers() and lists_ranges_alike(first := first_graph(captured), captured):
        cache = _calibration_cache(request, partial(engine_cache.graph_digest, first))
    captured = replace(captured, graph=folded(captured.graph))
    ranges = calibrated_ranges(captured, batches, cache, clips)
    return within_tolerance(captured, request.kept, ranges, request.options.int8_tolerance)


def _calibration_cache(request: Request, owner: Callable[[], str]) -> CalibrationCache:
    """Finding the owner hashes every weight, so that is done only for a file."""
    path = request.options.int8_calib_cache
    return CalibrationCache(path, "" if path is None else owner())
