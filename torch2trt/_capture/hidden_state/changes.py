"""Notes what calls change in a model's state, and marks as unknown whatever keeps changing."""

from __future__ import annotations

import enum
import math
from collections import defaultdict
from typing import Any

import numpy
import torch
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]

from ..isolation.holders import Entries, Global, Holder, Items, Members, Queued
from ..isolation.snapshot import Snapshot
from .lineage import Influence
from .unknowns import Course, Text, Unknown, can_be_unknown, computed

_MOST_VALUES = 16  # that are followed one by one, for a string or anything else that is no number
GROWN_LENGTH = 8  # so that code which trims a long list finds something to trim
_ABSENT = object()


class Changes:
    """What the calls so far have changed. Places are known by their routes, since their holders may be replaced."""

    def __init__(self, course: Course) -> None:
        self._course, self._lineage = course, course.lineage
        self._transitions: dict[Any, set[Any]] = defaultdict(set)  # the pairs of values, before and after a call
        self._names: dict[str, None] = {}
        self._len = _Length(course)
        self.resized: set[str] = set()  # the names of the tensors whose shape keeps changing
        self._shapes: dict[Any, set[Any]] = defaultdict(set)
        self._spreads: dict[int, int] = defaultdict(int)  # in how many calls a container changed at a new key
        self._lengthened: set[Any] = set()  # the places of strings and tuples that grow
        self._newest: dict[int, Any] = {}
        self._growth: dict[int, int] = {}  # of each container, in the last call that changed it

    def names(self) -> str:
        return " or ".join(list(self._names)[:3])

    def fingerprints(self, state: Snapshot) -> dict[int, dict[Any, Any]]:
        walked = {id(holder.item) for holder in state.holders}
        return {
            holder.route: {key: self._fingerprint(value, walked) for key, value in holder.saved.items()}
            for holder in state.holders
        }

    def note(self, before: dict[int, dict[Any, Any]], state: Snapshot) -> bool:
        """Whether the call did anything to the state that no earlier one has."""
        after, is_news = self.fingerprints(state), False
        for holder in state.holders:
            old, new = before.get(holder.route), after[holder.route]
            if old is None or old == new or self.is_moving(holder) or type(holder) is Queued:
                continue
            keys = [key for key in {**old, **new} if old.get(key, _ABSENT) != new.get(key, _ABSENT)]
            is_container = type(holder) in (Entries, Items, Members)
            if is_container and any((holder.route, key) not in self._transitions for key in keys):
                self._spreads[holder.route] += 1
            self._growth[holder.route] = len(new) - len(old)
            for key in keys:
                seen, transition = self._transitions[holder.route, key], (old.get(key), new.get(key))
                is_marked = len(seen) > 1 and _can_be_marked(holder.saved.get(key))
                is_news |= transition not in seen and len(seen) < _MOST_VALUES and not is_marked
                seen.add(transition)
                if len(seen) > 1 and _length(old.get(key)) < _length(new.get(key)):
                    self._lengthened.add((holder.route, key))
                self._names[holder.name if is_container else holder.name_of(key)] = None
                if key in holder.saved:
                    self._newest[holder.route] = value = holder.saved[key]
                    if type(value) is torch.Tensor:
                        self._shapes[holder.route, key].add(value.shape)
                        self.resized.update([holder.name_of(key)] if len(self._shapes[holder.route, key]) > 1 else [])
        return is_news

    def growing(self, state: Snapshot) -> list[str]:
        """The names of the lists, strings, tuples and numbered entries that grow with no bound in sight."""
        names = []
        for holder in state.holders:
            names += [holder.name_of(key) for key in holder.saved if (holder.route, key) in self._lengthened]
            if self.is_moving(holder) and self._growth[holder.route] > 0 and not getattr(holder.item, "maxlen", None):
                names += [holder.name] if isinstance(holder, Items) or _is_numbered(holder) else []
        return names

    def mark(self, state: Snapshot, length: int | None) -> None:
        """Makes unknown what has changed more than once, and gives growing lists the length. The rest are caches."""
        moving: dict[int, str] = {}
        unsteady: list[tuple[Holder, Any]] = []  # the places whose value has an unknown length
        for holder in state.holders:
            if self.is_moving(holder):
                unsteady += [(holder.parent, holder.key)] if holder.parent else []
                moving[id(holder.item)] = holder.name
                if self._growth[holder.route] < 0:
                    holder.item.clear()
                elif isinstance(holder, Items):
                    self._fill(holder, length)
                elif length and _is_numbered(holder):
                    for key in set(range(length + 1)) - holder.saved.keys():
                        holder.put(key, key if type(holder) is Members else self._newest[holder.route])
            for key, value in holder.saved.items():
                is_tensor = issubclass(type(value), torch.Tensor) and not isinstance(value, UninitializedTensorMixin)
                is_changing = len(self._transitions.get((holder.route, key), ())) > 1
                if is_tensor and (is_changing or self._lineage.is_from_inputs(value)):
                    self._lineage.mark(value, Influence(holder.name if type(holder) is Items else holder.name_of(key)))
                elif is_changing and _can_be_marked(value) and not (self.is_moving(holder) and type(holder) is Items):
                    holder.put(key, self._course.unknown(value, holder.name_of(key)))
                elif is_changing and isinstance(value, (str, tuple, list)):
                    unsteady.append((holder, key))
                    if length and type(value) in (str, Text, tuple) and (holder.route, key) in self._lengthened:
                        holder.put(key, _stretched(value, length))
        for holder in state.holders:
            if isinstance(holder, Global) and holder.variable == "len" and holder.saved.get("len") in (None, self._len):
                holder.put("len", self._len)
        self._len.moving, self._len.unsteady = moving, unsteady

    def _fill(self, holder: Items, length: int | None) -> None:
        """As it will be once the newest item has moved through it."""
        newest = self._newest.get(holder.route)
        if issubclass(type(newest), torch.Tensor):
            self._lineage.mark(newest, Influence(holder.name))  # type: ignore[arg-type]
        elif can_be_unknown(newest):
            newest = self._course.unknown(newest, holder.name)
        grown = length or max(len(holder.item), GROWN_LENGTH)
        length = getattr(holder.item, "maxlen", None) or (grown if self._growth[holder.route] > 0 else len(holder.item))
        holder.item.clear()
        holder.item.extend([newest] * length)
        if type(newest) is Unknown or issubclass(type(newest), torch.Tensor):
            self._len.fillers[id(newest)] = newest, holder.name

    def is_moving(self, holder: Holder) -> bool:
        return self._spreads.get(holder.route, 0) > 1

    def _fingerprint(self, value: Any, walked: set[int]) -> Any:
        kind = type(value)
        if kind is Unknown:
            return Unknown
        if issubclass(kind, torch.Tensor):
            return id(value) if issubclass(kind, UninitializedTensorMixin) else self._lineage.describe(value)
        if issubclass(kind, numpy.ndarray):
            return value.shape, hash(value.tobytes())
        if kind in (str, Text, bytes, type(None)) or issubclass(kind, enum.Enum) or can_be_unknown(value):
            return kind, value if value == value else None
        if kind in (tuple, list):
            return kind, len(value)
        return kind if id(value) in walked or id(getattr(value, "__dict__", None)) in walked else id(value)


class _Length:
    """Stands for `len` in the model's modules, since a list cannot be told to give an unknown length."""

    def __init__(self, course: Course) -> None:
        self._course = course
        self.moving: dict[int, str] = {}
        self.fillers: dict[int, tuple[Any, str]] = {}  # what lists were filled with, as their slices and copies show
        self.unsteady: list[tuple[Holder, Any]] = []

    def __call__(self, item: Any) -> Any:
        if self._course.is_running:
            names = (holder.name_of(key) for holder, key in self.unsteady if holder.read().get(key) is item)
            is_copy = type(item) in (list, tuple) and item and id(item[0]) in self.fillers
            if name := self.moving.get(id(item)) or next(names, None) or (is_copy and self.fillers[id(item[0])][1]):
                return self._course.unknown(len(item), name)
            if type(item) is Text:
                return self._course.unknown(len(item), item.source)
            if type(item) is torch.Tensor and item.ndim:
                return item.shape[0]  # which can tell what is asked of a count
        return computed(len, item) if type(item) is Unknown else len(item)


def _is_numbered(holder: Holder) -> bool:
    """Such as results by the frame's number."""
    return type(holder) in (Entries, Members) and all(type(key) in (int, Unknown) for key in holder.saved)


def _length(fingerprint: Any) -> float:
    """Of a string or a tuple. Anything else is neither longer nor shorter."""
    kind, value = fingerprint if type(fingerprint) is tuple and len(fingerprint) == 2 else (None, "")
    return len(value) if kind in (str, Text) else float(value) if kind is tuple else math.nan


def _stretched(value: Any, length: int) -> Any:
    return (value + value[-1:] * length)[:length]


def _can_be_marked(value: Any) -> bool:
    """A flag has only two values, which are followed as they come."""
    return issubclass(type(value), torch.Tensor) or (can_be_unknown(value) and type(value) is not bool)
