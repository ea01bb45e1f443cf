"""Where `convert` and `refit` write."""

from __future__ import annotations

import argparse
import os
import warnings
from pathlib import Path

from .._base import files
from .._runtime.checkpoint import promised_by
from .._runtime.export import folder, triton
from . import saved
from .outcome import Failure, failing_on

_WOULD_BE_LOST = "which this would replace. Delete it, or choose another --output."


def prepared(options: argparse.Namespace) -> tuple[Path, str]:
    """The path, once it is checked, and what it is to hold: an "export", an "engine" or a "checkpoint"."""
    path, kind = _chosen(options.output, is_folder=options.triton is not None or options.deepstream)
    check(path, kind, options.triton)
    return path, kind


def _chosen(text: str, is_folder: bool) -> tuple[Path, str]:
    if not text.strip():  # as from an unset variable
        raise Failure("--output is empty.")
    path = Path(text).expanduser()
    if is_folder or text.endswith(("/", os.sep)) or os.path.isdir(path):
        return path, "export"
    if (kind := promised_by(path)) == "another format":
        raise Failure(
            f"{path} names a format that convert does not write. "
            "Give a name.pth for a checkpoint, a name.engine for the plain engine, or a folder/ for an export."
        )
    return path, kind


def check(path: Path, kind: str, triton_name: str | None = None) -> None:
    """A build may take an hour, so whatever would stop its result from being saved is found first."""
    real = Path(os.path.realpath(path))
    if os.path.lexists(real) and not (real.is_dir() if kind == "export" else real.is_file()):
        raise Failure(f"{path} is not a {'folder' if kind == 'export' else 'plain file'}.")
    if triton_name is not None:
        with failing_on(ValueError, OSError):
            triton.check_room(triton.folder_in(real, triton_name))
    elif kind == "export":
        with failing_on(FileExistsError, prefix=f"{path} holds a file that this would replace. "):
            folder.check_room(real, [folder.ENGINE], {})
    elif os.path.exists(real):
        _check_is_ours(path)
        files.check_replaceable(path)
    try:
        with files.scratch_in(real if os.path.isdir(real) else real.parent) as scratch:
            Path(scratch, real.name or "probe").touch()
    except OSError as error:
        raise Failure(f"{path} cannot be written: {error.strerror}.") from error


def _check_is_ours(path: Path) -> None:
    if not path.stat().st_size:  # as from mktemp
        return
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's, about a file that is only being looked at
            others = saved.read(path).other_keys
    except Failure as failure:  # it may be the model's weights
        raise Failure(f"{path} holds something other than an intact engine, {_WOULD_BE_LOST}") from failure
    if others:
        raise Failure(f"{path} holds {others[0]!r} beside its engine, {_WOULD_BE_LOST}")
