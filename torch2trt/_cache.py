"""Where results are kept from one process to the next. They only save time, so all of it may be deleted."""

from __future__ import annotations

import hashlib
import os
import tempfile
from pathlib import Path


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "torch2trt")


def name_for(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def write(path: Path, data: bytes) -> None:
    """Another process reads the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        Path(scratch, path.name).write_bytes(data)
        os.replace(Path(scratch, path.name), path)
