"""What a file's name promises that it holds."""

from __future__ import annotations

import os

_ENGINE = (".engine", ".plan", ".trt")
_OTHER_FORMATS = (
    *(".onnx", ".ort", ".safetensors", ".pt2", ".torchscript", ".tflite", ".pb", ".uff", ".wts", ".gguf", ".h5"),
    *(".npy", ".npz", ".json", ".yaml", ".yml", ".pbtxt", ".txt", ".py", ".so", ".gz"),
)


def names_an_engine(path: str | os.PathLike[str]) -> bool:
    return _suffix(path) in _ENGINE


def names_another_format(path: str | os.PathLike[str]) -> bool:
    """One that is neither an engine nor a checkpoint."""
    return _suffix(path) in _OTHER_FORMATS


def _suffix(path: str | os.PathLike[str]) -> str:
    _, dot, ending = os.path.basename(path).rstrip(". \r\n").lower().rpartition(".")
    return dot + ending
