"""Puts an export on disk. The manifest's checksums tell an earlier export's files from the user's."""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any, Mapping

from .._plugins.library import FILE_NAME

MANIFEST = "manifest.json"
ENGINE = "model.engine"
PLUGINS = FILE_NAME
TRITON_ENGINE = "1/model.plan"
TRITON_CONFIG = "config.pbtxt"
_HEADER = {"format": "torch2trt-export", "format_version": 1}


def write(folder: Path, contents: Mapping[str, bytes], description: Mapping[str, Any]) -> None:
    """A new folder appears whole. In an old one, all files are written before any is replaced, the manifest last."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder. Export to another path.")
    checksums = {name: hashlib.sha256(data).hexdigest() for name, data in contents.items()}
    earlier = _earlier_checksums(folder)
    for name in contents:
        path = folder / name
        if path.parent != folder and path.parent.is_symlink():
            raise _in_the_way(path.parent, "is a link")
        if os.path.lexists(path) and not _has_checksum(path, earlier.get(name), checksums[name]):
            raise _in_the_way(path, "was not written by an export, or has been changed since")
    # Only these names, so that a manifest cannot have any other file removed.
    unneeded = {ENGINE, PLUGINS, TRITON_ENGINE, TRITON_CONFIG} - contents.keys()
    stale = [folder / name for name in unneeded if name in earlier and _has_checksum(folder / name, earlier[name])]
    manifest = json.dumps({**_HEADER, **description, "sha256": checksums}, indent=2) + "\n"
    _replace(folder, {**contents, MANIFEST: manifest.encode()})
    for path in stale:
        path.unlink()


def _replace(folder: Path, contents: Mapping[str, bytes]) -> None:
    is_new = not folder.is_dir()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".torch2trt-", dir=folder.parent if is_new else folder) as scratch:
        staged = Path(scratch, "export")  # `scratch` itself is readable only by its owner
        for name, data in contents.items():
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            with open(staged / name, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        if is_new:
            staged.rename(folder)
            return
        for name in contents:
            (folder / name).parent.mkdir(exist_ok=True)
            os.replace(staged / name, folder / name)


def _earlier_checksums(folder: Path) -> dict[str, str]:
    path = folder / MANIFEST
    if not os.path.lexists(path):
        return {}
    try:
        manifest = json.loads(path.read_bytes())
        if not path.is_symlink() and all(manifest[key] == value for key, value in _HEADER.items()):
            return dict(manifest["sha256"])
    except (OSError, ValueError, KeyError, TypeError):
        pass
    raise _in_the_way(path, "is not a manifest that this torch2trt writes")


def _has_checksum(path: Path, *checksums: str | None) -> bool:
    return path.is_file() and not path.is_symlink() and hashlib.sha256(path.read_bytes()).hexdigest() in checksums


def _in_the_way(path: Path, reason: str) -> FileExistsError:
    return FileExistsError(f"{path} {reason}, so nothing was exported. Move it away, or export to another folder.")
