"""What this machine has, and what to install where it lacks something."""

from __future__ import annotations

import importlib
import platform
import re
import shutil
from pathlib import Path
from typing import Any

import numpy
import torch

from .. import __version__, _trt
from .._trt.plugins import library
from .outcome import Exit, Failure, failing_on

_TEGRA_RELEASE = Path("/etc/nv_tegra_release")
_JETPACK = "sudo apt install nvidia-jetpack, and make virtual environments with --system-site-packages."


def device() -> str:
    return "cuda" if _trt.has_gpu() else "cpu"


def imported(name: str, purpose: str, package: str = "") -> Any:
    package = package or name.partition(".")[0]
    try:
        return importlib.import_module(name)
    except Exception as error:  # a torchvision for another torch raises RuntimeError
        raise Failure(f"{purpose} needs {package} ({error}): pip install {package}", Exit.UNAVAILABLE) from error


def need_tensorrt() -> None:
    with failing_on(ImportError, code=Exit.UNAVAILABLE):
        _trt.library()


def need_gpu(purpose: str) -> None:
    if not _trt.has_gpu():
        raise Failure(f"{purpose} needs a GPU, and PyTorch finds none. See torch2trt doctor.", Exit.UNAVAILABLE)
    need_tensorrt()


def described() -> tuple[dict[str, str | None], list[str]]:
    """Each part's version, or None where it is missing, and advice."""
    advice: list[str] = []
    facts = {
        "torch2trt": __version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "jetson": _jetson(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "numpy": numpy.__version__,
        "gpu": _gpu(advice),
        "tensorrt": (tensorrt := _tensorrt_version(advice)),
        "plugins": tensorrt and _plugins(advice),
    }
    if torch.__version__ < "2.1.0a0":
        advice.append(f"Converting needs torch 2.1 or later: {_torch_source()}")
    return facts, advice


def _jetson() -> str | None:
    if _TEGRA_RELEASE.is_file():
        found = re.search(r"R(\d+).*?REVISION: ([\d.]+)", _TEGRA_RELEASE.read_text(errors="replace"))
        return f"Jetson Linux {found[1]}.{found[2]}" if found else "Jetson Linux"
    return "Jetson Linux" if "tegra" in platform.release() else None


def _torch_source() -> str:
    if _jetson():
        return "install a CUDA build of torch for your JetPack. docs/guide/jetson.md says where each is."
    return "pip install --upgrade --force-reinstall torch"


def _gpu(advice: list[str]) -> str | None:
    if _trt.has_gpu():
        try:
            gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
            return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.1f} GiB"
        except RuntimeError as error:
            advice.append(f"PyTorch cannot use the GPU: {error}")
    elif _jetson():
        advice.append(f"PyTorch finds no GPU: {_torch_source()} In Docker, pass --runtime nvidia.")
    elif not shutil.which("nvidia-smi"):
        advice.append("Running an engine needs an NVIDIA GPU and its driver. In Docker, pass --gpus all.")
    elif torch.version.cuda is None:
        advice.append(f"This torch was built without CUDA: {_torch_source()}")
    else:
        advice.append(
            f"PyTorch finds no GPU. Check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows CUDA {torch.version.cuda} "
            "or later."
        )
    return None


def _tensorrt_version(advice: list[str]) -> str | None:
    try:
        version = _trt.version()
    except Exception as error:  # a half-installed TensorRT can raise any kind
        package = "tensorrt" if _trt.has_gpu() else "tensorrt-rtx"
        cure = f"It comes with JetPack 5.1 and later: {_JETPACK}" if _jetson() else f"pip install {package}"
        advice.append(f"{str(error).partition(chr(10))[0]}\n{cure}")
        return None
    if not _trt.can_define_networks() and not _jetson():
        advice.append("To convert with no GPU: pip install tensorrt-rtx")
    return version


def _plugins(advice: list[str]) -> str | None:
    found = None
    try:
        found = f"library {library.load(()).digest}"
        library.load()  # an earlier version's lacks some
    except library.Unavailable as reason:
        if _trt.has_plugins():
            advice.append(f"Optional plugins speed up resize + argmax, topk and NMS, but {reason}")
    return found
