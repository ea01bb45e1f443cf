"""Where results are kept from one process to the next. They only save time, so all of it may be deleted."""

from __future__ import annotations

import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "torch2trt")


def name_for(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def write(path: Path, *parts: Any) -> None:
    """Another process reads the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        with open(Path(scratch, path.name), "wb") as file:
            file.writelines(parts)
        os.replace(Path(scratch, path.name), path)


def write_checked(path: Path, data: Any) -> None:
    """TensorRT trusts what it is given, so a checksum comes first."""
    write(path, hashlib.sha256(data).digest(), data)


def read_checked(path: Path) -> bytes:
    """Empty if the file is missing or damaged."""
    try:
        with open(path, "rb") as file:
            checksum, data = file.read(hashlib.sha256().digest_size), file.read()
    except OSError:
        return b""
    return data if hashlib.sha256(data).digest() == checksum else b""
