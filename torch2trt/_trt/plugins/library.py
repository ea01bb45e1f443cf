"""Finds the built library and loads it, which registers its plugins with TensorRT."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import os
import re
import threading
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ... import _trt
from ..._base import cache
from .settings import KINDS, VERSION, Settings, number_codes

FILE_NAME = "libtorch2trt_ops.so"
BUILD_COMMAND = "python -m torch2trt.plugins build"
VARIABLE = "TORCH2TRT_PLUGINS"
_NVIDIAS_FILE_NAME, _NVIDIAS_PLUGIN = "libtorch2trt_plugins.so", "ReflectionPad2dPlugin"
_NAMES = re.compile("|".join(sorted(KINDS, reverse=True)).encode())


class Unavailable(Exception):
    """Says why."""


class Library(NamedTuple):
    path: Path
    digest: str


_loaded: list[Library] = []  # at most one, since a plugin's name can be registered only once
_LOADING = threading.Lock()


def tensorrt_major() -> int:
    if not _trt.has_plugins():
        raise Unavailable(f"{_trt.version()} has no plugins")
    return int(_trt.library().__version__.split(".")[0])


def cached_path() -> Path:
    return cache.folder("plugins") / f"tensorrt-{tensorrt_major()}" / FILE_NAME


def find() -> Path:
    cached, chosen = cached_path(), os.environ.get(VARIABLE)
    for path in [Path(chosen)] if chosen else [cached, Path(__file__).with_name(FILE_NAME)]:  # setup.py's is the last
        if os.path.isfile(path):
            return path.absolute()
    if chosen:
        raise Unavailable(f"{VARIABLE} is {chosen}, which is not a file")
    raise Unavailable(f"the plugin library has not been built ({BUILD_COMMAND})")


def load() -> Library:
    with _LOADING:
        if not _loaded:
            path = find()
            try:
                digest = hashlib.sha256(path.read_bytes()).hexdigest()[:12]
                ctypes.CDLL(str(path))
            except OSError as error:
                raise Unavailable(
                    f"the plugin library does not load: {error}. Build it again ({BUILD_COMMAND})"
                ) from error
            if not all(map(creator, KINDS)):
                raise Unavailable(f"{path} is for another TensorRT or torch2trt. Build it again ({BUILD_COMMAND})")
            _loaded.append(Library(path, digest))
        return _loaded[0]


def creator(name: str) -> Any:
    return _trt.find_plugin_creator(name, VERSION)


def create(settings: Settings) -> Any:
    trt = _trt.library()
    types = {"i": trt.PluginFieldType.INT32, "f": trt.PluginFieldType.FLOAT32}
    # TensorRT borrows the names and the numbers.
    numbers = {name: np.array([getattr(settings, name)], code) for name, code in number_codes(type(settings)).items()}
    fields = [trt.PluginField(name, number, types[number.dtype.char]) for name, number in numbers.items()]
    return creator(settings.name).create_plugin(settings.name, trt.PluginFieldCollection(fields))


def named_in(plan: Any) -> list[str]:
    """Those of our plugins that a serialised engine uses."""
    return sorted({name.decode() for name in _NAMES.findall(plan)})


def load_for(plan: Any) -> None:
    """Readies the plugins that a serialised engine names. The program may have loaded a library itself."""
    if re.search(_NVIDIAS_PLUGIN.encode(), plan):
        _load_nvidias()
    names = named_in(plan)
    try:
        if not all(map(creator, names)):
            load()
    except Unavailable as reason:
        raise RuntimeError(
            f"This engine needs torch2trt's plugins ({', '.join(names)}), but {reason}. "
            "An engine that is converted with plugins=False needs none."
        ) from reason


def _load_nvidias() -> None:
    """NVIDIA's torch2trt installs its library where the system's loader finds it, so it may still be there."""
    if _trt.find_plugin_creator(_NVIDIAS_PLUGIN, "1") is None:
        with contextlib.suppress(OSError):
            ctypes.CDLL(_NVIDIAS_FILE_NAME)
    if _trt.find_plugin_creator(_NVIDIAS_PLUGIN, "1") is None:
        raise RuntimeError(
            f"This engine needs {_NVIDIAS_PLUGIN} from {_NVIDIAS_FILE_NAME}, the plugin library of NVIDIA's torch2trt, "
            "which could not be loaded. Put its folder on LD_LIBRARY_PATH, or convert the model again: "
            "reflection padding now needs no plugin."
        )
