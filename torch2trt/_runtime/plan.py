"""An engine as bytes, before it is loaded on a GPU."""

from __future__ import annotations

import functools
import warnings
from typing import Any, NoReturn

import torch

from .. import _tensorrt
from .._plugins import library


class Plan:
    """Stands in for an `ICudaEngine` that this machine has not loaded, or cannot. It can still be saved."""

    def __init__(self, data: Any, built_with: str = "", target: str | None = None) -> None:
        self._data, self._built_with, self._target = data, built_with, target

    def serialize(self) -> bytes:
        if self._target:
            warnings.warn(f"This engine is {self._purpose()}", stacklevel=2)
        return bytes(self._data)

    def load(self) -> Any:
        if not _tensorrt.has_gpu():
            self._raise_no_gpu()
        library.load_for(self._data)
        with _tensorrt.listening() as messages:
            engine = _runtime().deserialize_cuda_engine(self._data)
        if engine is None:
            origin = f" It was built with {self._built_with}." if self._built_with else ""
            raise RuntimeError(
                f"{_tensorrt.version()} on {torch.cuda.get_device_name()} cannot load this engine.{origin} "
                "An engine needs the TensorRT version and the kind of GPU that it was built for; convert the model "
                f"again on this machine. TensorRT says:{_tensorrt.quoted(messages)}"
            )
        return engine

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{name} is not available: this engine is not loaded on a GPU, and has only serialize().")

    def _purpose(self) -> str:
        return f"for {self._built_with}. It will not load on a Jetson or in plain TensorRT: convert there instead."

    def _raise_no_gpu(self) -> NoReturn:
        raise RuntimeError(
            "A GPU is needed to run this engine, and PyTorch finds none. To compute its results on the CPU, call "
            "torch2trt.reference(converted)(*inputs)." + (f" The engine is {self._purpose()}" if self._target else "")
        )


@functools.lru_cache(maxsize=None)
def _runtime() -> Any:
    """It must outlive its engines."""
    return _tensorrt.library().Runtime(_tensorrt.logger())
