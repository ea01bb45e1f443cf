"""Keeps the builder's timings of kernels on disk, so that a layer is timed once on each machine."""

from __future__ import annotations

import contextlib
import hashlib
import sys
from pathlib import Path
from typing import Any, Iterator

import torch

from . import _cache, _tensorrt

_CHECKSUM_BYTES = hashlib.sha256().digest_size


@contextlib.contextmanager
def attached(config: Any) -> Iterator[None]:
    """Goes around the build, once `config` is complete. A file that is damaged or cannot be written is no error."""
    path = _path(config)
    with _tensorrt.listening():
        cache = config.create_timing_cache(read(path))
        if cache is None or not config.set_timing_cache(cache, False):
            cache = config.create_timing_cache(b"")
            config.set_timing_cache(cache, False)
    yield
    with contextlib.suppress(OSError), _only_writer(path), _tensorrt.listening():
        saved = read(path)  # another build may have added to it meanwhile
        if saved and (theirs := config.create_timing_cache(saved)) is not None:
            cache.combine(theirs, False)
        if (merged := bytes(cache.serialize())) != saved:
            write(path, merged)


def read(path: Path) -> bytes:
    """TensorRT trusts what it is given, so a checksum comes first."""
    try:
        data = path.read_bytes()
    except OSError:
        return b""
    checksum, timings = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    return timings if hashlib.sha256(timings).digest() == checksum else b""


def write(path: Path, timings: bytes) -> None:
    _cache.write(path, hashlib.sha256(timings).digest() + timings)


def _cache_folder() -> Path:
    return _cache.folder() / "timings"


def _path(config: Any) -> Path:
    """A cached choice is not checked again, so builds that may choose from other kernels get other files.

    The flags tell apart TF32, and builds with an algorithm selector.
    """
    workspace = config.get_memory_pool_limit(_tensorrt.library().MemoryPoolType.WORKSPACE)
    options = config.flags, config.get_tactic_sources(), config.avg_timing_iterations, workspace
    return _cache_folder() / f"{_cache.name_for((_tensorrt.version(), torch.cuda.get_device_name(), options))}.bin"


@contextlib.contextmanager
def _only_writer(path: Path) -> Iterator[None]:
    """Without the lock, one of two builds that end together would lose its timings."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_suffix(".lock"), "w") as lock:
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
