"""The most that a conversion takes. docs/reference/limits.md states these."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from typing import Iterator, Sequence

import torch

from .errors import ConversionError

MOST_ELEMENTS = 2**31 - 1  # of an input at its greatest shape. TensorRT 8 counts them in 32 bits
MOST_INPUTS = 2048
MOST_LEVELS = 32  # of nesting, in the inputs or the result
MOST_ITEMS = 100_000  # tensors, constants and containers, in the inputs or the result
MOST_MODULE_LEVELS = 200  # Python's own limit on recursion stops eager at about 300
MOST_NAME_BYTES = 1024


class OverCapacity(ConversionError, ValueError):
    """Past one of the limits. `check` gives it as a verdict, and to a caller who checks arguments it is a bad value."""


def check_module_depth(model: object) -> None:
    level = [model] if isinstance(model, torch.nn.Module) else []
    for _ in range(MOST_MODULE_LEVELS + 1):
        level = list({id(child): child for module in level for child in module.children()}.values())
    if level:
        raise OverCapacity(
            f"Submodules are nested more than {MOST_MODULE_LEVELS} deep, which is the limit, or one holds itself. "
            "Put them side by side in one Sequential."
        )


def is_out_of_memory(error: BaseException | None) -> bool:
    """torch's allocator for the CPU raises a plain `RuntimeError`."""
    is_of_the_cpu = type(error) is RuntimeError and "DefaultCPUAllocator" in str(error)
    return is_of_the_cpu or isinstance(error, (MemoryError, torch.cuda.OutOfMemoryError))


def release_spare_memory() -> None:
    """torch and glibc each keep what was freed, where TensorRT cannot use it. On a Jetson it is all one memory."""
    torch.cuda.empty_cache()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


@contextlib.contextmanager
def memory_explained(inputs: Sequence[object]) -> Iterator[None]:
    """Shapes within the limits may still be too much for this machine."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        shown = ", ".join(map(str, inputs[:4])) + ", ..." * (len(inputs) > 4)
        raise ConversionError(
            f"There is not enough memory to convert for {shown}. Conversion runs the model a few times, and keeps "
            "copies of its inputs and results. Give a smaller sample, opt_shapes or max_shapes, or free some memory."
        ) from error
