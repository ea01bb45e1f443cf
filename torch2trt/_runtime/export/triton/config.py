"""Triton's config.pbtxt, from a manifest."""

from __future__ import annotations

from ..manifest import Entry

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


def of_engine(name: str, manifest: Entry) -> str:
    return _text(name, 'platform: "tensorrt_plan"', manifest, manifest["outputs"] or [], reshapes=True)


def of_checked_model(name: str, manifest: Entry) -> str:
    """It has no flags or lengths, and its results are cut."""

    def cut(y: Entry) -> Entry:
        padded = {each["axis"] for each in y["padded"]}
        return {**y, "shape": [-1 if axis in padded else length for axis, length in enumerate(y["shape"])]}

    outputs = [cut(y) for y in manifest["outputs"] if y["role"] not in ("check", "lengths")]
    return _text(name, 'backend: "python"', manifest, outputs, reshapes=False) + "instance_group { kind: KIND_CPU }\n"


def can_be_checked(manifest: Entry) -> bool:
    """Python's backend reads no types from an engine, and NumPy has no bfloat16."""
    if manifest["checks"] is None:
        return False
    return all(x["engine_dtype"] not in (None, "bfloat16") for x in manifest["inputs"] + manifest["outputs"])


def _text(name: str, backend: str, manifest: Entry, outputs: list[Entry], reshapes: bool) -> str:
    most = manifest.get("triton", {}).get("max_batch_size", 0)  # version 1.0.0 wrote no such key, and never batched
    lines = [f"name: {_quoted(name)}", backend, f"max_batch_size: {most}"]
    for side, tensors in (("input", manifest["inputs"] or []), ("output", outputs)):
        for tensor in tensors:
            lines += [f"{side} {{", *(f"  {field}" for field in _fields(tensor, bool(most), reshapes)), "}"]
    return "\n".join(lines + ["dynamic_batching {}"] * bool(most)) + "\n"


def _fields(tensor: Entry, is_batched: bool, reshapes: bool) -> list[str]:
    """What is not known is left out, and Triton reads it from the engine."""
    name, dtype, shape = tensor["name"], tensor["engine_dtype"], tensor["shape"]
    if shape == []:
        raise ValueError(f"Triton cannot serve {name}, which is a scalar. Give it an axis, as with .reshape(1).")
    if shape and 0 in shape:
        raise ValueError(f"Triton cannot serve {name}, whose shape {shape} is always empty. Leave it out of the model.")
    if dtype and dtype not in _TYPES:
        raise ValueError(f"Triton cannot serve {name}, which is {dtype}. Cast it in the model.")
    dims = shape and shape[is_batched:]
    fields = [f"name: {_quoted(name)}", dtype and f"data_type: {_TYPES[dtype]}", shape and f"dims: {dims or [1]}"]
    if dims == [] and reshapes:  # Triton demands an axis beside the batch
        fields.append("reshape { shape: [] }")
    return list(filter(None, fields))


def _quoted(text: str) -> str:
    """A string in protobuf's text format, which has an octal escape for any byte."""
    characters = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\' else f"\\{byte:03o}" for byte in text.encode()
    )
    return f'"{"".join(characters)}"'
