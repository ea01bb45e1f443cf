"""What a file's name promises that it holds."""

from __future__ import annotations

import os

_ENGINE = (".engine", ".plan", ".trt")
_OTHER_FORMATS = (
    *(".onnx", ".ort", ".safetensors", ".pt2", ".torchscript", ".tflite", ".pb", ".uff", ".wts", ".gguf", ".h5"),
    *(".npy", ".npz", ".json", ".yaml", ".yml", ".pbtxt", ".txt", ".py", ".so", ".gz"),
)


def promised_by(path: str | os.PathLike[str]) -> str:
    """One of "engine", "another format" and "checkpoint", which any other name may hold."""
    name = os.path.basename(path).rstrip(". \r\n").lower()
    return "engine" if name.endswith(_ENGINE) else "another format" if name.endswith(_OTHER_FORMATS) else "checkpoint"
