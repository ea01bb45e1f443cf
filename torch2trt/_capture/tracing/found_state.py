"""Enters in the ledger what a traced call has done to the tensors that the model keeps."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Sequence

import torch
from torch._subclasses.fake_tensor import FakeTensor

from ..._base.errors import Location
from ..isolation.holders import Holder
from ..state.ledger import Ledger
from ..state.places import Place, rebound_places, tensor_places
from ..state.slots import Carrier
from .recorder import Recorder


def note_other_tensors(ledger: Ledger, holders: Sequence[Holder], recorder: Recorder) -> None:
    """Before the holders are restored."""
    by_tensor: dict[int, list[Place]] = defaultdict(list)
    for place in tensor_places(holders):
        if recorder.has_read(place.original):
            by_tensor[id(place.original)].append(place)
    for places in by_tensor.values():
        ledger.read[id(places[0].original)] = places[0].original
        if location := recorder.first_write_to(places[0].original):
            ledger.written.append((places, location))
    for place in rebound_places(holders):
        ledger.rebound.setdefault(place.path, (place, _origin(place.read(), recorder)))


def note_slots(ledger: Ledger, carrier: Carrier, recorder: Recorder, callers: Sequence[torch.Tensor]) -> None:
    """After a call that has returned. `callers` are the inputs that it was given, and its results."""
    before, after = (list(map(recorder.storage_of, side)) for side in (carrier.before, carrier.after))
    for number, (old, new) in enumerate(zip(carrier.before, carrier.after)):
        if recorder.first_write_to(old):
            ledger.written_slots.add(number)
        if after[number] in before:
            ledger.handed_on.add((before.index(after[number]), number))
        if after.count(after[number]) > 1 or recorder.is_held_elsewhere(new):
            ledger.left_shared.add(number)
        shared = {place: x is new for place, x in enumerate(callers) if recorder.storage_of(x) == after[number]}
        ledger.callers.setdefault(number, []).append(shared)
    if carrier.slots:  # a tensor that no holder has may share their memory too
        ledger.read.update((id(x.constant), x.constant) for x in recorder.graph.constants() if x.constant is not None)


def _origin(value: Any, recorder: Recorder) -> Location:
    is_traced = isinstance(value, FakeTensor)
    return recorder.graph.location_of(recorder.value_of(value)) if is_traced else Location()
