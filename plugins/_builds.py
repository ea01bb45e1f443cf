"""The libraries in the user's cache: which of them suits this machine, and building one if none does.

    tensorrt-<major>/<key>/cuda13-sm_86-sm_89/libtorch2trt_ops.so

The key covers what must be the same. The last folder says what may differ: a newer driver or GPU runs the library too.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import platform
import re
import shutil
import threading
import time
from pathlib import Path
from typing import BinaryIO, Iterator, Sequence

import torch

from torch2trt._base import cache, files, status_line
from torch2trt._trt.plugins.library import BUILD_COMMAND, FILE_NAME

from . import _compile
from ._compile import CompileError as CompileError
from ._compile import Toolchain

_RETRY_AFTER = 24 * 3600  # seconds. The cause may have been a full disk, or a lack of memory
_BUILDING = threading.Lock()  # a lock on a file holds off only other processes
_failures: dict[Path, str] = {}  # also those that could not be written down


def torchs_cuda() -> int | None:
    return int(torch.version.cuda.split(".")[0]) if torch.version.cuda else None


def compiler_folder() -> Path:
    """Where `fetch` puts PyPI's packages. They are kept from torch's, which have the same names."""
    return cache.folder("plugins") / "compiler"


def find_nvcc() -> str:
    return _compile.find_nvcc(next(compiler_folder().glob("nvidia/*/bin/nvcc"), None), torchs_cuda())


class Builds:
    """Those for one version of TensorRT, such as "10.3.0"."""

    def __init__(self, tensorrt: str) -> None:
        self.major, minor = map(int, tensorrt.split(".")[:2])
        self._root = cache.folder("plugins") / f"tensorrt-{self.major}"
        self.fetched_headers = self._root / "include"
        self._folder = self._root / _digest(_source_digest(), minor, platform.machine(), platform.libc_ver())
        self._status = ""

    def current(self) -> Path | None:
        return next(iter(_suitable(self._folder)), None)

    def of_any_sources(self) -> list[Path]:
        return _suitable(self._root)

    def toolchain(self, include: Path | None = None) -> Toolchain:
        headers = _compile.find_headers(self.major, include, self.fetched_headers)
        return _compile.with_headers(find_nvcc(), headers)

    def current_or_new(self) -> Path:
        """A build that has failed is not tried again until its tools change, or a day has passed."""
        tools = self.toolchain()
        versions = [_compile.answer_of(program, "--version") for program in (tools.nvcc, "g++")]
        variables = sorted(item for item in os.environ.items() if item[0].startswith("NVCC_"))
        log = self._folder / f"failure-{_digest(tools, versions, variables, _compile.find_driver())}.log"
        with self._alone():
            if path := self.current():  # another thread or process has just built it
                return path
            if not (failure := _failures.get(log) or _recent(log)):
                try:
                    return self._build(tools, None)
                except (CompileError, OSError) as error:
                    failure = _failures[log] = str(error)
                    with contextlib.suppress(OSError):
                        files.write(log, failure.encode(errors="replace"))
        lines = failure.splitlines()
        cause = next((line for line in lines if re.search(r"\b(error|fatal|No such file)\b", line)), lines[0])
        raise CompileError(f"{cause.strip()} (the rest is in {log}). To try again: {BUILD_COMMAND}")

    def new(self, include: Path | None = None, architectures: Sequence[str] | None = None) -> Path:
        tools = self.toolchain(include)
        with self._alone():
            path = self._build(tools, architectures)
            with contextlib.suppress(OSError), files.scratch_in(self._root) as scratch:  # not all disks have links
                os.symlink(path.relative_to(self._root), link := Path(scratch, FILE_NAME))
                os.replace(link, self._root / FILE_NAME)  # where version 1.0.0 put it, and scripts look for it
        return path

    def _build(self, tools: Toolchain, architectures: Sequence[str] | None) -> Path:
        def on_progress(done: int, count: int) -> None:
            self._status = f"{done}/{count} files"

        asked = architectures or _compile.own_architectures(tools.nvcc)
        # An old GPU that nvcc has dropped is listed too, or the library would be built again at every start.
        gpus = {*map(_compile.architecture_number, asked), *([] if architectures else _compile.find_driver().gpus)}
        name = "-".join([f"cuda{_compile.cuda_major(tools.nvcc)}", *(f"sm_{gpu}" for gpu in sorted(gpus))])
        _compile.build(path := self._folder / name / FILE_NAME, tools, asked, on_progress)
        return path

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """The system frees the lock of a process that is killed, and a forked child does not inherit it."""
        import fcntl  # Windows has none, and never gets this far

        self._status = "waiting for another build of them"
        shown = status_line.shown(lambda seconds: f"Compiling torch2trt's plugins: {seconds:.0f} s, {self._status}")
        with shown, _BUILDING, self._lock_file() as lock:
            with contextlib.suppress(OSError):  # on a file system with no locks, each process builds for itself
                fcntl.lockf(lock, fcntl.LOCK_EX)
                for abandoned in self._folder.glob(f"*/{_compile.SCRATCH_PREFIX}*"):
                    shutil.rmtree(abandoned, ignore_errors=True)
            yield

    def _lock_file(self) -> BinaryIO:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            return open(self._folder / "lock", "ab")
        except OSError as error:
            raise CompileError(
                f"{error}. Set XDG_CACHE_HOME to a folder that you can write to, or chown this one if sudo made it"
            ) from error


def _suitable(folder: Path) -> list[Path]:
    """The libraries under it that this machine can run, the latest first."""
    driver = _compile.find_driver()

    def suits(path: Path) -> bool:
        match = re.match(r"cuda(\d+)-sm_(\d+)", path.parent.name)  # version 1.0.0 did not say
        return not match or (driver.runs(int(match[1])) and all(int(match[2]) <= gpu for gpu in driver.gpus))

    # Unlike `rglob`, this passes over a folder that cannot be read, or that a build removes meanwhile.
    paths = [Path(parent, FILE_NAME) for parent, _, names in os.walk(folder) if FILE_NAME in names]
    paths = [path for path in paths if not os.path.islink(path)]  # only its target's folder says what it suits
    return sorted(filter(suits, paths), key=os.path.getmtime, reverse=True)


def _recent(log: Path) -> str:
    with contextlib.suppress(OSError):
        if abs(time.time() - log.stat().st_mtime) < _RETRY_AFTER:  # a Jetson's clock may start in 1970
            return log.read_text(encoding="utf-8", errors="replace")
    return ""


@functools.lru_cache(maxsize=None)
def _source_digest() -> str:
    """The compiler's flags count as sources."""
    return _digest(*((path.name, path.read_bytes()) for path in [*_compile.SOURCES, Path(_compile.__file__)]))


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
