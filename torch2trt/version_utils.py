"""Versions that compare with strings by number, as in `trt_version() >= "8.6"`."""

from __future__ import annotations

import re

import torch
from torch.torch_version import TorchVersion

from . import _trt


class Version(TorchVersion):
    def __ne__(self, other: object) -> bool:
        return not self == other

    @property
    def major(self) -> int:
        return self._number(0)

    @property
    def minor(self) -> int:
        return self._number(1)

    def _number(self, place: int) -> int:
        return int([*re.findall(r"\d+", self), 0][place])


def trt_version() -> Version:
    """TensorRT-RTX counts from 1 but has the interface of 10, which is what a converter asks about."""
    return Version("10.0" if _trt.builds_without_gpu() else _trt.library().__version__)


def torch_version() -> Version:
    """Only the release: JetPack's 2.5.0a0+872d972e41.nv24.08 would otherwise come before 2.5."""
    return Version(".".join(re.findall(r"\d+", torch.__version__)[:3]))
