"""Holds TensorRT 8 to the float types that lowering chose. Later versions are strongly typed, and need none of this.

Once half precision is allowed at all, its builder may move any layer there, and reports most tensors as float32
whatever they are.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from . import _tensorrt

# The graph compiler takes none of these, so each ends a region of it.
_NEVER_COMPILED = ("CONVOLUTION", "POOLING", "RESIZE", "SHAPE")
_WITH_SHAPE_OPERANDS = ("SHUFFLE", "SLICE")


def pin(layer: Any) -> None:
    """Makes a layer compute in the type of its float operands, and give that type unless it is a cast."""
    trt = _tensorrt.library()
    floats = [tensor.dtype for tensor in _tensors(layer) if tensor.dtype in (trt.float32, trt.float16)]
    if not floats or layer.precision_is_set or _tensorrt.layer_type(layer) == "SHAPE":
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


def allow_half(config: Any, network: Any) -> object:
    """Returns something that must stay alive until the build ends."""
    flags = _tensorrt.library().BuilderFlag
    config.set_flag(flags.FP16)
    config.set_flag(flags.OBEY_PRECISION_CONSTRAINTS)
    if not may_compile_float32(network):
        return None
    config.set_flag(flags.REJECT_EMPTY_ALGORITHMS)
    selector = config.algorithm_selector = _float32_boundaries()
    return selector


def may_compile_float32(network: Any) -> bool:
    """Whether the graph compiler may get a float32 tensor. Its regions grow from bools, integers and products."""
    trt = _tensorrt.library()
    neighbours: dict[str, list[Any]] = defaultdict(list)
    pending = []
    for layer in map(network.get_layer, range(network.num_layers)):
        kind = _tensorrt.layer_type(layer)
        tensors = [] if kind in _NEVER_COMPILED else _tensors(layer)
        for tensor in tensors:
            neighbours[tensor.name] += tensors
            if kind == "MATRIX_MULTIPLY" or tensor.dtype not in (trt.float32, trt.float16):
                pending.append(tensor)
    while pending:
        tensor = pending.pop()
        if tensor.dtype == trt.float32:
            return True
        pending += neighbours.pop(tensor.name, ())
    return False


def _inputs(layer: Any) -> list[Any]:
    count = 1 if _tensorrt.layer_type(layer) in _WITH_SHAPE_OPERANDS else layer.num_inputs
    return [tensor for tensor in map(layer.get_input, range(count)) if tensor is not None]


def _tensors(layer: Any) -> list[Any]:
    return [*_inputs(layer), *map(layer.get_output, range(layer.num_outputs))]


def _float32_boundaries() -> Any:
    """A compiled region ignores pins at its edges: the builder makes them all half or all float32, as is faster."""
    trt = _tensorrt.library()

    class Selector(trt.IAlgorithmSelector):  # type: ignore[misc,name-defined]
        def select_algorithms(self, context: Any, choices: list[Any]) -> list[int]:
            is_compiled = context.name.startswith("{ForeignNode")
            edges = range(context.num_inputs + context.num_outputs if is_compiled else 0)
            return [
                index
                for index, choice in enumerate(choices)
                if all(choice.get_algorithm_io_info(edge).dtype != trt.float16 for edge in edges)
            ]

        def report_algorithms(self, contexts: list[Any], choices: list[Any]) -> None:
            """TensorRT requires this method."""

    return Selector()
