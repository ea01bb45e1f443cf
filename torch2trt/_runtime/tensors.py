"""An engine's inputs and outputs, as far as this machine can tell."""

from __future__ import annotations

from typing import Any, NamedTuple

from .. import _trt
from .._base.errors import dtype_name
from .engine import Engine


class Tensor(NamedTuple):
    """None is for what cannot be known."""

    dtype: str | None = None
    shape: list[int] | None = None  # with -1 for each dynamic axis


class Tensors(NamedTuple):
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


def io_names(handle: Any, mode: str | None = None) -> list[str]:
    """Of an `ICudaEngine`. `mode` is "INPUT" or "OUTPUT"."""
    names = map(handle.get_tensor_name, range(handle.num_io_tensors))
    return [name for name in names if mode in (None, handle.get_tensor_mode(name).name)]


def read(engine: Engine) -> Tensors | None:
    """From the engine, or with no GPU from the network that it was built from. None if it is only bytes."""
    network = engine.network
    if engine.is_loaded:
        return Tensors(*(_of_handle(engine.handle, mode) for mode in ("INPUT", "OUTPUT")))
    if network is None or engine.signature is None:  # a network does not have the shape ranges
        return None
    inputs = map(network.get_input, range(network.num_inputs))
    outputs = map(network.get_output, range(network.num_outputs))
    return Tensors(*({x.name: _tensor(x.dtype, x.shape) for x in side} for side in (inputs, outputs)))


def shape_range(handle: Any, name: str) -> list[tuple[int, ...]]:
    """The least, usual and greatest shape in the first profile."""
    shape = tuple(handle.get_tensor_shape(name))
    return list(map(tuple, handle.get_tensor_profile_shape(name, 0))) if -1 in shape else [shape] * 3


def _of_handle(handle: Any, mode: str) -> dict[str, Tensor]:
    return {x: _tensor(handle.get_tensor_dtype(x), handle.get_tensor_shape(x)) for x in io_names(handle, mode)}


def _tensor(dtype: Any, shape: Any) -> Tensor:
    try:
        return Tensor(dtype_name(_trt.from_trt_dtype(dtype)), list(shape))
    except TypeError:  # an engine built elsewhere may have a type such as FP8
        return Tensor(dtype.name.lower(), list(shape))
