"""Takes a model through the stages: capture, rewrite, check, lower, build and verify."""

from __future__ import annotations

import contextlib
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from . import _arguments, _engine_cache, _tensorrt, _timing_cache
from ._build import BuildOptions, build, configure
from ._capture import Capture
from ._check import check
from ._errors import BuildError, ConversionError, report
from ._lower import Lowering, uses_half
from ._lower.context import Conversion
from ._lower.net import Net
from ._request import Request
from ._rewrite import rewrite, simplified
from ._routes import Route
from ._runtime.executor import Executor
from ._signature import LENGTHS_OUTPUT, Input, Output, Signature
from ._verify import Engine, first_mismatch
from .trt_module import TRTModule

_MISMATCH_ADVICE = (
    "The fault may lie in an earlier line, in a custom converter or in TensorRT, whose builder errs most with "
    "dynamic shapes. verify=False skips this check."
)


@dataclass(frozen=True)
class Built:
    plan: Any
    signature: Signature
    target: str | None
    device: torch.device
    network: Any
    borrowed: object  # what the network points into, and must not outlive
    routes: list[Route]
    is_rounded: bool  # some of it is computed in less than float32
    has_plugins: bool


def convert(model: Any, inputs: Any, arguments: dict[str, Any]) -> TRTModule:
    """`arguments` are those of `torch2trt()`, by name."""
    request = Request.of(model, inputs, arguments)
    target = _tensorrt.resolve_target(arguments["target"])
    _arguments.check_devices(model, request.ports, request.samples, target)
    with request.on_its_device(), _tensorrt.listening(arguments["log_level"]) as messages:
        return _verified(request, request.captured(), target, messages)


def rehearse_conversion(model: Any, inputs: Any, arguments: dict[str, Any]) -> str:
    """Raises what `convert` would raise before its build, and otherwise says how far the model was checked."""
    # The cache's key would hash every weight, and the plugins' probes would build engines.
    request = Request.of(model, inputs, {**arguments, "build_cache": False}).without_plugins()
    with request.on_its_device():
        captured = request.captured()
        if _tensorrt.can_define_networks():
            with _tensorrt.listening(arguments["log_level"]) as messages:
                _lowered(request, captured, None, messages, is_for_this_gpu=False)
            return f"{request.model_name} converts to a network for {_tensorrt.version()}. It was not built."
        simple = simplified(captured)
        if problems := [*check(simple.graph).values(), *simple.problems, *captured.problems]:
            raise report(request.model_name, problems)
    return (
        f"Every operation in {request.model_name} has a converter. "
        "Checking their arguments too needs a GPU, or: pip install tensorrt-rtx"
    )


def _verified(request: Request, captured: Capture, target: str | None, messages: list[str]) -> TRTModule:
    def attempt(request: Request) -> tuple[Built, TRTModule, str | None]:
        built = _built(request, captured, target, messages)
        module = TRTModule._from_built(built, request.arguments["keep_network"])
        engine = _engine_to_verify(built, module) if request.arguments["verify"] else None
        return built, module, engine and first_mismatch(engine, built.signature, captured, built.is_rounded)

    built, module, mismatch = attempt(request)
    if mismatch is None:
        return module
    text = f"The engine that {_tensorrt.version()} built for {request.model_name} differs from eager {mismatch}"
    if cures := _cures(request, built):
        with contextlib.suppress(ConversionError):
            _, cured, mismatch = attempt(request.changed(**cures))
            if mismatch is None:
                spelled = " and ".join(f"{name}={value!r}" for name, value in cures.items())
                warnings.warn(f"{text}\nWith {spelled} it agrees, so that engine is returned.", stacklevel=4)
                return cured
    if not built.is_rounded:
        raise ConversionError(f"{text}\n{_MISMATCH_ADVICE}")
    warnings.warn(f"{text}\nHalf precision may overflow in this model. {_MISMATCH_ADVICE}", stacklevel=4)
    return module


def _engine_to_verify(built: Built, module: TRTModule) -> Engine | None:
    """With a context of its own, which is freed afterwards. None for an engine that is not for this GPU."""
    if built.target:
        return None
    return partial(Executor(module.engine, built.signature, built.device), cuda_graphs=False)


def _cures(request: Request, built: Built) -> dict[str, Any]:
    """The arguments that avoid what this engine took on trust, unless the user asked for it."""
    may_resize = request.arguments["resize"] == "auto" and _tensorrt.count_layers(built.network, "RESIZE")
    may_unplug = built.has_plugins and not request.arguments["plugins"] and request.arguments["resize"] != "plugin"
    return {**({"resize": "exact-layers"} if may_resize else {}), **({"plugins": False} if may_unplug else {})}


def _built(request: Request, captured: Capture, target: str | None, messages: list[str]) -> Built:
    builder, net, digest, signature = _lowered(request, captured, target, messages, is_for_this_gpu=target is None)
    try:
        plan = _plan(builder, net, digest, request.ports, request.model_name, messages)
    except BuildError as error:
        if not net.own_plugin_layers or request.arguments["plugins"] or request.arguments["resize"] == "plugin":
            raise
        # Building the library must never stop a model from converting.
        warnings.warn(f"torch2trt tries again without its plugins, because {error}", stacklevel=1)
        messages.clear()
        return _built(request.without_plugins(), captured, target, messages)
    borrowed, routes, has_plugins = (builder, net.arrays), net.conversion.routes, bool(net.own_plugin_layers)
    return Built(plan, signature, target, request.device, net.network, borrowed, routes, net.uses_half, has_plugins)


def _lowered(
    request: Request, captured: Capture, target: str | None, messages: list[str], is_for_this_gpu: bool
) -> tuple[Any, Net, str | None, Signature]:
    """The builder, its network, the graph's digest if its engine may be cached, and how to call it."""
    arguments, ports, input_names = request.arguments, request.ports, [port.name for port in request.ports]
    builder = _tensorrt.library().Builder(_tensorrt.logger())
    options = BuildOptions(target, arguments["max_workspace_size"], arguments["avg_timing_iterations"])
    conversion = Conversion(captured.custom_calls, arguments, configure(builder, ports, options), is_for_this_gpu)
    rewritten = rewrite(captured, conversion)
    graph, trims = rewritten.graph, rewritten.trims
    digest = _engine_cache.graph_digest(graph) if _may_cache(conversion) and not conversion.calls else None
    net = Net(_tensorrt.create_network(builder), uses_half(graph), messages, captured.symbols.ranges)
    net.conversion = conversion
    lowering = Lowering(net)
    lowering.add_nodes(graph, input_names, skipped=check(graph))
    problems = [*lowering.problems, *rewritten.problems, *captured.problems]
    if problems or captured.output_structure is None:
        raise report(request.model_name, problems)

    # Only the engine knows the lengths that a user's layers make, so it checks the conditions on those.
    input_axes = {name for port in ports for name in port.dynamic_axes.values()}
    on_inputs = [condition for condition in captured.conditions if condition.test.axes <= input_axes]
    lowering.add_assertions([condition for condition in captured.conditions if condition not in on_inputs])
    added = [f"{input_names[number]}_after" for number in captured.written_inputs]
    added += [LENGTHS_OUTPUT] * any(trims)
    count = len(graph.outputs) - len(added)
    names = [*_arguments.tensor_names(arguments["output_names"], count, "output", [*input_names, *added]), *added]
    lowering.mark_outputs(graph, names)
    if lowering.problems:
        raise report(request.model_name, lowering.problems)

    structure, parameters, keyword_only = _arguments.as_arguments(request.model, request.structure)
    signature = Signature(
        ports,
        [
            Output(name, y.dtype, y.device.type != request.device.type, own)
            for name, y, own in zip(names, graph.outputs, trims)
        ],
        structure,
        captured.output_structure,
        on_inputs,
        lowering.overflow_sites,
        lowering.index_sites,
        # A loop's test and a user's plugin may do work on the host, which a graph would leave out.
        is_replayable=_tensorrt.count_layers(net.network, "PLUGIN") == net.own_plugin_layers and not net.has_loops,
        fault_reasons=net.fault_reasons,
        written_inputs=captured.written_inputs,
        parameters=parameters,
        keyword_only=keyword_only,
    )
    return builder, net, digest, signature


def _may_cache(conversion: Conversion) -> bool:
    return bool(conversion.arguments["build_cache"] and _tensorrt.times_kernels())


def _plan(builder: Any, net: Net, digest: str | None, ports: list[Input], model_name: str, messages: list[str]) -> Any:
    """The serialised engine, from the cache if it is there."""
    config, may_cache = net.conversion.builder_config, _may_cache(net.conversion)
    make_plan = partial(build, builder, net.network, config, net.pins_precisions, model_name, messages, may_cache)
    if digest is None:
        return make_plan()
    key = _engine_cache.fingerprint(digest, ports, net.network, _timing_cache.setting(config))
    return _engine_cache.saved_or_built(key, make_plan)
