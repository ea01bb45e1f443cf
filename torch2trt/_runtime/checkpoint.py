"""The saved form of a `TRTModule`: NVIDIA's keys, and ours beside them."""

from __future__ import annotations

import copy
import hashlib
import io
import json
import os
import zipfile
from pathlib import Path
from typing import Any, Mapping

import torch

from .._base import files
from .._base.capacity import is_out_of_memory
from .._ir.routes import Route
from .._ir.signature import Signature
from .engine import RECOVERY, ZIP_MAGIC, Engine, Names, Platform
from .state import bytes_of

FORMAT_VERSION = 6
_PLAIN_VERSION = 5  # with no state, no recipe and one shape profile. Earlier releases read it
_OLDEST_VERSION = 4
_NVIDIAS_VERSION = 0  # its checkpoints have none
_DESCRIBING_KEYS = (*Names._fields, "signature", "built_with", "target", "routes")
REQUIRED_KEYS = ("engine", "input_names", "output_names")
_STATE_KEYS = ("state", "initial_state")
KEYS = ("engine", *_DESCRIBING_KEYS, *_STATE_KEYS, "recipe", "format_version", "engine_size", "checksum")
_ENGINE_SUFFIXES = (".engine", ".plan", ".trt")
_OTHER_SUFFIXES = (
    *(".onnx", ".ort", ".safetensors", ".pt2", ".torchscript", ".tflite", ".pb", ".uff", ".wts", ".gguf", ".h5"),
    *(".npy", ".npz", ".json", ".yaml", ".yml", ".pbtxt", ".txt", ".py", ".so", ".gz"),
)


def entries_of(engine: Engine, names: Names, state: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """`state` is on the CPU, and goes in as it is."""
    data = bytearray(engine.handle.serialize())
    has_profiles = engine.signature is not None and engine.signature.profile_count > 1
    saved = {
        "engine": data,
        # NVIDIA's loader takes a missing flattener, but not None.
        **{key: value for key, value in names._asdict().items() if value is not None or key in REQUIRED_KEYS},
        "format_version": FORMAT_VERSION if state or has_profiles or engine.recipe else _PLAIN_VERSION,
        "signature": engine.signature and engine.signature.to_dict(),
        "built_with": str(engine.built_with or ""),
        "target": engine.target,
        "routes": [route._asdict() for route in engine.routes],
        "engine_size": len(data),
    }
    if engine.recipe:
        saved["recipe"] = copy.deepcopy(engine.recipe)
    if state:
        saved.update(state=state, initial_state={name: x.clone() for name, x in engine.initial_state.items()})
    return {**saved, "checksum": _checksum(saved)}


def check_version(saved: Mapping[str, Any], subject: str) -> None:
    version = saved.get("format_version", _NVIDIAS_VERSION)
    if not isinstance(version, int):
        raise _corrupted(subject, f"its format version is {version!r}")
    if version != _NVIDIAS_VERSION and not _OLDEST_VERSION <= version <= FORMAT_VERSION:
        raise RuntimeError(
            f"{subject} has format version {version}, and this torch2trt reads {_OLDEST_VERSION} to {FORMAT_VERSION}. "
            + ("Upgrade torch2trt." if version > FORMAT_VERSION else "Convert the model again.")
        )


def read(saved: Mapping[str, Any], subject: str) -> tuple[Engine, Names]:
    """The engine is not loaded yet. TensorRT trusts its input, so damage is found here."""
    check_version(saved, subject)
    try:
        if saved.get("format_version"):
            _check_intact(saved, subject)
        if saved["engine"] is None:
            raise TypeError("engine is None")
        tensorrt, _, gpu = saved.get("built_with", "").partition(" on ")
        engine = Engine(
            saved["engine"],
            Signature.from_dict(saved["signature"]) if saved.get("signature") else None,
            Platform(tensorrt, gpu) if tensorrt else None,
            saved.get("target"),
            tuple(Route(**route) for route in saved.get("routes", ())),
            initial_state={name: x.to("cpu", copy=True) for name, x in saved.get("initial_state", {}).items()},
            recipe=copy.deepcopy(saved.get("recipe")),
        )
        nestings = (saved.get(key) for key in ("input_flattener", "output_flattener"))
        flatteners = ({"schema": x["schema"], "size": x["size"]} if x else None for x in nestings)
        return engine, Names(saved["input_names"], saved["output_names"], *flatteners)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise _corrupted(subject, f"an entry is missing or malformed ({error!r})") from error


def promised_by(path: str | os.PathLike[str]) -> str:
    """What a file's name says that it holds: an "engine", "another format", or else a "checkpoint"."""
    name = os.path.basename(path).rstrip(". \r\n").lower()
    if name.endswith(_ENGINE_SUFFIXES):
        return "engine"
    return "another format" if name.endswith(_OTHER_SUFFIXES) else "checkpoint"


def write_file(state: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    if promised_by(path) != "checkpoint":
        raise ValueError(
            f"save() writes a checkpoint, which is not what the name {os.path.basename(path)!r} promises. End it in "
            ".pth. For the plain engine call export(folder), or write engine.serialize() to the file."
        )
    if os.fspath(path).endswith(("/", os.sep)):
        raise IsADirectoryError(f"{path} names a folder. Name a file, or call export(folder).")
    buffer = io.BytesIO()
    torch.save(state, buffer)
    files.write(Path(path), buffer.getbuffer())


def read_file(path: str | os.PathLike[str]) -> Any:
    with open(path, "rb") as file:
        if ZIP_MAGIC.startswith(file.read(len(ZIP_MAGIC))) and not zipfile.is_zipfile(file):
            raise RuntimeError(f"{path} is truncated: the end of the file is missing. {RECOVERY}")
        try:
            files.check_archive(file)
            return torch.load(file, map_location="cpu")
        except Exception as error:  # a damaged pickle can raise any kind
            if is_out_of_memory(error):
                raise
            raise RuntimeError(f"{path} is corrupted, or is not a checkpoint. {RECOVERY}") from error


def _check_intact(saved: Mapping[str, Any], subject: str) -> None:
    size, expected = len(saved["engine"]), saved["engine_size"]
    if size < expected:
        raise RuntimeError(f"{subject} is truncated: its engine has {size} of {expected} bytes. {RECOVERY}")
    if _checksum(saved) != saved["checksum"]:
        raise _corrupted(subject, "its contents do not match its checksum")


def _checksum(saved: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(saved["engine"])
    digest.update(json.dumps([saved.get(key) for key in _DESCRIBING_KEYS], skipkeys=True, default=str).encode())
    if "recipe" in saved:
        digest.update(json.dumps(saved["recipe"]).encode())
    for name, x in (entry for key in _STATE_KEYS for entry in saved.get(key, {}).items()):
        digest.update(f"{name} {x.dtype} {list(x.shape)}".encode() + bytes_of(x))
    return digest.hexdigest()


def _corrupted(subject: str, evidence: str) -> RuntimeError:
    return RuntimeError(f"{subject} is corrupted: {evidence}. {RECOVERY}")
