"""Holds TensorRT 8 to the float types that lowering chose. Later versions are strongly typed, and need none of this.

Once half precision is allowed at all, its builder may move any layer there, and reports most tensors as float32
whatever they are.
"""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from typing import Any, Collection, Iterator, Sequence

from .. import _trt
from .._base import interrupts
from .._base.errors import BuildError
from . import dla, layer_names

# The graph compiler takes none of these, so each ends a region of it.
_NEVER_COMPILED = ("CONVOLUTION", "POOLING", "RESIZE", "SHAPE", "PLUGIN_V2")
_WITH_COORDINATES = ("ELEMENTWISE", "UNARY", "REDUCE", "RESIZE", "GRID_SAMPLE", "GATHER", "SLICE", "SELECT")
_LOOP_BOUNDARIES = ("ITERATOR", "RECURRENCE", "LOOP_OUTPUT")
_WITH_SHAPE_OPERANDS = ("SHUFFLE", "SLICE")


class UnsafeInHalf(BuildError):
    """With half precision allowed, the builder cannot be kept from rounding float32 values."""


def pin(layer: Any) -> None:
    """Makes a layer compute in the type of its float operands, and give that type unless it is a cast."""
    trt = _trt.library()
    floats = [tensor.dtype for tensor in _tensors(layer) if tensor.dtype in (trt.float32, trt.float16)]
    if not floats or layer.precision_is_set or _trt.layer_type(layer) == "SHAPE":
        return
    if layer.output_type_is_set(0):
        if trt.float16 not in floats:
            layer.precision = trt.float32
        return
    operands = [tensor.dtype for tensor in _inputs(layer) if tensor.dtype in floats] or floats
    precision = trt.float32 if trt.float32 in operands else trt.float16
    layer.precision = precision
    for index in range(layer.num_outputs):
        if layer.get_output(index).dtype in floats:
            layer.set_output_type(index, precision)


def pin_loop_in_half(layers: Sequence[Any]) -> None:
    """For `quirks.MISREPORTS_HALF_IN_LOOPS`, which misleads `pin`. Only a cast can bring float32 into a half loop."""
    trt = _trt.library()
    casts = [layer for layer in layers if _trt.layer_type(layer) in ("IDENTITY", "CAST")]
    if any(layer.output_type_is_set(0) and layer.get_output_type(0) == trt.float32 for layer in casts):
        return
    for layer in layers:
        if layer.precision_is_set and layer.precision == trt.float32 and layer not in casts:
            layer.precision = trt.float16
            if layer.output_type_is_set(0):
                layer.set_output_type(0, trt.float16)


def pin_own_plugin(layer: Any, half_results: int) -> None:
    """Ours take one type, and cannot be built with a precision set. A half result would be reported as float32."""
    for index in range(half_results):
        layer.set_output_type(index, _trt.library().float16)


def allow_int8(config: Any, network: Any) -> None:
    """Where a network has Q/DQ layers, the builder quantises nothing else."""
    if not _trt.is_strongly_typed() and _trt.count_layers(network, "QUANTIZE"):
        config.set_flag(_trt.library().BuilderFlag.INT8)


def hold_parsed(config: Any, network: Any, allows_half: bool, calibrates: bool) -> None:
    """The builder picks a parsed network's precisions, but may not quantise layers that may hold coordinates."""
    if allows_half:
        config.set_flag(_trt.library().BuilderFlag.FP16)
    for layer in _trt.layers_of(network) if calibrates else ():
        if _trt.layer_type(layer) in _WITH_COORDINATES:
            pin(layer)


def refuse_loops_with_a_selector(network: Any, model_name: str) -> None:
    """It spares a build that would be slow, or fail for `quirks.CANNOT_BUILD_WHILE_LOOPS_WITH_A_SELECTOR`."""
    if _trt.count_layers(network, "LOOP_OUTPUT") and may_compile_float32(network):
        raise UnsafeInHalf(
            f"{_trt.version()} cannot keep float32 values from being rounded in a network that has both half "
            f"precision and a loop, as {model_name} has for NMS or a recurrent layer.\nConvert that by itself, in "
            "float32, to let the other layers use half precision."
        )


@contextlib.contextmanager
def allowing_half(config: Any, network: Any, model_name: str) -> Iterator[None]:
    """Goes around the build, and raises if float32 values would have to pass through half precision."""
    trt, needs_selector = _trt.library(), may_compile_float32(network)
    config.set_flag(trt.BuilderFlag.FP16)
    has_qdq = _trt.count_layers(network, "QUANTIZE")  # quirks.CANNOT_OBEY_PINS_BESIDE_QDQ
    config.set_flag(getattr(trt.BuilderFlag, f"{'PREFER' if has_qdq else 'OBEY'}_PRECISION_CONSTRAINTS"))
    only_in_half: list[str] = []
    placed = dla.layers_on_it(config, network) if needs_selector else []
    on_a_dla = {number for layer in placed for number in layer_names.numbers_in(layer.name)}

    class Selector(trt.IAlgorithmSelector):  # type: ignore[misc,name-defined]
        def select_algorithms(self, context: Any, choices: list[Any]) -> list[int]:
            if interrupts.is_abandoned():
                return []  # which fails the build
            if is_on_a_dla(context, choices, on_a_dla):
                return list(range(len(choices)))
            return select_float32_edges(context, choices, only_in_half)

        def report_algorithms(self, contexts: list[Any], choices: list[Any]) -> None:
            """TensorRT requires this method."""

    selector = Selector()  # the builder only borrows it
    if needs_selector:
        config.set_flag(trt.BuilderFlag.REJECT_EMPTY_ALGORITHMS)
        config.algorithm_selector = selector
    with _trt.listening() as messages:
        yield
    only_in_half += disobeyed(messages, network) if has_qdq else []
    if only_in_half:
        raise UnsafeInHalf(
            f"{_trt.version()} can build these layers of {model_name} only in half precision, which would round "
            f"the float32 values among them:{_trt.quoted(only_in_half)}\n"
            "Only a float32 engine, of a float32 model, avoids that."
        )


def disobeyed(messages: list[str], network: Any) -> list[str]:
    """The layers pinned to float32 of which the builder has warned that it may take another precision."""
    named = {number for text in messages if re.search("obey|obedient", text) for number in layer_names.numbers_in(text)}
    layers = [layer for layer in _trt.layers_of(network) if named.intersection(layer_names.numbers_in(layer.name))]
    return [layer.name for layer in layers if layer.precision_is_set and layer.precision == _trt.library().float32]


def is_on_a_dla(context: Any, choices: list[Any], on_a_dla: Collection[str]) -> bool:
    """A DLA's subgraph is named like a compiled region, and offers only half and INT8. Layers go by their numbers."""
    if not any(number in on_a_dla for number in layer_names.numbers_in(context.name)):
        return False
    edges, float32 = range(context.num_inputs + context.num_outputs), _trt.library().float32
    return all(choice.get_algorithm_io_info(edge).dtype != float32 for choice in choices for edge in edges)


def select_float32_edges(context: Any, choices: list[Any], only_in_half: list[str]) -> list[int]:
    """For `quirks.IGNORES_PINS_AT_REGION_EDGES`."""
    half = _trt.library().float16
    is_compiled = context.name.startswith("{ForeignNode")
    edges = range(context.num_inputs + context.num_outputs if is_compiled else 0)
    allowed = [
        index
        for index, choice in enumerate(choices)
        if all(choice.get_algorithm_io_info(edge).dtype != half for edge in edges)
    ]
    if is_compiled and not allowed:
        only_in_half.append(context.name)
    return allowed


def may_compile_float32(network: Any) -> bool:
    return any(float32_groups(network))


def float32_groups(network: Any) -> Iterator[tuple[set[int], set[int]]]:
    """Where the graph compiler may get a float32 tensor.

    For each such group, it gives the indices of the layers that bring floats into a region, and then those together
    with the ones that have a float32 tensor.
    """
    trt, layers = _trt.library(), _trt.layers_of(network)
    has_pinned_loops = not _trt.is_strongly_typed() and _trt.count_layers(network, "LOOP_OUTPUT")
    passed_on = {  # their reported types say nothing: quirks.MISREPORTS_HALF_IN_LOOPS
        layer.get_output(0).name
        for layer in layers
        if _trt.layer_type(layer) in _LOOP_BOUNDARIES or (has_pinned_loops and _is_pinned_to_give_half(layer))
    }
    for group in compiled_groups(layers):
        floats = {i: [x for x in _tensors(layers[i]) if x.dtype in (trt.float32, trt.float16)] for i in group}
        wide = {i for i in group if any(x.dtype == trt.float32 and x.name not in passed_on for x in floats[i])}
        if wide:
            starting = {index for index in group if floats[index] and _starts_a_region(layers[index])}
            yield starting, starting | wide


def compiled_groups(layers: Sequence[Any]) -> Iterator[set[int]]:
    """The indices of connected layers that the graph compiler may take."""
    # Q/DQ layers start no region, and where they join one, the layers beside them have their floats.
    names = {
        index: [tensor.name for tensor in _tensors(layer)]
        for index, layer in enumerate(layers)
        if _trt.layer_type(layer) not in (*_NEVER_COMPILED, "QUANTIZE", "DEQUANTIZE")
    }
    touching = defaultdict(list)
    for index, own in names.items():
        for name in own:
            touching[name].append(index)
    for start in (index for index in names if _starts_a_region(layers[index])):
        group, pending = set(), list(names[start])
        while pending:
            for index in touching.pop(pending.pop(), ()):
                group.add(index)
                pending += names[index]
        if group:
            yield group


def _starts_a_region(layer: Any) -> bool:
    """Regions grow from bools, integers and products."""
    floats = _trt.library().float32, _trt.library().float16
    return _trt.layer_type(layer) == "MATRIX_MULTIPLY" or any(x.dtype not in floats for x in _tensors(layer))


def _is_pinned_to_give_half(layer: Any) -> bool:
    return bool(
        layer.num_outputs and layer.output_type_is_set(0) and layer.get_output_type(0) == _trt.library().float16
    )


def _inputs(layer: Any) -> list[Any]:
    count = 1 if _trt.layer_type(layer) in _WITH_SHAPE_OPERANDS else layer.num_inputs
    return [tensor for tensor in map(layer.get_input, range(count)) if tensor is not None]


def _tensors(layer: Any) -> list[Any]:
    return [*_inputs(layer), *_trt.results_of(layer)]
