"""An engine keeps each tensor of its state apart. In eager, a write in place shows in all that share its memory."""

from __future__ import annotations

from typing import Iterator

import torch

from ..._base.errors import Problem
from ..state.slots import Carrier
from .recorder import Recorder

_ADVICE = "An engine keeps them apart. Keep a clone, or keep one tensor and take its views in forward."


def shared_writes(carrier: Carrier, recorder: Recorder) -> Iterator[Problem]:
    """Just after the traced call."""
    slots = carrier.slots
    before, after = (list(map(recorder.storage_of, side)) for side in (carrier.before, carrier.after))
    written = [number for number, tensor in enumerate(carrier.before) if recorder.first_write_to(tensor)]
    for number in written:  # which grows by the slots whose tensors a later call finds in these
        written += [other for other, old in enumerate(before) if old == after[number] and other not in written]
    held = [*(slot.original for slot in slots), *(x.constant for x in recorder.graph.constants())] if written else []
    for number in written:
        others = (x for other, x in enumerate(held) if other != number and x is not None)
        is_shared_now = any(_overlap(slots[number].original, x) for x in others)
        if is_shared_now or after.count(after[number]) > 1 or recorder.is_held_elsewhere(carrier.after[number]):
            yield slots[number].problem("is written in place, and shares its memory with another tensor", _ADVICE)


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    (start, end), (other_start, other_end) = _span(a), _span(b)
    return a.device == b.device and max(start, other_start) < min(end, other_end)


def _span(x: torch.Tensor) -> tuple[int, int]:
    """The addresses of its first byte, and past its last."""
    if x.layout != torch.strided or not x.numel():
        return 0, 0
    last = sum((length - 1) * stride for length, stride in zip(x.shape, x.stride()))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()
