"""An export on disk. The manifest's checksums tell an earlier export's files from the user's."""

from __future__ import annotations

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any, Collection, Iterable, Mapping

from ..._base import files
from ..._trt.plugins.library import FILE_NAME
from ..engine import RECOVERY

MANIFEST = "manifest.json"
ENGINE = "model.engine"
PLUGINS = FILE_NAME
TRITON_CONFIG = "config.pbtxt"
NVINFER = "nvinfer.txt"
STATE = "state.bin"
# Only these, so that a manifest cannot have another file read or removed.
NAMES = (ENGINE, PLUGINS, TRITON_CONFIG, NVINFER, STATE)
_TRITON_ENGINE = re.compile(r"[0-9]+/model\.plan")  # which is read, and never removed
FORMAT = "torch2trt-export"
FORMAT_VERSION = 3
_VERSION_WITHOUT_STATE = 2  # a reader of this one would take state for inputs like any other
# In the manifest's place while files are replaced. No reader takes the mixture for an export, and the next export
# knows both the old files and the new for its own.
UNFINISHED = "torch2trt-unfinished-export"


def write(
    folder: Path, contents: Mapping[str, bytes], description: Mapping[str, Any], keeps_versions: bool = False
) -> None:
    """A new folder appears whole. In an old one, all files are written before any is replaced, the manifest last."""
    checksums = {name: _checksum(data) for name, data in contents.items()}
    earlier = check_room(folder, contents, checksums, keeps_versions)
    if keeps_versions and PLUGINS in earlier:  # which an earlier version may need
        checksums.setdefault(PLUGINS, earlier[PLUGINS])
    version = FORMAT_VERSION if STATE in contents else _VERSION_WITHOUT_STATE
    manifest = {"format": FORMAT, "format_version": version, **description, "sha256": checksums}
    is_new = not folder.is_dir()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with files.scratch_in(folder.parent if is_new else folder) as scratch:
        staged = Path(scratch, "export")  # `scratch` itself is readable only by its owner
        for name, data in {**contents, MANIFEST: _encoded(manifest)}.items():
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            files.write_draft(staged / name, folder / name, data)
        if is_new:
            _sync_folders(staged, contents)
            staged.rename(folder)
        else:
            _replace(folder, staged, earlier, contents, manifest)
    files.sync_folder(folder.parent if is_new else folder)


def read(folder: Path) -> tuple[dict[str, Any], bytes]:
    """The manifest and the engine. A refusal is a RuntimeError, and a malformed manifest may raise any kind."""
    manifest = json.loads((folder / MANIFEST).read_bytes())
    if manifest["format"] == UNFINISHED:
        raise RuntimeError(f"The export to {folder} was stopped before its end. Export again.")
    if not _is_readable(manifest):
        raise RuntimeError(f"{folder / MANIFEST} is not a manifest that this torch2trt reads.")
    names = [name for name in (manifest["engine"], manifest["plugins"], manifest.get("initial_state")) if name]
    if strangers := [name for name in names if name not in NAMES and not _TRITON_ENGINE.fullmatch(name)]:
        raise RuntimeError(f"{folder / MANIFEST} names {strangers[0]!r}, which is no file of an export.")
    contents = {name: (folder / name).read_bytes() for name in names}
    if damaged := [name for name in names if _checksum(contents[name]) != manifest["sha256"][name]]:
        raise RuntimeError(f"{folder / damaged[0]} does not match its checksum. {RECOVERY}")
    return manifest, contents[manifest["engine"]]


def check_room(
    folder: Path, names: Collection[str], coming: Mapping[str, str], keeps_versions: bool = False
) -> dict[str, str]:
    """Raises unless those files can be written with no loss. Gives the checksums of what earlier exports left.

    A caller that `keeps_versions` has merged the user's edits into its configuration for Triton.
    """
    if os.path.lexists(folder) and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder. Export to another path.")
    recorded = [manifest["sha256"] for manifest in manifests_in(folder)]
    present = {name: _checksum_of(folder, name) for name in (*NAMES, *names)}
    if any(TRITON_CONFIG in each for each in recorded):
        if not keeps_versions:  # its checksum covers the user's edits too
            raise FileExistsError(
                f"{folder} is a model of a Triton repository, so nothing was exported. To add a version, export for "
                f"Triton to {folder.parent}, under the name {folder.name}."
            )
        recorded.append({TRITON_CONFIG: present[TRITON_CONFIG]})
    earlier = {name: found for name, found in present.items() if found and any(r.get(name) == found for r in recorded)}
    for name in names:
        path = folder / name
        if os.path.lexists(path) and name not in earlier and present[name] != coming.get(name):
            raise _in_the_way(path, "was not written by an export, or has been changed since")
    for name in (*names, *earlier, MANIFEST):
        files.check_replaceable(folder / name)
    return earlier


def _replace(
    folder: Path, staged: Path, earlier: Collection[str], names: Collection[str], manifest: Mapping[str, Any]
) -> None:
    note = {"format": UNFINISHED, "manifests": [*manifests_in(folder), manifest]}
    files.write_draft(staged / UNFINISHED, folder / MANIFEST, _encoded(note))
    os.replace(staged / UNFINISHED, folder / MANIFEST)
    files.sync_folder(folder)
    _sync_folders(staged, names)
    for name in dict.fromkeys(Path(name).parts[0] for name in names):  # a version's folder appears whole
        os.replace(staged / name, folder / name)
    for name in set(earlier) - manifest["sha256"].keys():
        (folder / name).unlink()
    files.sync_folder(folder)
    os.replace(staged / MANIFEST, folder / MANIFEST)


def _sync_folders(folder: Path, names: Iterable[str]) -> None:
    for parent in {(folder / name).parent for name in names} | {folder}:
        files.sync_folder(parent)


def manifests_in(folder: Path) -> list[dict[str, Any]]:
    """That of the last whole export, and those of any that were stopped since."""
    path = folder / MANIFEST
    if not os.path.lexists(path):
        return []
    try:
        manifest = json.loads(path.read_bytes()) if path.is_file() and not path.is_symlink() else {}
        found = manifest["manifests"] if manifest["format"] == UNFINISHED else [manifest]
        if all(map(_is_readable, found)):
            return [{**each, "sha256": dict(each["sha256"])} for each in found]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        pass
    raise _in_the_way(path, "is not a manifest that this torch2trt writes")


def _is_readable(manifest: Mapping[str, Any]) -> bool:
    return manifest["format"] == FORMAT and manifest["format_version"] in range(1, FORMAT_VERSION + 1)


def _checksum_of(folder: Path, name: str) -> str:
    """Empty for all but a plain file that lies in the folder itself."""
    path = folder / name
    return _checksum(path.read_bytes()) if path.is_file() and os.access(path, os.R_OK) and not path.is_symlink() else ""


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _encoded(manifest: Mapping[str, Any]) -> bytes:
    return f"{json.dumps(manifest, indent=2)}\n".encode()


def _in_the_way(path: Path, reason: str) -> FileExistsError:
    return FileExistsError(f"{path} {reason}, so nothing was exported. Move it away, or export to another folder.")
