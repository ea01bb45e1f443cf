"""Reads a model's state off a trace: the tensors that it writes to, and those that it reads and then replaces."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from typing import Any, Iterator, Sequence

from torch._subclasses.fake_tensor import FakeTensor

from ..._base.errors import Location
from ..isolation.holders import Holder
from ..state.places import Place, rebound_places, tensor_places
from ..state.slots import Slot
from .recorder import Recorder


def further_slots(known: Sequence[Slot], holders: Sequence[Holder], recorder: Recorder) -> list[Slot]:
    """Just after the traced call. A tensor that was only moved into a slot shows once that slot is known."""
    paths, names = {place.path for slot in known for place in slot.places}, {slot.name for slot in known}
    slots = []
    for places, location in [*_written(holders, recorder), *_rebound(holders, recorder)]:
        if places := [place for place in places if place.path not in paths]:
            slots.append(Slot(_name(places[0], names), places, location))
            paths.update(place.path for place in places)
            names.add(slots[-1].name)
    return slots


def _written(holders: Sequence[Holder], recorder: Recorder) -> Iterator[tuple[list[Place], Location]]:
    by_tensor: dict[int, list[Place]] = defaultdict(list)
    for place in tensor_places(holders):
        if recorder.has_read(place.original):
            by_tensor[id(place.original)].append(place)
    for places in by_tensor.values():
        if location := recorder.first_write_to(places[0].original):
            yield places, location


def _rebound(holders: Sequence[Holder], recorder: Recorder) -> Iterator[tuple[list[Place], Location]]:
    for place in rebound_places(holders):
        if recorder.has_read(place.original) or place.holder.key in ("_buffers", "_parameters"):
            # The whole of a queue of frames at once, or each would take a trace of its own.
            queue = [one for one in place.neighbours() if one.has_changed or one.original is place.original]
            for one in queue or [place]:
                yield [one], _origin(one.read(), recorder)


def _origin(value: Any, recorder: Recorder) -> Location:
    is_traced = isinstance(value, FakeTensor)
    return recorder.graph.location_of(recorder.value_of(value)) if is_traced else Location()


def _name(place: Place, taken: set[str]) -> str:
    """`self.cell.h[0]` gives `cell.h.0`."""
    words = re.findall(r"\w+", place.name)
    name = ".".join(words[words[:1] == ["self"] :])
    candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
    return next(one for one in candidates if one not in taken)
