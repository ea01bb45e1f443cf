"""Writes a file in one step, and tells a damaged one."""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile
import zipfile
from pathlib import Path
from typing import IO, Any

_CHUNK_BYTES = 1 << 20
_FOLDER_FLAG = 0x10


def write(path: Path, *parts: Any) -> None:
    """Another process reads the old file or the new one, never a part, and so does this machine after a power cut."""
    path = Path(os.path.realpath(path))
    check_replaceable(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with scratch_in(path.parent) as scratch:
        draft = Path(scratch, path.name)
        write_draft(draft, path, *parts)
        os.replace(draft, path)
    sync_folder(path.parent)


def check_replaceable(path: Path) -> None:
    """A rename asks only the folder for permission, and would replace a device or a pipe as well."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file.")
    if path.exists() and not path.is_file():
        raise FileExistsError(f"{path} is not a plain file. Choose another path.")
    if path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(f"{path} is read-only, so it is not replaced. Make it writable, or choose another path.")


def scratch_in(folder: Path) -> tempfile.TemporaryDirectory[str]:
    """Only its owner can read it."""
    return tempfile.TemporaryDirectory(prefix=".torch2trt-", dir=folder)


def write_draft(draft: Path, replaced: Path, *parts: Any) -> None:
    """It takes the mode of the file that it is to replace, and its group and owner as far as this user may."""
    with open(draft, "wb") as file:
        file.writelines(parts)
        file.flush()
        if replaced.exists():
            old = replaced.stat()
            if os.name == "posix":
                with contextlib.suppress(OSError):
                    os.chown(draft, -1, old.st_gid)
                    os.chown(draft, old.st_uid, -1)
            if draft.stat().st_mode != old.st_mode:  # a memory card has one mode for all, and refuses to set it
                draft.chmod(stat.S_IMODE(old.st_mode))
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Puts its renames on the disk, where the system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def check_archive(file: IO[bytes]) -> None:
    """`torch.load` does not look at its archive's checksums. This raises `BadZipFile`, and rewinds the file."""
    file.seek(0)
    if file.read(2) == b"PK":
        with zipfile.ZipFile(file) as archive:
            for entry in archive.infolist():
                if entry.external_attr & _FOLDER_FLAG and entry.file_size:  # torch would leave its tensor unfilled
                    raise zipfile.BadZipFile(f"{entry.filename!r} is marked as a folder")
                if entry.CRC:  # torch can be told to write 0 instead
                    with archive.open(entry) as contents:
                        while contents.read(_CHUNK_BYTES):
                            pass
    file.seek(0)
