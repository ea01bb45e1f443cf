"""Keeps the builder's timings of kernels on disk, so that a layer is timed once on each machine."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path
from typing import Any, Iterator

import torch

from .. import _trt
from .._base import cache


@contextlib.contextmanager
def attached(config: Any) -> Iterator[None]:
    """Goes around the build, once `config` is complete. A file that is damaged or cannot be written is no error."""
    # A cached choice is not checked again, so builds that may choose from other kernels get other files.
    path = cache.path_for("timings", setting(config), ".bin")
    with _trt.muted():  # quirks.WARNS_OF_A_USABLE_TIMING_CACHE
        timings = config.create_timing_cache(cache.read_checked(path))
        if timings is None or not config.set_timing_cache(timings, False):
            timings = config.create_timing_cache(b"")
            config.set_timing_cache(timings, False)
    yield
    with contextlib.suppress(OSError), _only_writer(path), _trt.muted():
        saved = cache.read_checked(path)  # another build may have added to it meanwhile
        if saved and (theirs := config.create_timing_cache(saved)) is not None:
            timings.combine(theirs, False)
        if (merged := bytes(timings.serialize())) != saved:
            cache.write_checked(path, merged)


def setting(config: Any) -> object:
    """What decides the kernels on offer. The flags tell apart TF32, and builds with an algorithm selector."""
    workspace = config.get_memory_pool_limit(_trt.library().MemoryPoolType.WORKSPACE)
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    level = getattr(config, "builder_optimization_level", None)
    options = config.flags, config.get_tactic_sources(), config.avg_timing_iterations, workspace, level
    return _trt.version(), gpu.name, gpu.multi_processor_count, options


@contextlib.contextmanager
def _only_writer(path: Path) -> Iterator[None]:
    """Without the lock, one of two builds that end together would lose its timings."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_suffix(".lock"), "w") as lock:
        if sys.platform != "win32":
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
