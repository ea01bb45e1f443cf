"""Writes an engine for programs without Python. docs/reference/formats.md has the format."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from ..._ir.pixels import Scaling
from ..._trt.plugins import library
from ..engine import Engine, Platform
from ..state import bytes_of
from . import deepstream, folder, manifest, triton


def export(
    engine: Engine, path: str | os.PathLike[str], triton_name: str | None, triton_checks: bool, scaling: Any
) -> Path:
    """Returns the folder that has the manifest: `path`, or the model's own in a Triton repository."""
    if engine.handle is None:
        raise RuntimeError("This TRTModule has no engine to export. Call load_state_dict() first, or pass one in.")
    if triton_name is not None and scaling is not None:
        raise ValueError("Export for Triton and for DeepStream to two folders: their layouts differ.")
    if engine.signature and engine.signature.profile_count > 1 and (triton_name is not None or scaling is not None):
        raise ValueError(
            "This engine has several shape profiles, and the configurations for Triton and DeepStream describe one. "
            "Convert with one range, such as max_batch_size, or export with neither."
        )
    destination = Path(path) if triton_name is None else triton.folder_in(Path(path), triton_name)
    plan, contents = bytes(engine.handle.serialize()), {}
    if plugins := library.named_in(plan):
        contents[folder.PLUGINS] = _plugin_library(plugins, engine.built_with)
    file_names = {"plugins": folder.PLUGINS if plugins else None}
    if engine.initial_state:
        contents[folder.STATE] = b"".join(map(bytes_of, engine.initial_state.values()))
        file_names["initial_state"] = folder.STATE
    if scaling is not None:
        contents[folder.NVINFER] = deepstream.config(engine.signature, Scaling.of(scaling), bool(plugins)).encode()
    description = {**file_names, **manifest.describe(engine)}
    if triton_name is None:
        folder.write(destination, {folder.ENGINE: plan, **contents}, {"engine": folder.ENGINE, **description})
    else:
        triton.add_version(destination, plan, contents, description, engine.signature, triton_checks)
    return destination


def _plugin_library(plugins: list[str], built_with: Platform | None) -> bytes:
    """It is only read, so a machine that cannot load it can still pass it on."""
    try:
        path = Path(os.environ.get(library.VARIABLE) or library.find(plugins))
        data = path.read_bytes()
    except (library.Unavailable, OSError) as reason:
        raise RuntimeError(
            f"This engine needs torch2trt's plugins, and their library cannot be read: {reason}. "
            f"Set {library.VARIABLE} to the {library.FILE_NAME} that it was built with, or convert with plugins=False."
        ) from reason
    needed = re.match(r"TensorRT (\d+)", built_with.tensorrt) if built_with else None
    linked = library.linked_tensorrt(data)
    if needed and linked and int(needed[1]) != linked:
        raise RuntimeError(
            f"This engine is for {built_with}, but {path} is for TensorRT {linked}. "
            f"Set {library.VARIABLE} to the {library.FILE_NAME} that the engine was built with."
        )
    return data
