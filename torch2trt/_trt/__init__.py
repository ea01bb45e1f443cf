"""Finds TensorRT, and holds what its versions have or lack, found by attribute. Their faults are in `quirks`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import threading
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, Iterator

import numpy as np
import torch

from .._base import interrupts
from .._base.errors import ConversionError

DEFAULT_TARGET = "sm_86"
LOOP_BOUNDARIES = ("RECURRENCE", "ITERATOR", "TRIP_LIMIT", "LOOP_OUTPUT")
_is_weakly_typed = ContextVar("is_weakly_typed", default=False)
_DTYPE_NAMES = {
    torch.float32: "FLOAT",
    torch.float16: "HALF",
    torch.bfloat16: "BF16",
    torch.int64: "INT64",
    torch.int32: "INT32",
    torch.int8: "INT8",
    torch.uint8: "UINT8",
    torch.bool: "BOOL",
}


def has_gpu() -> bool:
    return torch.cuda.is_available()


@functools.lru_cache(maxsize=None)
def library() -> Any:
    """The `tensorrt` module. With no GPU `tensorrt_rtx` comes first, since only it can build without one."""
    failures = []
    for name in ("tensorrt", "tensorrt_rtx") if has_gpu() else ("tensorrt_rtx", "tensorrt"):
        try:
            module = importlib.import_module(name)
        except (ImportError, OSError) as error:
            failures.append(f"import {name}: {error}")
            continue
        if hasattr(getattr(module, "IExecutionContext", None), "execute_async_v3"):
            return module
        failures.append(f"{name} {getattr(module, '__version__', '')} is older than 8.5")
    raise ImportError(
        f"torch2trt needs TensorRT 8.5 or later, and found none ({'; '.join(failures)}).\n"
        "  On a Jetson: sudo apt install nvidia-jetpack, and make virtual environments with --system-site-packages.\n"
        "  With another NVIDIA GPU: pip install tensorrt\n"
        "  With no GPU: pip install tensorrt-rtx"
    )


def version() -> str:
    return f"{'TensorRT-RTX' if builds_without_gpu() else 'TensorRT'} {library().__version__}"


def builds_without_gpu() -> bool:
    return hasattr(library(), "ComputeCapability")


def can_define_networks() -> bool:
    try:
        return builds_without_gpu() or has_gpu()
    except ImportError:
        return False


def times_kernels() -> bool:
    return not builds_without_gpu()


def has_plugins() -> bool:
    return hasattr(library().INetworkDefinition, "add_plugin_v2")


def find_plugin_creator(name: str, version: str) -> Any:
    """None if no such plugin is registered."""
    if not has_plugins():
        return None
    registry = library().get_plugin_registry()
    find = registry.get_creator if hasattr(registry, "get_creator") else registry.get_plugin_creator
    with muted():  # TensorRT logs an error for one that it lacks
        return find(name, version, "")


def layers_of(network: Any, first: int = 0) -> list[Any]:
    return [network.get_layer(index) for index in range(first, network.num_layers)]


def results_of(layer: Any) -> list[Any]:
    return list(map(layer.get_output, range(layer.num_outputs)))


def axes_in(mask: int) -> list[int]:
    return [axis for axis in range(mask.bit_length()) if mask >> axis & 1]


def count_layers(network: Any, kind: str) -> int:
    return sum(layer_type(layer).startswith(kind) for layer in layers_of(network))


def has_int64() -> bool:
    return hasattr(library().DataType, "INT64")


def has_isnan() -> bool:
    return hasattr(library().UnaryOperation, "ISNAN")


def has_calibrator() -> bool:
    return hasattr(library(), "IInt8Calibrator")


def has_strong_typing() -> bool:
    return hasattr(library().NetworkDefinitionCreationFlag, "STRONGLY_TYPED")


def is_strongly_typed() -> bool:
    return has_strong_typing() and not _is_weakly_typed.get()


@contextlib.contextmanager
def weakly_typed(is_wanted: bool = True) -> Iterator[None]:
    """Makes networks as for TensorRT 8, on a later version that still can."""
    token = _is_weakly_typed.set(is_wanted and hasattr(library().BuilderFlag, "FP16"))
    try:
        yield
    finally:
        _is_weakly_typed.reset(token)


def to_trt_dtype(dtype: torch.dtype) -> Any:
    """The type that carries `dtype` across an engine's boundary."""
    name = "INT32" if dtype == torch.int64 and not has_int64() else _DTYPE_NAMES.get(dtype, "")
    if not hasattr(library().DataType, name):
        raise TypeError(f"{version()} has no type for {dtype}.")
    return getattr(library().DataType, name)


def from_trt_dtype(dtype: Any) -> torch.dtype:
    for torch_dtype, name in _DTYPE_NAMES.items():
        if dtype.name == name:
            return torch_dtype
    raise TypeError(f"PyTorch has no type for {dtype}.")


def create_network(builder: Any) -> Any:
    flags = library().NetworkDefinitionCreationFlag
    return builder.create_network(1 << int(flags.STRONGLY_TYPED if is_strongly_typed() else flags.EXPLICIT_BATCH))


def layer_type(layer: Any) -> str:
    """Activation and pooling layers use `type` for something else, so ask the base class."""
    return str(library().ILayer.type.__get__(layer).name)


def downcast(layer: Any) -> Any:
    """A network gives back every layer as an `ILayer`. Its own class is named after its type, as `ITopKLayer` is."""
    wanted = f"I{layer_type(layer).replace('CONDITIONAL', 'IF_CONDITIONAL').replace('_', '')}LAYER"
    layer.__class__ = next(getattr(library(), name) for name in dir(library()) if name.upper() == wanted)
    return layer


def owner_of(layer: Any) -> str:
    """The name of the loop or conditional that the layer is a boundary of. Empty for any other layer."""
    if (kind := layer_type(layer)).startswith("CONDITION"):
        return str(downcast(layer).conditional.name)
    return str(downcast(layer).loop.name) if kind in LOOP_BOUNDARIES else ""


def borrowed_weights(array: Any) -> Any:
    """They do not keep `array` alive. TensorRT 8's bindings never free a network, nor what it keeps alive."""
    return library().Weights(np.asarray(SimpleNamespace(__array_interface__=array.__array_interface__)))


def read_weights(weights: Any) -> Any:
    """A copy. Under numpy 2, TensorRT 8's bindings give a view of the right memory with a stride of 0."""
    view = np.asarray(weights)
    return (view if view.flags.owndata else np.lib.stride_tricks.as_strided(view, strides=(view.itemsize,))).copy()


def add_cast(network: Any, tensor: Any, dtype: Any) -> Any:
    """An identity layer cannot convert int64, so only TensorRT 8 uses one."""
    layer = network.add_cast(tensor, dtype) if has_strong_typing() else network.add_identity(tensor)
    if not is_strongly_typed():
        layer.set_output_type(0, dtype)
    return layer


def add_integer_fill(network: Any) -> Any:
    """A linspace layer that makes int32, whose shape, start and step are still to be set."""
    trt = library()
    if has_strong_typing():
        return network.add_fill((0,), trt.FillOperation.LINSPACE, trt.int32)
    layer = network.add_fill((0,), trt.FillOperation.LINSPACE)
    layer.set_output_type(0, trt.int32)
    return layer


def mark_output(network: Any, tensor: Any, dtype: Any) -> None:
    network.mark_output(tensor)
    if not is_strongly_typed():
        tensor.dtype = dtype


def takes_max_workspace_size() -> bool:
    """Scripts pass 32 MiB out of habit. NVIDIA's torch2trt applies it on TensorRT 8 only, so they rely on that."""
    return not has_strong_typing()


def set_optimization_level(config: Any, level: int) -> None:
    if not hasattr(config, "builder_optimization_level"):
        raise ValueError(f"optimization_level needs TensorRT 8.6 or later, and this is {version()}. Leave it out.")
    config.builder_optimization_level = level


def leave_out_vendor_libraries(config: Any) -> None:
    """cuBLAS and cuDNN cost hundreds of MB on a Jetson, and clash with torch's own copies."""
    sources = config.get_tactic_sources()
    for name in ("CUBLAS", "CUBLAS_LT", "CUDNN"):
        if hasattr(library().TacticSource, name):
            sources &= ~(1 << int(getattr(library().TacticSource, name)))
    config.set_tactic_sources(sources)


def compile_dynamic_shapes_symbolically(config: Any) -> None:
    """For `quirks.MISSHAPES_PADDED_TENSORS`."""
    feature = getattr(getattr(library(), "PreviewFeature", None), "FASTER_DYNAMIC_SHAPES_0805", None)
    if feature is not None:
        config.set_preview_feature(feature, True)


def resolve_target(target: object) -> str | None:
    """The GPU to build for, such as "sm_86", or None for the one in this machine."""
    if target is None and has_gpu():
        return None
    if not builds_without_gpu():
        raise ConversionError(
            f"{version()} builds only for the GPU in this machine, so leave target= out."
            if has_gpu()
            else f"PyTorch finds no GPU, and {version()} needs one to build. To build without: pip install tensorrt-rtx"
        )
    known = [f"sm_{name[2:]}" for name in library().ComputeCapability.__members__ if name.startswith("SM")]
    digits = str(DEFAULT_TARGET if target is None else target).lower().lstrip("sm_").replace(".", "")
    if f"sm_{digits}" not in known:
        raise ValueError(
            f"target={target!r} is not a GPU that {version()} builds for. Choose one of {', '.join(known)}. "
            "An engine for a Jetson or a datacenter GPU must be built on that machine."
        )
    return f"sm_{digits}"


def set_target(config: Any, target: str) -> None:
    config.num_compute_capabilities = 1
    config.set_compute_capability(getattr(library().ComputeCapability, f"SM{target[3:]}"), 0)


_listeners: dict[int, tuple[list[str], int]] = {}
_muted_threads: set[int] = set()


@functools.lru_cache(maxsize=None)
def logger() -> Any:
    """One logger for the process: TensorRT keeps the first that it sees, and it must outlive every engine."""
    trt = library()

    class Logger(trt.ILogger):  # type: ignore[misc,name-defined]
        def log(self, severity: Any, message: str) -> None:
            if interrupts.is_abandoned() or threading.get_ident() in _muted_threads:
                return
            listeners = list(_listeners.values())
            if int(severity) <= int(trt.ILogger.WARNING):
                for messages, _ in listeners:
                    messages.append(message.strip())
            if int(severity) <= max((shown for _, shown in listeners), default=int(trt.ILogger.ERROR)):
                print(f"[TensorRT] [{severity.name}] {message}", file=sys.stderr)

    return Logger()


@contextlib.contextmanager
def listening(log_level: Any = None) -> Iterator[list[str]]:
    """Collects TensorRT's errors and warnings for an exception, and prints those at or above `log_level`."""
    listener: tuple[list[str], int] = [], -1 if log_level is None else int(log_level)
    _listeners[id(listener)] = listener
    try:
        yield listener[0]
    finally:
        del _listeners[id(listener)]


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """For calls whose failure is expected, and would mislead in a log or an exception."""
    _muted_threads.add(threading.get_ident())
    try:
        yield
    finally:
        _muted_threads.discard(threading.get_ident())


def quoted(messages: list[str]) -> str:
    return "".join(f"\n  {message}" for message in dict.fromkeys(messages)) or " (it gave no message)"
