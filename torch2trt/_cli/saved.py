"""Reads a checkpoint, an export or a plain engine."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Mapping, Sequence

from .._ir.signature import INDEX_OUTPUT, OVERFLOW_OUTPUT, Signature
from .._runtime import checkpoint
from .._runtime.engine import RECOVERY, ZIP_MAGIC, Engine, Names, Platform, io_names
from .._runtime.export import folder
from .._runtime.export.manifest import Entry
from .._runtime.foreign import signature_of
from ..trt_module import TRTModule, module_of
from . import model_files
from .outcome import Exit, Failure, failing_on

_ENGINE_START = re.compile(rb"[a-z]trt.{0,12}\0", re.DOTALL)  # the first letter varies with the version
_ENGINE_HEADER_BYTES = 24  # the last 8 are the length, with or without the header
_PICKLE_MAGIC = b"\x80"


@dataclass
class Saved:
    path: Path
    kind: str  # "checkpoint", "export" or "engine"
    format_version: int | None
    data: Any  # the serialised engine
    engine: Engine  # not on the GPU until `load` is called
    names: Names
    manifest: Entry | None = None
    other_keys: Sequence[str] = ()  # what the user has saved in the same checkpoint

    def check_header(self) -> None:
        """All that can be told of an engine with no GPU to load it."""
        header = bytes(self.data[:_ENGINE_HEADER_BYTES])
        if not _ENGINE_START.match(header):
            raise Failure(f"{self.path} holds no TensorRT engine. {RECOVERY}")
        excess = len(self.data) - int.from_bytes(header[-8:], "little")
        if len(self.data) <= _ENGINE_HEADER_BYTES or not 0 <= excess <= _ENGINE_HEADER_BYTES:
            raise Failure(
                f"The engine in {self.path} is truncated or corrupted: it is not as long as it says. {RECOVERY}"
            )

    def load(self) -> Signature:
        """Puts the engine on the GPU. The signature is as a caller sees it."""
        with failing_on(RuntimeError, code=Exit.UNAVAILABLE, prefix=f"{self.path}: "):
            handle = self.engine.load().handle
        if self.engine.signature:
            return self.engine.signature.without_state()
        if not self.names.output_names:
            outputs = [name for name in io_names(handle, "OUTPUT") if name not in (INDEX_OUTPUT, OVERFLOW_OUTPUT)]
            self.names = self.names._replace(output_names=sorted(outputs, key=_place_of))
        with failing_on(TypeError, ValueError, prefix=f"{self.path}: "):
            return signature_of(handle, self.names)

    def module(self) -> TRTModule:
        return module_of(self.engine, self.names)


def read(path: Path) -> Saved:
    """Needs neither a GPU nor TensorRT."""
    with failing_on(RuntimeError):
        if path.is_dir() or path.name == folder.MANIFEST:
            return _export(path if path.is_dir() else path.parent)
        with open(path, "rb") as file:
            start = file.read(_ENGINE_HEADER_BYTES)
        if start.startswith((ZIP_MAGIC, _PICKLE_MAGIC)):
            return _from_checkpoint(path)
        if not start and checkpoint.promised_by(path) == "engine":
            raise Failure(f"{path} is truncated: it has no bytes. {RECOVERY}")
        if not _ENGINE_START.match(start):
            raise Failure(f"{path} is not a checkpoint of torch2trt, an export or a TensorRT engine.")
        data = path.read_bytes()
        return Saved(path, "engine", None, data, Engine(data), Names())


def _place_of(output_name: str) -> float:
    """TensorRT 8 lists outputs in an order of its own, but the default names tell the model's."""
    numbered = re.fullmatch(r"output_(\d+)", output_name)
    return int(numbered[1]) if numbered else math.inf


def _from_checkpoint(path: Path) -> Saved:
    if model_files.is_program(path):
        raise Failure(f"{path} is a PyTorch model, not an engine. Name what convert wrote first, and then the model.")
    state = checkpoint.read_file(path)
    keys = [str(key) for key in state] if isinstance(state, Mapping) else []
    if "engine" not in keys:
        if inner := [key[: -len(".engine")] for key in keys if key.endswith(".engine")]:
            raise Failure(f"{path} is of a larger module. Save its {' or '.join(inner)} alone, with .save(path).")
        raise Failure(f"{path} holds no engine. If these are PyTorch's weights, give them to convert as --weights.")
    engine, names = checkpoint.read(state, str(path))
    others = [key for key in keys if key not in checkpoint.KEYS]
    return Saved(path, "checkpoint", state.get("format_version"), state["engine"], engine, names, other_keys=others)


def _export(path: Path) -> Saved:
    if not (path / folder.MANIFEST).exists() and (models := sorted(path.glob(f"*/{folder.TRITON_CONFIG}"))):
        raise Failure(f"{path} is a Triton repository. Give one model's folder, such as {models[0].parent}.")
    try:
        manifest, data = folder.read(path)
        built_with = Platform(*map(str, manifest["built_with"].values())) if manifest["built_with"] else None
        inputs = [tensor["name"] for tensor in manifest["inputs"] or ()]
        outputs = [tensor["name"] for tensor in manifest["outputs"] or () if tensor["role"] != "check"]
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise Failure(f"{path} is not a whole export. {type(error).__name__}: {error}") from error
    engine = Engine(data, built_with=built_with)
    return Saved(path, "export", manifest["format_version"], data, engine, Names(inputs, outputs), manifest)
