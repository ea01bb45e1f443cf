"""Where results are kept from one process to the next. They only save time, so all of it may be deleted."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import Any

from . import files


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "torch2trt")


def name_for(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def write_checked(path: Path, data: Any) -> None:
    """TensorRT trusts what it is given, so a checksum comes first."""
    files.write(path, hashlib.sha256(data).digest(), data)


def read_checked(path: Path) -> bytes:
    """Empty if the file is missing or damaged."""
    try:
        with open(path, "rb") as file:
            checksum, data = file.read(hashlib.sha256().digest_size), file.read()
    except OSError:
        return b""
    return data if hashlib.sha256(data).digest() == checksum else b""
