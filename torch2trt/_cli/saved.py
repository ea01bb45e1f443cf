"""Reads a checkpoint, an export or a plain engine."""

from __future__ import annotations

import hashlib
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Mapping, Sequence

import torch

from .._ir.signature import INDEX_OUTPUT, OVERFLOW_OUTPUT, Signature
from .._runtime import checkpoint, suffixes
from .._runtime.context import io_names
from .._runtime.export import files
from .._runtime.export.files import MANIFEST
from .._runtime.export.manifest import Entry
from .._runtime.foreign import signature_of
from .._runtime.plan import RECOVERY, ZIP_MAGIC, Plan
from ..trt_module import TRTModule
from .outcome import Exit, Failure

_ENGINE_START = re.compile(rb"[a-z]trt.{0,12}\0", re.DOTALL)  # the first letter varies with the version
_ENGINE_HEADER_BYTES = 24  # the last 8 are the length, with or without the header
_PICKLE_MAGIC = b"\x80"


@dataclass
class Saved:
    path: Path
    kind: str  # "checkpoint", "export" or "engine"
    format_version: int | None
    data: Any  # the serialised engine
    module: TRTModule  # whose engine is not loaded until `load` is called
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
        """Puts the engine on the GPU."""
        module = self.module
        try:
            module._engine = module._engine.load()
        except RuntimeError as error:
            raise Failure(f"{self.path}: {error}", Exit.UNAVAILABLE) from error
        module._device = torch.device("cuda", torch.cuda.current_device())
        if module._signature:
            return module._signature
        if not module.output_names:
            checks = INDEX_OUTPUT, OVERFLOW_OUTPUT
            module.output_names = [name for name in io_names(module.engine, "OUTPUT") if name not in checks]
            module.output_names.sort(key=_place_of)
        try:
            parts = module.input_names, module.output_names, module.input_flattener, module.output_flattener
            return signature_of(module.engine, *parts)
        except (TypeError, ValueError) as error:
            raise Failure(f"{self.path}: {error}") from error


def read(path: Path) -> Saved:
    """Needs neither a GPU nor TensorRT."""
    if path.is_dir() or path.name == MANIFEST:
        return _export(path if path.is_dir() else path.parent)
    with open(path, "rb") as file:
        start = file.read(_ENGINE_HEADER_BYTES)
    try:
        if start.startswith((ZIP_MAGIC, _PICKLE_MAGIC)):
            return _from_checkpoint(path)
        if not start and suffixes.names_an_engine(path):
            raise Failure(f"{path} is truncated: it has no bytes. {RECOVERY}")
        if not _ENGINE_START.match(start):
            raise Failure(f"{path} is not a checkpoint of torch2trt, an export or a TensorRT engine.")
        data = path.read_bytes()
        return Saved(path, "engine", None, data, _module(Plan(data)))
    except RuntimeError as error:
        raise Failure(str(error)) from error


def _place_of(output_name: str) -> float:
    """TensorRT 8 lists outputs in an order of its own, but the default names tell the model's."""
    numbered = re.fullmatch(r"output_(\d+)", output_name)
    return int(numbered[1]) if numbered else math.inf


def _module(plan: Plan, **attributes: Any) -> TRTModule:
    module = TRTModule()
    vars(module).update(attributes, _engine=plan)
    return module


def _from_checkpoint(path: Path) -> Saved:
    state = checkpoint.read_file(path)
    keys = [str(key) for key in state] if isinstance(state, Mapping) else []
    if "engine" not in keys:
        if inner := [key[: -len(".engine")] for key in keys if key.endswith(".engine")]:
            raise Failure(f"{path} is of a larger module. Save its {' or '.join(inner)} alone, with .save(path).")
        raise Failure(f"{path} holds no engine. If these are PyTorch's weights, give them to convert as --weights.")
    checkpoint.check_version(state, str(path))
    plan, attributes = checkpoint.read(state, str(path))
    module, others = _module(plan, **attributes), [key for key in keys if key not in checkpoint.KEYS]
    return Saved(path, "checkpoint", state.get("format_version"), state["engine"], module, other_keys=others)


def _export(folder: Path) -> Saved:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] == files.UNFINISHED:
            raise Failure(f"The export to {folder} was stopped before its end. Export again.")
        if manifest["format"] != files.FORMAT or manifest["format_version"] not in files.READ_VERSIONS:
            raise Failure(f"{folder / MANIFEST} is not a manifest that this torch2trt reads.")
        names = [name for name in (manifest["engine"], manifest["plugins"]) if name]
        if strangers := [name for name in names if name not in files.NAMES]:
            raise Failure(f"{folder / MANIFEST} names {strangers[0]!r}, which is no file of an export.")
        contents = {name: (folder / name).read_bytes() for name in names}
        for name, content in contents.items():
            if hashlib.sha256(content).hexdigest() != manifest["sha256"][name]:
                raise Failure(f"{folder / name} does not match its checksum. {RECOVERY}")
        data = contents[manifest["engine"]]
        built_with = " on ".join((manifest["built_with"] or {}).values())
        inputs = [tensor["name"] for tensor in manifest["inputs"] or ()]
        outputs = [tensor["name"] for tensor in manifest["outputs"] or () if tensor["role"] != "check"]
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise Failure(f"{folder} is not a whole export. {type(error).__name__}: {error}") from error
    module = _module(Plan(data, built_with), _built_with=built_with, input_names=inputs, output_names=outputs)
    return Saved(folder, "export", manifest["format_version"], data, module, manifest)
