"""Where a model keeps a tensor, as a path that still holds after a call has replaced the containers on the way."""

from __future__ import annotations

import copy
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any, Iterator, Sequence

import torch

from ..._base.capacity import MOST_LEVELS
from ..isolation.holders import Attributes, Fields, Holder, Items, Members, Queued

_SEQUENCES = (tuple, list, deque)


@dataclass(frozen=True, eq=False)
class Place:
    holder: Holder
    key: Any

    @property
    def name(self) -> str:
        return self.holder.name_of(self.key)

    @property
    def path(self) -> tuple[Any, ...]:
        """The same for this place in any snapshot."""
        parent = self.holder.parent
        return (*Place(parent, self.holder.key).path, self.key) if parent else (id(self.holder.item), self.key)

    @property
    def original(self) -> Any:
        return self.holder.saved[self.key]

    @property
    def has_changed(self) -> bool:
        return self.read() is not self.original

    def read(self) -> Any:
        """None if a container on the way is gone, is of another kind or has another length."""
        holder = _followed(self.holder)
        return holder and holder.read().get(self.key)

    def put(self, value: Any) -> None:
        """Only where `read` finds something."""
        holder = _followed(self.holder)
        assert holder
        holder.put(self.key, value)

    def neighbours(self) -> list[Place]:
        """The tensors of its list or tuple, if it is in one."""
        return list(_tensors_in(self.holder)) if isinstance(self.holder, (Items, Fields)) else []


def tensor_places(holders: Sequence[Holder]) -> Iterator[Place]:
    for holder in holders:
        yield from _tensors_in(holder)


def rebound_places(holders: Sequence[Holder]) -> Iterator[Place]:
    """Those that no longer have the tensor which the snapshot found there."""
    by_item: dict[int, list[Holder]] = defaultdict(list)
    for holder in holders:
        by_item[id(holder.item)].append(holder)

    def under(place: Place, entered: set[int], level: int = 0) -> Iterator[Place]:
        """A snapshot knows one way to each container, which need not be the one that was rebound."""
        value = place.original
        if _is_plain_tensor(value):
            yield from [place] if _can_put(place.holder) else []
        elif id(value) not in entered and level < MOST_LEVELS and not issubclass(type(value), torch.nn.Module):
            entered.add(id(value))
            for inner in map(copy.copy, [*by_item[id(value)], *by_item[id(_attributes(value))]]):
                inner.parent, inner.key = place.holder, place.key
                for key in inner.saved:
                    yield from under(Place(inner, key), entered, level + 1)

    for holder in holders:
        for key in holder.changes():
            if key in holder.saved:
                yield from (place for place in under(Place(holder, key), set()) if place.has_changed)


def _tensors_in(holder: Holder) -> Iterator[Place]:
    return (Place(holder, key) for key, value in holder.saved.items() if _is_plain_tensor(value) and _can_put(holder))


def _is_plain_tensor(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter)


def _can_put(holder: Holder) -> bool:
    if isinstance(holder, Fields):  # a new tuple must take its place
        parent = holder.parent
        return parent is not None and parent.saved.get(holder.key) is holder.item and _can_put(parent)
    return not isinstance(holder, (Members, Queued))


def _attributes(value: Any) -> Any:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


def _followed(holder: Holder) -> Holder | None:
    """The holder of what is now in this one's place."""
    if holder.parent is None:
        return holder
    if (parent := _followed(holder.parent)) is None:
        return None
    old, new = holder.parent.saved.get(holder.key), parent.read().get(holder.key)
    if isinstance(holder, (Items, Fields)) and old is holder.item:
        is_alike = isinstance(new, _SEQUENCES) and len(new) == len(holder.saved)
        return (Fields if isinstance(new, tuple) else Items)(new, parent, holder.key) if is_alike else None
    twin = copy.copy(holder)
    twin.parent = parent
    if new is not old:
        if type(new) is not type(old) or not (holder.item is old or holder.item is _attributes(old)):
            return None
        twin.item = _attributes(new) if isinstance(holder, Attributes) else new
    return twin
