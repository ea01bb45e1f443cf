"""Decides which lines get a real array, since the libraries that save and show images take nothing else.

The bytecode tells only that a function is named for that. So the calls that follow are watched, for whose it is.
"""

from __future__ import annotations

from collections import deque
from types import FrameType
from typing import Any

import numpy
import torch

from ..._base.errors import Location
from ..isolation.messages import saving_frame
from ..isolation.model_code import is_model_code, model_lines, module_of
from ..locations import is_standard

_KNOWN = ("torch2trt", "torch", "numpy", "cv2", "PIL", "imageio", "matplotlib", "skimage", "scipy")


class Savers:
    def __init__(self) -> None:
        self._doubted: set[tuple[Location, ...]] = set()
        self.start()

    def start(self) -> None:
        self.has_news = False  # this call has given a real array to a line that the next will not
        self._given: dict[FrameType, set[tuple[Location, ...]]] = {}

    def only_get(self, frame: FrameType) -> bool:
        """Whether the array that is being made goes nowhere else."""
        if (lines := model_lines(frame)) in self._doubted or not (holder := saving_frame(frame)):
            return False
        self._given.setdefault(holder, set()).add(lines)
        return True

    def note_call(self, frame: FrameType, compiled: Any) -> None:
        """The frame is the function's own, or that of the caller of a `compiled` one."""
        caller = frame if compiled else frame.f_back
        if caller in self._given and _may_keep_it(frame, compiled):
            self._doubt([caller])

    def note_error(self, error: BaseException) -> bool:
        """Whether it may come from a write to an array that was given out."""
        self._doubt(list(self._given) if "read-only" in str(error) else [])
        return self.has_news

    def _doubt(self, holders: list[FrameType]) -> None:
        for holder in holders:
            self._doubted.update(self._given.pop(holder))
            self.has_news = True


def _may_keep_it(frame: FrameType, compiled: Any) -> bool:
    if compiled:
        return issubclass(type(compiled.__self__), (list, dict, deque))
    is_known = module_of(frame).partition(".")[0] in _KNOWN or is_standard(frame.f_code.co_filename)
    may_have_it = not all(issubclass(type(one), (torch.Tensor, torch.nn.Module)) for one in frame.f_locals.values())
    return may_have_it and (is_model_code(frame.f_globals) or not is_known)


def read_only(array: Any) -> Any:
    """A view of it. A write would reach the tensor that it shares memory with, unseen."""
    if type(array) is numpy.ndarray:
        array = array.view()
        array.flags.writeable = False
    return array
