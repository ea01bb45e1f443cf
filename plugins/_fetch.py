"""Gets what pip's TensorRT lacks to build the library. Only the `fetch` command imports this, or uses the network."""

from __future__ import annotations

import contextlib
import hashlib
import http.client
import json
import os
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

from torch2trt._base import files

from . import _builds, _compile
from ._compile import CompileError

REPOSITORY = "https://raw.githubusercontent.com/NVIDIA/TensorRT"
# For each major version, its oldest headers under the Apache licence: a later TensorRT takes plugins built on them.
HEADERS = Path(__file__).with_name("headers.json")
PACKAGES = Path(__file__).with_name("compiler.txt")
_PACKAGES_CUDA = 13
_PATIENCE = 30  # seconds
_MOST_BYTES = 1 << 22


def headers(builds: _builds.Builds, repository: str) -> Path:
    """Those that this machine has, or else NVIDIA's. Nothing is kept unless every file has its checksum."""
    with contextlib.suppress(CompileError):
        return _compile.find_headers(builds.major)
    pinned = json.loads(HEADERS.read_text()).get(str(builds.major))
    if not pinned:
        raise CompileError(f"no headers are known for TensorRT {builds.major}. Set TENSORRT_ROOT to NVIDIA's package")
    folder, source = builds.fetched_headers, f"{repository.rstrip('/')}/{pinned['commit']}/include"
    missing = {name: checksum for name, checksum in pinned["sha256"].items() if not _holds(folder / name, checksum)}
    contents = {name: _download(f"{source}/{name}", checksum) for name, checksum in missing.items()}
    # A folder counts as headers once it has this file, so an interruption leaves none that lack a part.
    for name in sorted(contents, key=lambda name: name == "NvInferVersion.h"):
        files.write(folder / name, contents[name])
    return folder


def _holds(path: Path, checksum: str) -> bool:
    return path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == checksum


def _download(url: str, checksum: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=_PATIENCE) as response:
            data: bytes = response.read(_MOST_BYTES)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise CompileError(
            f"{url} could not be fetched: {error}. With no network, set TENSORRT_ROOT to NVIDIA's tar package"
        ) from error
    if hashlib.sha256(data).hexdigest() != checksum:
        raise CompileError(f"{url} gave {len(data):,} bytes that do not have the pinned checksum, so nothing was kept")
    return data


def compiler() -> str:
    """This machine's nvcc if it is for torch's CUDA. Otherwise PyPI's, if torch and the driver are new enough."""
    cuda, driver, nvcc = _builds.torchs_cuda() or _PACKAGES_CUDA, _compile.find_driver(), None
    with contextlib.suppress(CompileError):
        nvcc = _builds.find_nvcc()
    newest = min(cuda, driver.cuda or cuda)
    if nvcc and (newest < _PACKAGES_CUDA or _compile.cuda_major(nvcc) >= _PACKAGES_CUDA):
        return nvcc
    if newest < _PACKAGES_CUDA:
        raise CompileError(
            f"PyPI has nvcc only from CUDA {_PACKAGES_CUDA}, and {'torch' if newest == cuda else 'the driver'} is for "
            f"CUDA {newest}. Install that CUDA toolkit, from NVIDIA or conda-forge, and run this command again"
        )
    _install(_builds.compiler_folder())
    return _builds.find_nvcc()


def _install(folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with files.scratch_in(folder.parent) as scratch:
        draft = Path(scratch, folder.name)
        options = ["--no-deps", "--only-binary=:all:", "--require-hashes", "--target", str(draft), "-r", str(PACKAGES)]
        if subprocess.run([sys.executable, "-m", "pip", "install", *options], stdout=sys.__stderr__).returncode:
            raise CompileError("pip could not get nvcc, as it says above. Install the CUDA toolkit, and set CUDA_HOME")
        shutil.rmtree(folder, ignore_errors=True)
        os.replace(draft, folder)
