"""Turns autocast off for the length of a `with` block."""

from __future__ import annotations

import contextlib
from typing import Iterator

import torch


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    """torch's own guard became a context manager only in June 2023, and JetPack 5's torch may be older."""
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield
