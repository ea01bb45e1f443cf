"""Finds the library, or has it built, and loads it, which registers its plugins with TensorRT."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import importlib
import os
import re
import threading
from pathlib import Path
from typing import Any, Collection, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from ... import _trt
from ..._base.errors import warn_caller
from .settings import KINDS, VERSION, Settings, number_codes

FILE_NAME = "libtorch2trt_ops.so"
BUILD_COMMAND = "python -m torch2trt.plugins build"
VARIABLE = "TORCH2TRT_PLUGINS"
_PACKAGED = Path(__file__).with_name(FILE_NAME)  # by `setup.py --plugins`
_NVIDIAS_FILE_NAME, _NVIDIAS_PLUGIN = "libtorch2trt_plugins.so", "ReflectionPad2dPlugin"
INNER_ENGINE = "Torch2trtInnerEngine"  # only for TensorRT 8
_NAMES = re.compile("|".join(sorted([*KINDS, INNER_ENGINE], reverse=True)).encode())


class Unavailable(Exception):
    """Says why."""


class Library(NamedTuple):
    path: Path
    digest: str
    offer_int64: Any = None  # the library of version 1.0.0 has neither of these functions
    multiplies_on_hopper: Any = None


class _Offer(ctypes.Structure):
    _fields_ = (("output", ctypes.c_void_p), ("wide", ctypes.c_void_p), ("is_taken", ctypes.c_bool))


_loaded: list[Library] = []  # at most one, since a plugin's name can be registered only once
_LOADING = threading.Lock()


def tensorrt_version() -> str:
    if not _trt.has_plugins():
        raise Unavailable(f"{_trt.version()} has no plugins")
    return str(_trt.library().__version__)


def find(names: Collection[str] = KINDS) -> Path:
    """A library for these plugins. It is built now if there is none."""
    if path := _ready():
        return path
    try:
        return Path(_cached().current_or_new())
    except (_builds().CompileError, OSError) as error:
        older = _older(names, error)
        warn_caller(f"torch2trt uses {older}, from an earlier version, because a new one could not be built: {error}")
        return older


def check_obtainable() -> None:
    """Raises what `find` would for want of tools, and builds nothing."""
    try:
        if not (_loaded or _ready()):
            _cached().toolchain()
    except (_builds().CompileError, OSError) as error:
        _older((), error)


def _builds() -> Any:
    return importlib.import_module("torch2trt.plugins._builds")  # a checkout has it outside this package


def _cached() -> Any:
    return _builds().Builds(tensorrt_version())


def _ready() -> Path | None:
    cached, chosen = _cached(), os.environ.get(VARIABLE)
    if chosen and not os.path.isfile(chosen):
        raise Unavailable(f"{VARIABLE} is {chosen}, which is not a file")
    return Path(chosen).absolute() if chosen else cached.current() or _first_with(KINDS, [_PACKAGED])


def _older(names: Collection[str], obstacle: Exception) -> Path:
    """A plugin's version fixes what it does, so what worked before an upgrade can go on with the library of then."""
    if path := _first_with(names, [*_cached().of_any_sources(), _PACKAGED]):
        return path
    raise Unavailable(f"the plugin library could not be built: {obstacle}") from obstacle


def _first_with(names: Collection[str], paths: list[Path]) -> Path | None:
    """They are only read, since a library cannot be unloaded."""
    for path in paths:
        with contextlib.suppress(OSError):
            data = path.read_bytes()
            if set(names) <= set(named_in(data)) and linked_tensorrt(data) == _cached().major:
                return path
    return None


def linked_tensorrt(library: bytes) -> int | None:
    match = re.search(rb"libnvinfer\.so\.(\d+)", library)
    return int(match[1]) if match else None


def load(names: Collection[str] = KINDS) -> Library:
    with _LOADING:
        if not _loaded:
            path = find(names)
            try:
                digest = hashlib.sha256(path.read_bytes()).hexdigest()[:12]
                handle = ctypes.CDLL(str(path))
            except OSError as error:
                raise Unavailable(
                    f"the plugin library does not load: {error}. Build it again ({BUILD_COMMAND})"
                ) from error
            if not any(map(creator, KINDS)):
                raise Unavailable(f"{path} is for another TensorRT. Build it again ({BUILD_COMMAND})")
            functions = (getattr(handle, f"torch2trt_{name}", None) for name in Library._fields[2:])
            _loaded.append(Library(path, digest, *functions))
    if missing := [name for name in names if not creator(name)]:
        cure = f"Build it again, or unset {VARIABLE}" if os.environ.get(VARIABLE) else f"Run: {BUILD_COMMAND}"
        raise Unavailable(f"{_loaded[0].path} is from an earlier torch2trt, and lacks {', '.join(missing)}. {cure}")
    return _loaded[0]


def is_loadable() -> bool:
    """Whether there is any library, though it may lack some plugins."""
    try:
        return bool(load(()))
    except Unavailable:
        return False


def creator(name: str) -> Any:
    return _trt.find_plugin_creator(name, VERSION)


def create(settings: Settings) -> Any:
    trt = _trt.library()
    types = {"i": trt.PluginFieldType.INT32, "f": trt.PluginFieldType.FLOAT32}
    # TensorRT borrows the names and the numbers.
    numbers = {name: np.array([getattr(settings, name)], code) for name, code in number_codes(type(settings)).items()}
    fields = [trt.PluginField(name, number, types[number.dtype.char]) for name, number in numbers.items()]
    return creator(settings.name).create_plugin(settings.name, trt.PluginFieldCollection(fields))


@contextlib.contextmanager
def offering_int64(addresses: Mapping[str, Sequence[int]]) -> Iterator[list[str]]:
    """Lets the plugins that are enqueued inside write each named output at its second address, as int64.

    The list then has the names of those that they did write there.
    """
    taken: list[str] = []
    offer = _loaded[0].offer_int64 if addresses and _loaded else None
    if offer is None:
        yield taken
        return
    offers = (_Offer * len(addresses))(*(_Offer(*pair) for pair in addresses.values()))
    try:
        offer(offers, len(offers))
        yield taken
    finally:
        offer(None, 0)
    taken += [name for name, each in zip(addresses, offers) if each.is_taken]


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
            load(names)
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
