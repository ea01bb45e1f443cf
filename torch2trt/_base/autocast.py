"""Reads autocast's state, and turns it off, on every version of torch."""

from __future__ import annotations

import contextlib
from typing import Iterator

import torch


def autocast_dtype(kind: str) -> torch.dtype | None:
    """On "cuda" or "cpu". None where autocast is off."""
    if hasattr(torch, "get_autocast_dtype"):
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    if kind == "cuda":
        return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
    return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    """torch's own guard became a context manager only in June 2023, and JetPack 5's torch may be older."""
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield
