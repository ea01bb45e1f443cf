"""A model's folder and its config.pbtxt in a repository of Triton Inference Server."""

from __future__ import annotations

from pathlib import Path

from ..._base.errors import warn_caller
from .manifest import Entry

_TYPES = {
    "float32": "TYPE_FP32",
    "float16": "TYPE_FP16",
    "bfloat16": "TYPE_BF16",
    "int64": "TYPE_INT64",
    "int32": "TYPE_INT32",
    "int8": "TYPE_INT8",
    "uint8": "TYPE_UINT8",
    "bool": "TYPE_BOOL",
}


def folder_in(repository: Path, name: object) -> Path:
    if not isinstance(name, str):
        raise TypeError(f"triton is the model's name in the repository, so it must be a string, not {name!r}.")
    if name.strip() in ("", ".", "..") or any(character in name for character in "/\\\0"):
        raise ValueError(f"triton={name!r} cannot be the name of a folder in {repository}. Give a plain name.")
    folder = repository / name
    if folder.resolve().parent != repository.resolve():
        raise ValueError(f"{folder} is a link that leads out of the repository. Choose another name.")
    return folder


def config(name: str, description: Entry) -> str:
    """Batching is off: Triton would join requests along axis 0, and nothing shows that the rows are independent."""
    lines = [f"name: {_quoted(name)}", 'platform: "tensorrt_plan"', "max_batch_size: 0"]
    if description["inputs"] is None:
        warn_caller(
            "This engine was built elsewhere and cannot be read with no GPU, so config.pbtxt lists no tensors. "
            "Triton will take axis 0 for a batch, and join requests along it. If it is not one, export on a GPU."
        )
    for side in ("input", "output"):
        for tensor in description[f"{side}s"] or ():
            lines += [f"{side} {{", *(f"  {field}" for field in _fields(tensor)), "}"]
    return "\n".join(lines) + "\n"


def _fields(tensor: Entry) -> list[str]:
    """What is not known is left out, and Triton reads it from the engine."""
    name, dtype, shape = tensor["name"], tensor["engine_dtype"], tensor["shape"]
    if shape == []:
        raise ValueError(f"Triton cannot serve {name}, which is a scalar. Give it an axis, as with .reshape(1).")
    if shape and 0 in shape:
        raise ValueError(f"Triton cannot serve {name}, whose shape {shape} is always empty. Leave it out of the model.")
    if dtype and dtype not in _TYPES:
        raise ValueError(f"Triton cannot serve {name}, which is {dtype}. Cast it in the model.")
    fields = [f"name: {_quoted(name)}", dtype and f"data_type: {_TYPES[dtype]}", shape and f"dims: {shape}"]
    return list(filter(None, fields))


def _quoted(text: str) -> str:
    """A string in protobuf's text format, which has an octal escape for any byte."""
    characters = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\' else f"\\{byte:03o}" for byte in text.encode()
    )
    return f'"{"".join(characters)}"'
