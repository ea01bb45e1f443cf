"""The versions of TensorRT and torch."""

from __future__ import annotations

import re

import torch
from torch.torch_version import TorchVersion

from . import _trt


class Version(TorchVersion):
    """A version string with `major` and `minor`, which compares by number, as in `trt_version() >= "8.6"`."""

    def __ne__(self, other: object) -> bool:
        return not self == other

    @property
    def major(self) -> int:
        return int(re.findall(r"\d+", self)[0])

    @property
    def minor(self) -> int:
        return int([*re.findall(r"\d+", self), 0][1])


def trt_version() -> Version:
    """TensorRT's version. It is 10.0 for TensorRT-RTX, which counts from 1 but has that version's interface."""
    return Version("10.0" if _trt.builds_without_gpu() else _trt.library().__version__)


def torch_version() -> Version:
    """The release of torch, with no suffix: JetPack's 2.5.0a0+872d972e41.nv24.08 would come before 2.5."""
    return Version(".".join(re.findall(r"\d+", torch.__version__)[:3]))
