"""Compiles the library. setup.py runs this file too, so it needs only the standard library."""

from __future__ import annotations

import ctypes
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Sequence

_HERE = Path(__file__).resolve().parent
KERNELS = sorted(_HERE.glob("kernels/*.cu"))
WRAPPERS = _HERE / "wrappers" / "ops.cpp"
_SYSTEM = f"{platform.machine()}-linux-gnu"
_CAPABILITY_ATTRIBUTES = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


class CompileError(Exception):
    pass


def build(
    output: Path, include: Path | None = None, architectures: Sequence[str] | None = None, major: int | None = None
) -> None:
    """`major` is the version of TensorRT that the headers must have."""
    include = _find_headers(include)
    found = _major_version(include)
    if major not in (None, found):
        raise CompileError(f"{include} has the headers of TensorRT {found}, but Python has {major}. Pass --include.")
    nvinfer = _find_nvinfer(found, include)
    flags = [*header_flags(include), "-Xcompiler=-fvisibility=hidden"]
    linking = [f"-L{nvinfer.parent}", f"-l:{nvinfer.name}"]
    compile_library([*KERNELS, WRAPPERS], output, architectures or _own_architectures(), flags, linking)


def header_flags(include: Path) -> list[str]:
    return [f"-I{include}", "-Xcompiler=-Wno-deprecated-declarations"]


def compile_library(
    sources: Sequence[Path],
    output: Path,
    architectures: Sequence[str],
    flags: Sequence[str] = (),
    linking: Sequence[str] = (),
) -> None:
    """`output` is replaced in one step, so a process that has it loaded, or is building it too, is not disturbed."""
    nvcc = [find_nvcc(), "-std=c++17", "-O3", "-Xcompiler=-fPIC", *map(_gencode, architectures)]
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent) as folder:
        objects = [f"{folder}/{source.stem}.o" for source in sources]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda source, to: _run([*nvcc, *flags, "-c", str(source), "-o", to]), sources, objects))
        _run([*nvcc, "-shared", *objects, *linking, "-o", f"{folder}/{output.name}"])
        with open(f"{folder}/{output.name}", "rb") as linked:  # as `_base.files.write`, which setup.py cannot import
            os.fsync(linked.fileno())
        os.replace(f"{folder}/{output.name}", output)


def find_nvcc() -> str:
    """JetPack leaves it off the PATH."""
    home = os.environ.get("CUDA_HOME")
    nvcc = (
        (home and shutil.which(f"{home}/bin/nvcc")) or shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    )
    if not nvcc:
        raise CompileError(
            "nvcc was not found. Install the CUDA toolkit (on a Jetson: sudo apt install nvidia-jetpack), "
            "or set CUDA_HOME."
        )
    return nvcc


def _run(command: list[str]) -> None:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if result.returncode:
        raise CompileError(f"this command failed:\n{' '.join(command)}\n{result.stdout}")


def _gencode(architecture: str) -> str:
    """With PTX too, which a later GPU compiles for itself."""
    match = re.fullmatch(r"(?:sm_)?(\d+)\.?(\d)", architecture)
    if not match:
        raise CompileError(f"{architecture!r} is not a GPU architecture. Write it like sm_87.")
    number = "".join(match.groups())
    return f"-gencode=arch=compute_{number},code=[sm_{number},compute_{number}]"


def _own_architectures() -> list[str]:
    """With no GPU, as while an image is built, the oldest that nvcc knows from Xavier's on."""
    count, part = ctypes.c_int(0), ctypes.c_int(0)
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        driver.cuInit(0), driver.cuDeviceGetCount(ctypes.byref(count))
    except OSError:
        pass
    found = set()
    for device in range(count.value):
        digits = ""
        for attribute in _CAPABILITY_ATTRIBUTES:
            driver.cuDeviceGetAttribute(ctypes.byref(part), attribute, device)
            digits += str(part.value)
        found.add(digits)
    listing = subprocess.run([find_nvcc(), "--list-gpu-arch"], capture_output=True, text=True).stdout
    known = [int(number) for number in re.findall(r"compute_(\d+)", listing)]
    return sorted(found) or [str(min((number for number in known if number >= 72), default=72))]


def _find_headers(given: Path | None) -> Path:
    root = os.environ.get("TENSORRT_ROOT")
    usual = [Path("/usr/include", _SYSTEM), Path("/usr/include"), Path("/usr/local/include")]
    folders = [given] if given else [Path(root, "include")] if root else usual
    for folder in folders:
        if (folder / "NvInferRuntime.h").is_file():
            return folder.resolve()
    raise CompileError(
        f"TensorRT's headers are not in {', '.join(map(str, folders))}. JetPack has them (sudo apt install "
        "nvidia-jetpack), and pip's TensorRT has none. Pass --include, or set TENSORRT_ROOT to the folder above them."
    )


def _major_version(include: Path) -> int:
    text = (include / "NvInferVersion.h").read_text(encoding="utf-8", errors="replace")
    match = re.search(r"#define (?:NV_TENSORRT_MAJOR|TRT_MAJOR_ENTERPRISE)\s+(\d+)", text)
    if not match:
        raise CompileError(f"{include}/NvInferVersion.h does not say which TensorRT it is for.")
    return int(match[1])


def _find_nvinfer(major: int, include: Path) -> Path:
    """By its full name, since wheels have no libnvinfer.so."""
    specs = filter(None, map(importlib.util.find_spec, ("tensorrt_libs", "tensorrt")))
    wheels = [folder for spec in specs for folder in spec.submodule_search_locations or ()]
    searched = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    folders = [*wheels, str(include.parent / "lib"), *searched, f"/usr/lib/{_SYSTEM}", "/usr/lib64", "/usr/local/lib"]
    for folder in folders:
        if (path := Path(folder, f"libnvinfer.so.{major}")).is_file():
            return path
    raise CompileError(f"libnvinfer.so.{major} is not in {', '.join(folders)}. Add its folder to LD_LIBRARY_PATH.")
