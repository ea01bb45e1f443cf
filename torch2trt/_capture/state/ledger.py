"""What the traced calls do to the tensors that a model keeps. Any path may follow any other, so all count together."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass, field
from typing import Any, Iterator, List, Sequence, Tuple

import torch

from ..._base.errors import Location, Problem
from .places import Place
from .slots import Slot

Change = Tuple[List[Place], Location]  # the places of one tensor, and the line that changes it
_ADVICE = "An engine keeps them apart. Keep a clone, or keep one tensor and take its views in forward."


@dataclass
class Ledger:
    slots: Sequence[Slot]  # the state that is known
    # Of the model's other tensors:
    read: dict[int, torch.Tensor] = field(default_factory=dict)  # by id
    written: list[Change] = field(default_factory=list)
    rebound: dict[tuple[Any, ...], tuple[Place, Location]] = field(default_factory=dict)  # by path
    # Of the slots, by their numbers:
    written_slots: set[int] = field(default_factory=set)
    handed_on: set[tuple[int, int]] = field(default_factory=set)  # the first one's memory is left in the second
    left_shared: set[int] = field(default_factory=set)
    # For each path, the caller's inputs and results that have a slot's memory, and whether each is that very tensor.
    callers: dict[int, list[dict[int, bool]]] = field(default_factory=dict)

    def further_slots(self) -> list[Slot]:
        """Those that are written, or read and replaced. One that is only moved into a slot shows once that is known."""
        paths = {place.path for slot in self.slots for place in slot.places}
        names, slots = {slot.name for slot in self.slots}, []
        for places, location in itertools.chain(self.written, self._replaced()):
            if places := [place for place in places if place.path not in paths]:
                slots.append(Slot(_name(places[0], names), places, location))
                paths.update(place.path for place in places)
                names.add(slots[-1].name)
        return slots

    def _replaced(self) -> Iterator[Change]:
        for place, location in self.rebound.values():
            if id(place.original) in self.read or place.holder.key in ("_buffers", "_parameters"):
                # The whole of a queue of frames at once, or each would take a capture of its own.
                for one in place.neighbours() or [place]:
                    if one.path in self.rebound or one.original is place.original:
                        yield [one], self.rebound.get(one.path, (one, location))[1]

    def aliases(self) -> dict[str, dict[str, Any]]:
        """The slots that the caller can write to, through a tensor of this call or an earlier one."""
        exposed = [number for number, paths in self.callers.items() if any(paths)]
        for number in exposed:  # which grows by the slots that those are handed on to
            exposed += sorted({new for old, new in self.handed_on if old == number} - set(exposed))
        found = {}
        for number in exposed:
            slot, (first, *others) = self.slots[number], self.callers[number]
            is_last = all(new == number for old, new in self.handed_on if old == number)
            is_whole = is_last and list(first.values()) == [True] and all(path == first for path in others)
            found[slot.name] = {
                "with": sorted(set(first).union(*others)),
                "is_whole": is_whole,
                "from": [self.slots[old].name for old in exposed if (old, number) in self.handed_on and not is_whole],
                "where": f"as {slot.places[0].name} {slot.location.with_source()}",
            }
        return found

    def shared_writes(self) -> Iterator[Problem]:
        """An engine keeps each slot apart. In eager, a write in place shows in all that share its memory."""
        exposed = sorted(self.written_slots)
        for number in exposed:  # which grows by the slots whose memory a later call finds in these
            exposed += sorted({old for old, new in self.handed_on if new == number} - set(exposed))
        for number in exposed:
            slot = self.slots[number]
            others = [*(other.original for other in self.slots if other is not slot), *self.read.values()]
            if number in self.left_shared or any(_overlap(slot.original, x) for x in others):
                yield slot.problem("is written in place, and shares its memory with another tensor", _ADVICE)


def _name(place: Place, taken: set[str]) -> str:
    """`self.cell.h[0]` gives `cell.h.0`."""
    words = re.findall(r"\w+", place.name)
    name = ".".join(words[words[:1] == ["self"] :])
    candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(one for one in candidates if one not in taken)


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    (start, end), (other_start, other_end) = _span(a), _span(b)
    return a.device == b.device and max(start, other_start) < min(end, other_end)


def _span(x: torch.Tensor) -> tuple[int, int]:
    """The addresses of its first byte, and past its last."""
    if x.layout != torch.strided or not x.numel():
        return 0, 0
    last = sum((length - 1) * stride for length, stride in zip(x.shape, x.stride()))
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size()
