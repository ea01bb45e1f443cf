"""The saved form of a `TRTModule`: NVIDIA's keys, and ours beside them."""

from __future__ import annotations

import hashlib
import io
import json
import os
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, Mapping

import torch

from .._base import files
from .._ir.routes import Route
from .._ir.signature import Signature
from ..flattener import Flattener
from . import suffixes
from .plan import RECOVERY, ZIP_MAGIC, Plan

if TYPE_CHECKING:
    from ..trt_module import TRTModule

FORMAT_VERSION = 5
_NAME_KEYS = ("input_names", "output_names")
_FLATTENER_KEYS = ("input_flattener", "output_flattener")
_DESCRIBING_KEYS = (*_NAME_KEYS, *_FLATTENER_KEYS, "signature", "built_with", "target", "routes")
REQUIRED_KEYS = ("engine", *_NAME_KEYS)
KEYS = ("engine", *_DESCRIBING_KEYS, "format_version", "engine_size", "checksum")


def entries_of(module: TRTModule) -> dict[str, Any]:
    engine = bytearray(module.engine.serialize())
    flatteners = {key: getattr(module, key) for key in _FLATTENER_KEYS}
    saved = {
        "engine": engine,
        "input_names": module.input_names and list(module.input_names),
        "output_names": module.output_names and list(module.output_names),
        # NVIDIA's loader takes a missing flattener, but not None.
        **{key: flattener.dict() for key, flattener in flatteners.items() if flattener is not None},
        "format_version": FORMAT_VERSION,
        "signature": module._signature and module._signature.to_dict(),
        "built_with": module._built_with,
        "target": module._target,
        "routes": [dict(route._asdict()) for route in module.routes],
        "engine_size": len(engine),
    }
    return {**saved, "checksum": _checksum(saved)}


def check_version(saved: Mapping[str, Any], subject: str) -> None:
    version = saved.get("format_version", 0)
    if not isinstance(version, int):
        raise _corrupted(subject, f"its format version is {version!r}")
    if version > FORMAT_VERSION:
        raise RuntimeError(
            f"{subject} has format version {version}, and this torch2trt reads up to {FORMAT_VERSION}. "
            "Upgrade torch2trt."
        )


def read(saved: Mapping[str, Any], subject: str) -> tuple[Plan, dict[str, Any]]:
    """The engine, and the module's other attributes by name. TensorRT trusts its input, so damage is found here."""
    try:
        if saved.get("format_version", 0) >= 4:
            _check_intact(saved, subject)
        built_with, target = saved.get("built_with", ""), saved.get("target")
        signature = Signature.from_dict(saved["signature"]) if saved.get("signature") else None
        return Plan(saved["engine"], built_with, target, signature.dla_core if signature else 0), {
            **{key: saved[key] for key in _NAME_KEYS},
            **{key: Flattener.from_dict(saved[key]) if saved.get(key) else None for key in _FLATTENER_KEYS},
            "_signature": signature,
            "_built_with": built_with,
            "_target": target,
            "routes": tuple(Route(**route) for route in saved.get("routes", ())),  # format 1 has none
        }
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise _corrupted(subject, f"an entry is missing or malformed ({error!r})") from error


def write_file(state: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    if suffixes.names_an_engine(path) or suffixes.names_another_format(path):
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
        except MemoryError:
            raise
        except Exception as error:  # a damaged pickle can raise any kind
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
    return digest.hexdigest()


def _corrupted(subject: str, evidence: str) -> RuntimeError:
    return RuntimeError(f"{subject} is corrupted: {evidence}. {RECOVERY}")
