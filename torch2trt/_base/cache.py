"""Where results are kept from one process to the next. They only save time, so all of it may be deleted."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import Any

from . import files


def folder(kind: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "torch2trt", kind)


def path_for(kind: str, key: object, suffix: str) -> Path:
    return folder(kind) / (hashlib.sha256(repr(key).encode()).hexdigest()[:32] + suffix)


def write_checked(path: Path, data: Any) -> None:
    """TensorRT trusts what it is given, so a checksum comes first."""
    files.write(path, hashlib.sha256(data).digest(), data)


def read_checked(path: Path) -> bytes:
    """Empty if the file is missing or damaged."""
    try:
        with open(path, "rb", buffering=0) as file:  # a buffer's rest would be joined to the data, in a second copy
            checksum, data = file.read(hashlib.sha256().digest_size), file.read()
    except OSError:
        return b""
    return data if hashlib.sha256(data).digest() == checksum else b""
