"""An engine as bytes, before it is loaded on a GPU."""

from __future__ import annotations

import functools
import re
import warnings
from typing import Any, NoReturn

import numpy as np
import torch

from .. import _trt
from .._trt.plugins import library

ZIP_MAGIC = b"PK\x03\x04"  # what torch.save writes first
RECOVERY = "Copy it again from its source, or convert the model again."
_CONVERT_HERE = "Convert the model again on this machine."
_MISSING_PLUGIN = "(find|found|register).*(plugin|creator)|creator.*not found"


class Plan:
    """Stands in for an `ICudaEngine` that this machine has not loaded, or cannot. It can still be saved."""

    def __init__(self, data: Any, built_with: str = "", target: str | None = None, dla_core: int = 0) -> None:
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
        self._data, self._built_with, self._target, self._dla_core = data, built_with, target, dla_core
        self.size = memoryview(data).nbytes

    def serialize(self) -> bytes:
        if self._target:
            warnings.warn(f"This engine is {self._purpose()}", stacklevel=2)
        return bytes(self._data)

    def load(self) -> Any:
        if not _trt.has_gpu():
            self._raise_no_gpu()
        library.load_for(self._data)
        engine, messages = self._deserialised()
        if engine is None and _mention(messages, _MISSING_PLUGIN):
            # The ONNX parser uses NVIDIA's stock plugins, which a new process has not registered.
            _trt.library().init_libnvinfer_plugins(_trt.logger(), "")
            engine, messages = self._deserialised()
        if engine is None:
            raise RuntimeError(
                f"{_trt.version()} on {torch.cuda.get_device_name()} cannot load this engine. "
                f"{self._diagnosis(messages)} TensorRT says:{_trt.quoted(messages)}"
            )
        return engine

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{name} is not available: this engine is not loaded on a GPU, and has only serialize().")

    def _deserialised(self) -> tuple[Any, list[str]]:
        with _trt.listening() as messages:
            return _runtime(self._dla_core).deserialize_cuda_engine(self._data), messages

    def _diagnosis(self, messages: list[str]) -> str:
        """From what the checkpoint records, and failing that from TensorRT's words."""
        version, _, gpu = self._built_with.partition(" on ")
        this_gpu = torch.cuda.get_device_name(), "sm_{}{}".format(*torch.cuda.get_device_capability())
        if _mention(messages, "out ?of ?memory"):
            return "The GPU is out of memory. Free some, for instance with torch.cuda.empty_cache()."
        if _mention(messages, _MISSING_PLUGIN):
            return "It needs a plugin that is not registered. Load that plugin's library first, with ctypes.CDLL."
        if version and version != _trt.version():
            return f"It is for another TensorRT version: it was built with {self._built_with}. {_CONVERT_HERE}"
        if gpu and gpu not in this_gpu:
            return f"It is for another GPU: it was built with {self._built_with}. {_CONVERT_HERE}"
        if _mention(messages, "version tag|this version of TensorRT"):
            return f"It is for another TensorRT version. {_CONVERT_HERE}"
        if _mention(messages, "incompatible device"):
            return f"It is for another GPU. {_CONVERT_HERE}"
        if version:
            return f"It was built with this TensorRT for this GPU, so it may be truncated or corrupted. {RECOVERY}"
        # The first bytes differ between major versions, so TensorRT cannot tell these apart.
        return f"It is truncated or corrupted, or is for another major version of TensorRT. {RECOVERY}"

    def _purpose(self) -> str:
        return f"for {self._built_with}. It will not load on a Jetson or in plain TensorRT: convert there instead."

    def _raise_no_gpu(self) -> NoReturn:
        raise RuntimeError(
            "A GPU is needed to run this engine, and PyTorch finds none. To compute its results on the CPU, call "
            "torch2trt.reference(converted)(*inputs)." + (f" The engine is {self._purpose()}" if self._target else "")
        )


def _mention(messages: list[str], pattern: str) -> bool:
    return any(re.search(pattern, message, re.IGNORECASE) for message in messages)


@functools.lru_cache(maxsize=None)
def _runtime(dla_core: int) -> Any:
    """It must outlive its engines. It, and not the builder, decides which DLA runs them."""
    runtime = _trt.library().Runtime(_trt.logger())
    if dla_core:
        runtime.DLA_core = dla_core
    return runtime
