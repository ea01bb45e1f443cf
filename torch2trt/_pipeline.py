"""Takes a model through the stages: capture, rewrite, check, lower and build."""

from __future__ import annotations

import contextlib
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from . import _arguments, _engine_cache, _tensorrt, _timing_cache
from ._build import BuildOptions, build, configure
from ._capture import Capture, capture
from ._check import check
from ._errors import BuildError, report
from ._graph import Graph
from ._lower import Lowering, uses_half
from ._lower.context import Conversion
from ._lower.net import Net
from ._rewrite import rewrite
from ._routes import Route
from ._signature import Input, Output, Signature
from ._structure import Structure


@dataclass(frozen=True)
class Built:
    plan: Any
    signature: Signature
    target: str | None
    device: torch.device
    network: Any
    borrowed: object  # what the network points into, and must not outlive
    routes: list[Route]


def convert(model: Any, inputs: Any, arguments: dict[str, Any]) -> Built:
    """`arguments` are those of `torch2trt()`, by name."""
    if not callable(model):
        raise TypeError(f"module must be a torch.nn.Module, not a {type(model).__name__}.")
    _arguments.check_routes(arguments["resize"], arguments["plugins"])
    structure, samples = _arguments.read_samples(inputs)
    names = _arguments.tensor_names(arguments["input_names"], len(samples), "input")
    shapes = {name: arguments[name] for name in ("min_shapes", "opt_shapes", "max_shapes")}
    ports = _arguments.describe_inputs(structure, samples, names, shapes, arguments["max_batch_size"])
    target = _tensorrt.resolve_target(arguments["target"])
    _arguments.check_devices(model, ports, samples, target)
    options = BuildOptions(target, arguments["max_workspace_size"], arguments["avg_timing_iterations"])
    with torch.cuda.device(samples[0].device) if samples[0].is_cuda else contextlib.nullcontext():  # noqa: SIM117
        with _tensorrt.listening(arguments["log_level"]) as messages:
            captured = capture(model, structure, samples, ports)
            return _run_stages(captured, structure, samples[0].device, ports, options, arguments, messages)


def _run_stages(
    captured: Capture,
    structure: Structure,
    device: torch.device,
    ports: list[Input],
    options: BuildOptions,
    arguments: dict[str, Any],
    messages: list[str],
) -> Built:
    model_name = getattr(arguments["module"], "__name__", type(arguments["module"]).__name__)
    input_names = [port.name for port in ports]
    builder = _tensorrt.library().Builder(_tensorrt.logger())
    config = configure(builder, ports, options)
    conversion = Conversion(captured.custom_calls, arguments, config, is_for_this_gpu=options.target is None)
    graph = rewrite(captured, conversion)
    net = Net(_tensorrt.create_network(builder), uses_half(graph), messages, captured.symbols.ranges)
    net.conversion = conversion
    lowering = Lowering(net)
    lowering.add_nodes(graph, input_names, skipped=check(graph))
    if lowering.problems or captured.problems or captured.output_structure is None:
        raise report(model_name, [*lowering.problems, *captured.problems])

    # Only the engine knows the lengths that a user's layers make, so it checks the conditions on those.
    input_axes = {name for port in ports for name in port.dynamic_axes.values()}
    on_inputs = [condition for condition in captured.conditions if condition.test.axes <= input_axes]
    lowering.add_assertions([condition for condition in captured.conditions if condition not in on_inputs])
    output_names = _arguments.tensor_names(arguments["output_names"], len(graph.outputs), "output", input_names)
    lowering.mark_outputs(graph, output_names)
    if lowering.problems:
        raise report(model_name, lowering.problems)

    try:
        plan = _plan(builder, net, graph, ports, model_name, messages)
    except BuildError as error:
        if not net.own_plugin_layers or arguments["plugins"] or arguments["resize"] == "plugin":
            raise
        # Building the library must never stop a model from converting.
        warnings.warn(f"torch2trt tries again without its plugins, because {error}", stacklevel=1)
        messages.clear()
        return _run_stages(captured, structure, device, ports, options, {**arguments, "plugins": False}, messages)
    outputs = [Output(name, v.dtype, v.device.type != device.type) for name, v in zip(output_names, graph.outputs)]
    sites = lowering.overflow_sites, lowering.index_sites
    # A user's plugin may do work on the host, which a graph would leave out.
    is_replayable = _tensorrt.count_plugin_layers(net.network) == net.own_plugin_layers
    signature = Signature(
        ports, outputs, structure, captured.output_structure, on_inputs, *sites, is_replayable, net.fault_reasons
    )
    return Built(plan, signature, options.target, device, net.network, (builder, net.arrays), conversion.routes)


def _plan(builder: Any, net: Net, graph: Graph, ports: list[Input], model_name: str, messages: list[str]) -> Any:
    """The serialised engine, from the cache if it is there."""
    conversion, config = net.conversion, net.conversion.builder_config
    may_cache = conversion.arguments["build_cache"] and _tensorrt.times_kernels()
    make_plan = partial(build, builder, net.network, config, net.pins_precisions, model_name, messages, may_cache)
    if not may_cache or conversion.calls:
        return make_plan()
    key = _engine_cache.fingerprint(graph, ports, net.network, _timing_cache.setting(config))
    return _engine_cache.saved_or_built(key, make_plan)
