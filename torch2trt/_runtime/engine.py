"""The record of a built engine, and how it gets onto a GPU."""

from __future__ import annotations

import contextlib
import functools
import re
from dataclasses import dataclass, field
from typing import Any, Mapping, NamedTuple, NoReturn, Sequence

import numpy as np
import torch

from .. import _trt
from .._base.errors import warn_caller
from .._ir.routes import Route
from .._ir.signature import Signature
from .._trt.plugins import library

ZIP_MAGIC = b"PK\x03\x04"  # what torch.save writes first
RECOVERY = "Copy it again from its source, or convert the model again."
_CONVERT_HERE = "Convert the model again on this machine."
_MISSING_PLUGIN = "(find|found|register).*(plugin|creator)|creator.*not found"


class Platform(NamedTuple):
    tensorrt: str  # such as "TensorRT 8.5.2.2"
    gpu: str  # its name, or a target such as "sm_86"

    @staticmethod
    def of(device: torch.device | None) -> Platform:
        return Platform(_trt.version(), torch.cuda.get_device_name(device))

    def __str__(self) -> str:
        return " on ".join(filter(None, self))


class Names(NamedTuple):
    """What NVIDIA's torch2trt knows of an engine's tensors, under its keys. An engine with no signature runs by it."""

    input_names: Sequence[str] | None = None
    output_names: Sequence[str] | None = None
    input_flattener: dict[str, Any] | None = None  # as `Flattener.dict` gives it
    output_flattener: dict[str, Any] | None = None

    @staticmethod
    def of(signature: Signature | None) -> Names:
        if signature is None:
            return Names()
        inputs, outputs = [port.name for port in signature.inputs], [port.name for port in signature.outputs]
        return Names(
            inputs,
            outputs,
            {"schema": signature.input_structure.schema(), "size": len(inputs)},
            {"schema": signature.output_structure.schema(), "size": len(signature.returned)},
        )


@dataclass(eq=False)
class Engine:
    """An engine, and all that is known of it. One that was built elsewhere has only its `handle`."""

    handle: Any = None  # an ICudaEngine, or serialised bytes, which are held as `Unloaded`. None in an empty module
    signature: Signature | None = None
    built_with: Platform | None = None
    target: str | None = None  # the GPU that it is for, where that need not be this machine's
    routes: tuple[Route, ...] = ()
    network: Any = None  # what it was built from, if that was kept
    borrowed: object = None  # what the network points into
    device: torch.device | None = None  # once it is loaded
    initial_state: Mapping[str, torch.Tensor] = field(default_factory=dict)  # on the CPU, and never written
    recipe: Mapping[str, Any] | None = None  # if it is refittable. Only the driver reads it
    _size: int | None = None

    def __post_init__(self) -> None:
        if self.handle is not None and not hasattr(self.handle, "serialize"):
            self.handle = Unloaded(self.handle, f"This engine is {self._purpose()}" if self.target else "")
            self._size = memoryview(self.handle.data).nbytes

    @property
    def is_loaded(self) -> bool:
        return hasattr(self.handle, "num_io_tensors")

    @property
    def size(self) -> int | None:
        """In bytes. An `ICudaEngine` does not know it, so one that came as such is serialised, once."""
        if self._size is None:
            with contextlib.suppress(TypeError, MemoryError):  # TensorRT gives None if it fails
                self._size = memoryview(self.handle.serialize()).nbytes
        return self._size

    def load(self, device: torch.device | None = None) -> Engine:
        """Puts it on `device`, by default the current GPU, unless it is on one already. Returns itself."""
        if self.handle is None:
            raise RuntimeError("This TRTModule has no engine. Call load_state_dict() first, or pass one in.")
        if isinstance(self.handle, Unloaded):
            if not _trt.has_gpu():
                raise RuntimeError(
                    "A GPU is needed to run this engine, and PyTorch finds none. To compute its results on the CPU, "
                    "call torch2trt.reference(converted)(*inputs)."
                    + (f" The engine is {self._purpose()}" if self.target else "")
                )
            with torch.cuda.device(device or _current_gpu()):
                self.handle, self.device = self._deserialised(), _current_gpu()
        self.device = self.device or _current_gpu()  # an ICudaEngine does not say which GPU it is on
        return self

    def _deserialised(self) -> Any:
        library.load_for(self.handle.data)
        handle, messages = self._attempt()
        if handle is None and _mention(messages, _MISSING_PLUGIN):
            # The ONNX parser uses NVIDIA's stock plugins, which a new process has not registered.
            _trt.library().init_libnvinfer_plugins(_trt.logger(), "")
            handle, messages = self._attempt()
        if handle is None:
            raise RuntimeError(
                f"{Platform.of(None)} cannot load this engine. "
                f"{_diagnosis(self.built_with, messages)} TensorRT says:{_trt.quoted(messages)}"
            )
        return handle

    def _attempt(self) -> tuple[Any, list[str]]:
        with _trt.listening() as messages:
            runtime = _runtime(self.signature.dla_core if self.signature else 0)
            return runtime.deserialize_cuda_engine(self.handle.data), messages

    def _purpose(self) -> str:
        return f"for {self.built_with}. It will not load on a Jetson or in plain TensorRT: convert there instead."


class Unloaded:
    """Stands in for an `ICudaEngine` that this machine has not loaded, or cannot. It can still be saved."""

    def __init__(self, data: Any, warning: str) -> None:
        try:
            start = np.frombuffer(data, np.uint8)[: len(ZIP_MAGIC)].tobytes()
        except TypeError:
            raise TypeError(
                f"engine must be an ICudaEngine, a serialised engine or the path of one, not a {type(data).__name__}."
            ) from None
        if start == ZIP_MAGIC:
            raise RuntimeError("This is a checkpoint, not a bare engine. Read it with TRTModule.load(path).")
        if not start:
            raise RuntimeError(f"This engine is truncated: it has no bytes. {RECOVERY}")
        self.data, self._warning = data, warning

    def serialize(self) -> bytes:
        if self._warning:
            warn_caller(self._warning)
        return bytes(self.data)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{name} is not available: this engine is not loaded on a GPU, and has only serialize().")


def io_names(handle: Any, mode: str | None = None) -> list[str]:
    """Of an `ICudaEngine`. `mode` is "INPUT" or "OUTPUT"."""
    names = map(handle.get_tensor_name, range(handle.num_io_tensors))
    return [name for name in names if mode in (None, handle.get_tensor_mode(name).name)]


def shape_range(handle: Any, name: str) -> list[tuple[int, ...]]:
    """The least, usual and greatest shape in the first profile."""
    shape = tuple(handle.get_tensor_shape(name))
    return list(map(tuple, handle.get_tensor_profile_shape(name, 0))) if -1 in shape else [shape] * 3


def _diagnosis(built_with: Platform | None, messages: list[str]) -> str:
    """Why an engine does not load: from what is recorded of it, and failing that from TensorRT's words."""
    here = Platform.of(None)
    if _mention(messages, "out ?of ?memory"):
        return "The GPU is out of memory. Free some, for instance with torch.cuda.empty_cache()."
    if _mention(messages, _MISSING_PLUGIN):
        return "It needs a plugin that is not registered. Load that plugin's library first, with ctypes.CDLL."
    if built_with and built_with.tensorrt != here.tensorrt:
        return f"It is for another TensorRT version: it was built with {built_with}. {_CONVERT_HERE}"
    if built_with and built_with.gpu not in ("", here.gpu, "sm_{}{}".format(*torch.cuda.get_device_capability())):
        return f"It is for another GPU: it was built with {built_with}. {_CONVERT_HERE}"
    if _mention(messages, "version tag|this version of TensorRT"):
        return f"It is for another TensorRT version. {_CONVERT_HERE}"
    if _mention(messages, "incompatible device"):
        return f"It is for another GPU. {_CONVERT_HERE}"
    if built_with:
        return f"It was built with this TensorRT for this GPU, so it may be truncated or corrupted. {RECOVERY}"
    # The first bytes differ between major versions, so TensorRT cannot tell these apart.
    return f"It is truncated or corrupted, or is for another major version of TensorRT. {RECOVERY}"


def _mention(messages: list[str], pattern: str) -> bool:
    return any(re.search(pattern, message, re.IGNORECASE) for message in messages)


def _current_gpu() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


@functools.lru_cache(maxsize=None)
def _runtime(dla_core: int) -> Any:
    """It must outlive its engines. It, and not the builder, decides which DLA runs them."""
    runtime = _trt.library().Runtime(_trt.logger())
    if dla_core:
        runtime.DLA_core = dla_core
    return runtime
