"""Compiles the library. setup.py runs this file too, so it needs only the standard library."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import os
import platform
import re
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Callable, NamedTuple, Sequence

_HERE = Path(__file__).resolve().parent
KERNELS = sorted(_HERE.glob("kernels/*.cu"))
WRAPPERS = sorted(_HERE.glob("wrappers/*.cpp"))
SOURCES = sorted(path for path in _HERE.glob("*/*") if path.suffix in (".cu", ".cuh", ".cpp", ".h"))
SCRATCH_PREFIX = ".compiling-"
FETCH_COMMAND = "python -m torch2trt.plugins fetch"
_SYSTEM = f"{platform.machine()}-linux-gnu"
_SYSTEM_CUDA = Path("/usr/local/cuda")  # JetPack leaves it off the PATH
_SYSTEM_HEADERS = [Path("/usr/include", _SYSTEM), Path("/usr/include"), Path("/usr/local/include")]
_CAPABILITY_ATTRIBUTES = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR
_XAVIER = 72
_POLL = 0.02  # seconds


class CompileError(Exception):
    pass


class Driver(NamedTuple):
    cuda: int  # the newest major version that it runs, or 0 where there is no driver
    gpus: list[int]  # such as 87 for sm_87

    def runs(self, cuda: int) -> bool:
        return not self.cuda or cuda <= self.cuda


class Toolchain(NamedTuple):
    nvcc: str
    include: Path
    nvinfer: Path


def build(
    output: Path,
    toolchain: Toolchain | None = None,
    architectures: Sequence[str] | None = None,
    on_progress: Callable[[int, int], None] = lambda done, count: None,
) -> None:
    nvcc, include, nvinfer = toolchain or with_headers(find_nvcc(), find_headers())
    flags = [*header_flags(include), "-Xcompiler=-fvisibility=hidden"]
    linking = [f"-L{nvinfer.parent}", f"-l:{nvinfer.name}"]
    sources = [path for path in SOURCES if path.suffix in (".cu", ".cpp")]
    compile_library(sources, output, architectures or own_architectures(nvcc), flags, linking, nvcc, on_progress)


def header_flags(include: Path) -> list[str]:
    return [f"-I{include}", "-Xcompiler=-Wno-deprecated-declarations"]


def compile_library(
    sources: Sequence[Path],
    output: Path,
    architectures: Sequence[str],
    flags: Sequence[str] = (),
    linking: Sequence[str] = (),
    nvcc: str | None = None,
    on_progress: Callable[[int, int], None] = lambda done, count: None,
) -> None:
    """`output` is replaced in one step, so a process that has it loaded, or is building it too, is not disturbed."""
    nvcc = nvcc or find_nvcc()
    common, targets = [nvcc, "-std=c++17", "-O3", "-Xcompiler=-fPIC"], [*map(_gencode, architectures)]
    runtime = f"-L{Path(nvcc).parent.parent / 'lib'}"  # PyPI's nvcc looks only in lib64, which its wheels lack
    output.parent.mkdir(parents=True, exist_ok=True)
    scratch = tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=output.parent.absolute())
    try:
        objects, linked = [f"{scratch}/{source.name}.o" for source in sources], f"{scratch}/linked.so"
        commands = [
            [*common, *_targets_for(source, targets, nvcc), *flags, "-c", str(source), "-o", to]
            for source, to in zip(sources, objects)
        ]
        _run_side_by_side(commands, scratch, on_progress)
        link = [*common, *targets, "-shared", *objects, *linking, runtime, "-o", linked]
        _run_side_by_side([link], scratch, lambda *_: None)
        with open(linked, "rb") as file:  # as `_base.files.write`, which setup.py cannot import
            os.fsync(file.fileno())
        os.replace(linked, output)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)  # an error here would hide a Ctrl-C


def _run_side_by_side(commands: Sequence[list[str]], scratch: str, on_progress: Callable[[int, int], None]) -> None:
    """Each has a session of its own, so that a Ctrl-C is never taken for its failure, and its children end with it.

    A pool of threads would refuse the work once the program's main thread has returned.
    """
    waiting, cores = list(commands), len(os.sched_getaffinity(0))
    running: dict[subprocess.Popen[bytes], tuple[list[str], Path]] = {}
    variables = {**os.environ, "TMPDIR": scratch}
    try:
        while waiting or running:
            on_progress(len(commands) - len(waiting) - len(running), len(commands))
            while waiting and len(running) < cores:
                command, log = waiting.pop(0), Path(scratch, f"{len(waiting)}.log")
                with open(log, "wb") as to:
                    process = subprocess.Popen(command, stdout=to, stderr=to, env=variables, start_new_session=True)
                    running[process] = command, log
            time.sleep(_POLL)
            for process in [process for process in running if process.poll() is not None]:
                command, log = running.pop(process)
                if process.returncode:
                    said = log.read_text(errors="replace").strip() or f"nvcc ended with status {process.returncode}"
                    raise CompileError(f"{said}\nThe command was: {' '.join(command)}")
    finally:
        for process in running:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def find_nvcc(fetched: Path | None = None, preferred: int | None = None) -> str:
    """One whose code the driver runs: CUDA_HOME's, or else one for the `preferred` major version, or else any."""
    home = os.environ.get("CUDA_HOME")
    chosen = home and shutil.which(f"{home}/bin/nvcc")
    places = [chosen] if chosen else ["nvcc", _SYSTEM_CUDA / "bin" / "nvcc", fetched]
    versions = {nvcc: cuda_major(nvcc) for place in places if place and (nvcc := shutil.which(str(place)))}
    if not versions:
        raise CompileError(
            "nvcc was not found. On a Jetson: sudo apt install nvidia-jetpack. "
            f"Elsewhere set CUDA_HOME, or run: {FETCH_COMMAND}"
        )
    driver = find_driver()
    if not (suitable := [nvcc for nvcc, cuda in versions.items() if driver.runs(cuda)]):
        raise CompileError(
            f"{next(iter(versions))} is too new for the driver, which runs CUDA {driver.cuda}. "
            f"Set CUDA_HOME to a CUDA {driver.cuda} toolkit"
        )
    return min(suitable, key=lambda nvcc: versions[nvcc] != preferred)


def cuda_major(nvcc: str) -> int:
    """0 if it does not say."""
    match = re.search(r"release (\d+)", answer_of(nvcc, "--version"))
    return int(match[1]) if match else 0


def answer_of(*command: str) -> str:
    """Empty if the program is missing."""
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout
    except OSError:
        return ""


def find_driver() -> Driver:
    version, count, part = ctypes.c_int(0), ctypes.c_int(0), ctypes.c_int(0)
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        driver.cuInit(0), driver.cuDriverGetVersion(ctypes.byref(version)), driver.cuDeviceGetCount(ctypes.byref(count))
    gpus = set()
    for device in range(count.value):
        number = 0
        for attribute in _CAPABILITY_ATTRIBUTES:
            driver.cuDeviceGetAttribute(ctypes.byref(part), attribute, device)
            number = 10 * number + part.value
        gpus.add(number)
    return Driver(version.value // 1000, sorted(gpus))


def own_architectures(nvcc: str) -> list[str]:
    """For each GPU, the nearest that nvcc knows. With none, as while an image is built, its oldest from Xavier's on."""
    known = [int(number) for number in re.findall(r"compute_(\d+)", answer_of(nvcc, "--list-gpu-arch"))]
    oldest = min((number for number in known if number >= _XAVIER), default=_XAVIER)
    nearest = {max((number for number in known if number <= gpu), default=gpu) for gpu in find_driver().gpus}
    return [str(number) for number in sorted(nearest & set(known) or nearest or {oldest})]


def architecture_number(architecture: str) -> int:
    match = re.fullmatch(r"(?:sm_)?(\d+)\.?(\d)", architecture)
    if not match:
        raise CompileError(f"{architecture!r} is not a GPU architecture. Write it like sm_87")
    return int("".join(match.groups()))


def _gencode(architecture: str) -> str:
    """With PTX too, which a later GPU compiles for itself."""
    number = architecture_number(architecture)
    return f"-gencode=arch=compute_{number},code=[sm_{number},compute_{number}]"


def _targets_for(source: Path, targets: Sequence[str], nvcc: str) -> Sequence[str]:
    """Hopper's own instructions need a target that no later GPU can run, and that CUDA 11 lacks."""
    if not source.stem.endswith("_sm90a") or _gencode("90") not in targets or cuda_major(nvcc) < 12:
        return targets
    others = [target for target in targets if target != _gencode("90")]
    return [*others, "-gencode=arch=compute_90a,code=sm_90a", "-gencode=arch=compute_90,code=compute_90"]


def find_headers(major: int | None = None, given: Path | None = None, fetched: Path | None = None) -> Path:
    """The first that are for this major version of TensorRT."""
    root = os.environ.get("TENSORRT_ROOT")
    folders = [given] if given else [Path(root, "include")] if root else _SYSTEM_HEADERS
    found = [folder for folder in [*folders, None if given else fetched] if folder and _has_headers(folder)]
    for folder in found:
        if major in (None, major_version(folder)):
            return folder.resolve()
    problem = f"TensorRT's headers are not in {', '.join(map(str, folders))}"
    if found:
        problem = f"{found[0]} has the headers of TensorRT {major_version(found[0])}, but Python has {major}"
    raise CompileError(
        f"{problem}. On a Jetson: sudo apt install nvidia-jetpack. Elsewhere set TENSORRT_ROOT, or run: {FETCH_COMMAND}"
    )


def _has_headers(folder: Path) -> bool:
    return all(os.path.isfile(folder / name) for name in ("NvInferRuntime.h", "NvInferVersion.h"))


def major_version(include: Path) -> int:
    text = (include / "NvInferVersion.h").read_text(encoding="utf-8", errors="replace")
    match = re.search(r"#define (?:NV_TENSORRT_MAJOR|TRT_MAJOR_ENTERPRISE)\s+(\d+)", text)
    if not match:
        raise CompileError(f"{include}/NvInferVersion.h does not say which TensorRT it is for")
    return int(match[1])


def with_headers(nvcc: str, include: Path) -> Toolchain:
    """The library is found by its full name, since wheels have no libnvinfer.so."""
    name = f"libnvinfer.so.{major_version(include)}"
    specs = filter(None, map(importlib.util.find_spec, ("tensorrt_libs", "tensorrt")))
    wheels = [folder for spec in specs for folder in spec.submodule_search_locations or ()]
    searched = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    folders = [*wheels, str(include.parent / "lib"), *searched, f"/usr/lib/{_SYSTEM}", "/usr/lib64", "/usr/local/lib"]
    for folder in folders:
        if os.path.isfile(path := Path(folder, name)):
            return Toolchain(nvcc, include, path)
    raise CompileError(f"{name} is not in {', '.join(folders)}. Add its folder to LD_LIBRARY_PATH")
