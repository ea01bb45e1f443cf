"""Each plugin's settings, in the order in which plugins/wrappers/ops.cpp stores them."""

from __future__ import annotations

import struct
from dataclasses import dataclass, fields
from typing import ClassVar

VERSION = "1"
FILTERS = ("nearest", "nearest-exact", "linear", "cubic", "area", "antialiased linear", "antialiased cubic")
NO_SOFTMAX, SOFTMAX, LOG_SOFTMAX = range(3)
NO_LABELS, INTEGER_LABELS, FLOAT_LABELS = range(3)


@dataclass(frozen=True)
class Settings:
    name: ClassVar[str]
    is_half: bool


@dataclass(frozen=True)
class Resize(Settings):
    """The sizes are read only if no second input gives them. A step of 0 follows from the lengths."""

    name = "Torch2trtResize"
    filter: int
    aligns_corners: bool
    depth: int
    height: int
    width: int
    depth_step: float
    height_step: float
    width_step: float


@dataclass(frozen=True)
class ResizeArgmax(Resize):
    name = "Torch2trtResizeArgmax"
    largest: bool = True
    rounds_scores: bool = False
    softmax: int = NO_SOFTMAX
    rounds_softmax: bool = False
    keeps_axis: bool = False


@dataclass(frozen=True)
class Argmax(Settings):
    name = "Torch2trtArgmax"
    axis: int
    largest: bool
    keeps_axis: bool


@dataclass(frozen=True)
class TopK(Settings):
    name = "Torch2trtTopK"
    k: int
    largest: bool


@dataclass(frozen=True)
class Nms(Settings):
    """Its inputs are the boxes and the scores, and then the labels and the count of real rows, where it has them."""

    name = "Torch2trtNms"
    threshold: float
    rounds: bool  # whether eager's boxes are half
    labels: int = NO_LABELS
    most_shifted: int = 0  # up to this many boxes, `batched_nms` shifts the classes apart. Beyond, it takes each alone
    is_counted: bool = False


KINDS: dict[str, type[Settings]] = {kind.name: kind for kind in (Resize, ResizeArgmax, Argmax, TopK, Nms)}


def number_codes(kind: type[Settings]) -> dict[str, str]:
    """Each setting's code in `struct` and numpy."""
    return {field.name: "f" if field.type == "float" else "i" for field in fields(kind)}


def deserialised(name: str, data: bytes) -> Settings:
    return KINDS[name](*struct.unpack("<4x" + "".join(number_codes(KINDS[name]).values()), data))
