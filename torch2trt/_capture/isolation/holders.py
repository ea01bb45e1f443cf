"""The kinds of place in which Python keeps a value, behind one way to read, write and restore them."""

from __future__ import annotations

import contextlib
import gc
from collections import OrderedDict
from types import FunctionType
from typing import Any, Mapping

import torch
from torch._subclasses.fake_tensor import FakeTensor

from ..._base.trees import leaves

_ABSENT = object()
_REGISTRIES = ("_modules", "_buffers", "_parameters")
_LONGEST_NAME = 12
_NO_STATE = (int, float, str, bytes, type(None), type, FunctionType, torch.Tensor, torch.device, torch.dtype)


class Holder:
    """`saved` has its contents when it was found. `route` is the same for whatever is found in its place later."""

    has_attributes = True  # so a key that is a string is written after a dot

    def __init__(self, item: Any, parent: Holder | None, key: Any) -> None:
        self.item, self.parent, self.key = item, parent, key
        self.route: int = hash((type(self), parent.route, key) if parent else (id(item), key))
        self.saved = self.read()

    def read(self) -> dict[Any, Any]:
        raise NotImplementedError

    def put(self, key: Any, value: Any) -> None:
        self.item[key] = value

    def remove(self, key: Any) -> None:
        del self.item[key]

    def current(self, key: Any) -> Any:
        return self.read().get(key)

    def can_stand_in(self, value: Any) -> bool:
        """Whether another object can be put in this one's place for a while."""
        return True

    def changes(self) -> list[Any]:
        """The keys that were added, and then those that lost their value."""
        now = self.read()
        lost = [key for key, old in self.saved.items() if now.get(key, _ABSENT) is not old]
        return [*(now.keys() - self.saved.keys()), *lost]

    def restore(self) -> None:
        for key in self.changes():
            if key in self.saved:
                self.put(key, self.saved[key])
            else:
                self.remove(key)

    def name_of(self, key: Any) -> str:
        """As the model's code would write it."""
        steps, holder = [self._step(key)], self
        while holder.parent and len(steps) < _LONGEST_NAME:
            steps.append(holder.parent._step(holder.key))
            holder = holder.parent
        return (("..." if holder.parent else holder.key) + "".join(reversed(steps))).lstrip(".")

    @property
    def name(self) -> str:
        return self.parent.name_of(self.key) if self.parent else str(self.key)

    def _step(self, key: Any) -> str:
        if isinstance(key, str) and (self.has_attributes or self.key in _REGISTRIES):
            return "" if key in _REGISTRIES else f".{key}"
        return f"[{key!r}]" if isinstance(key, (str, int)) else "[...]"


class Entries(Holder):
    """A dict's, past the methods of its subclass."""

    has_attributes = False

    @property
    def _base(self) -> Any:
        return OrderedDict if isinstance(self.item, OrderedDict) else dict

    def read(self) -> dict[Any, Any]:
        return dict(self._base.items(self.item))

    def put(self, key: Any, value: Any) -> None:
        self._base.__setitem__(self.item, key, value)

    def remove(self, key: Any) -> None:
        self._base.__delitem__(self.item, key)

    def restore(self) -> None:
        super().restore()
        if list(map(id, self.read())) != list(map(id, self.saved)):  # the order, which is an LRU cache's state
            for key, old in self.saved.items():
                self.remove(key)
                self.put(key, old)


class Attributes(Entries):
    """An object's `__dict__`."""

    has_attributes = True


class Items(Holder):
    """A list's or a deque's."""

    def read(self) -> dict[Any, Any]:
        return dict(enumerate(list(self.item)))

    def restore(self) -> None:
        if self.changes():
            self.item.clear()
            self.item.extend(self.saved.values())


class Queued(Holder):
    """A `queue.Queue`'s. Other threads may put and get meanwhile, so only what a trace left is taken out."""

    def read(self) -> dict[Any, Any]:
        return dict(enumerate(list(self.item.queue)))

    def can_stand_in(self, value: Any) -> bool:
        return False

    def restore(self) -> None:
        with self.item.mutex:
            for index, entry in reversed(self.read().items()):
                if leaves(FakeTensor, entry):
                    del self.item.queue[index]
                    self.item.unfinished_tasks -= 1


class Cached(Holder):
    """The objects that an `lru_cache` has returned, which their callers may change. It cannot be written."""

    has_attributes = False

    def read(self) -> dict[Any, Any]:
        info = type(self.item).cache_info(self.item)
        found = [one for one in gc.get_referents(self.item) if one is not vars(self.item)]
        if info.maxsize is None:  # its table has the results
            found = [result for table in found if type(table) is dict for result in table.values()]
        else:  # its table has links, and must be left alone
            found = [one for one in found if info.currsize and not _has_links(one)]
        return {id(one): one for one in found if type(one) is not object and not isinstance(one, _NO_STATE)}

    def put(self, key: Any, value: Any) -> None:
        pass

    def remove(self, key: Any) -> None:
        pass

    def _step(self, key: Any) -> str:
        return "()"


def _has_links(table: Any) -> bool:
    return type(table) is dict and type(next(iter(table.values()), None)).__name__ == "_lru_list_elem"


class Defaults(Holder):
    """A function's default arguments."""

    def read(self) -> dict[Any, Any]:
        return {**self._positional(), **(self.item.__kwdefaults__ or {})}

    def put(self, key: Any, value: Any) -> None:
        if key in (positional := self._positional()):
            self.item.__defaults__ = tuple({**positional, key: value}.values())
        else:
            self.item.__kwdefaults__ = {**self.item.__kwdefaults__, key: value}

    def _positional(self) -> dict[str, Any]:
        code, values = self.item.__code__, self.item.__defaults__ or ()
        return dict(zip(code.co_varnames[code.co_argcount - len(values) : code.co_argcount], values))


class Members(Holder):
    """A set's."""

    has_attributes = False

    def can_stand_in(self, value: Any) -> bool:
        return False

    def read(self) -> dict[Any, Any]:
        return {member: member for member in list(self.item)}

    def put(self, key: Any, value: Any) -> None:
        self.item.discard(key)
        self.item.add(value)

    def remove(self, key: Any) -> None:
        self.item.discard(key)


class Fields(Holder):
    """A tuple's. Its holder is given a new tuple for each write."""

    def read(self) -> dict[Any, Any]:
        return dict(enumerate(self.item))

    def current(self, key: Any) -> Any:
        fields = self.parent.current(self.key) if self.parent else self.item
        return fields[key] if isinstance(fields, tuple) and key < len(fields) else None

    def can_stand_in(self, value: Any) -> bool:
        return bool(self.parent and self.parent.saved.get(self.key) is self.item)

    def put(self, key: Any, value: Any) -> None:
        assert self.parent
        fields = {**dict(enumerate(self.parent.current(self.key))), key: value}.values()
        self.parent.put(self.key, getattr(self.item, "_make", tuple)(fields))

    def restore(self) -> None:
        pass


class Global(Holder):
    """One name of a module's. The others may belong to other threads."""

    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        self.variable = name
        super().__init__(namespace, None, "")
        self.route = hash((self.route, name))

    def read(self) -> dict[Any, Any]:
        return {self.variable: self.item[self.variable]} if self.variable in self.item else {}


class ClassAttributes(Holder):
    def read(self) -> dict[Any, Any]:
        return {
            name: value for name, value in vars(self.item).items() if name not in ("__slotnames__", "__annotations__")
        }

    def can_stand_in(self, value: Any) -> bool:
        return not hasattr(type(value), "__get__")

    def put(self, key: Any, value: Any) -> None:
        type.__setattr__(self.item, key, value)

    def remove(self, key: Any) -> None:
        type.__delattr__(self.item, key)


class Slots(Holder):
    """An object's slots, or the variable in a closure's cell."""

    def __init__(self, item: Any, parent: Holder | None, key: Any, descriptors: Mapping[str, Any]) -> None:
        self._descriptors = descriptors
        super().__init__(item, parent, key)

    def read(self) -> dict[Any, Any]:
        found = {}
        for name, descriptor in self._descriptors.items():
            with contextlib.suppress(AttributeError, ValueError):  # it is not set
                found[name] = descriptor.__get__(self.item)
        return found

    def put(self, key: Any, value: Any) -> None:
        self._descriptors[key].__set__(self.item, value)

    def remove(self, key: Any) -> None:
        self._descriptors[key].__delete__(self.item)


class Variable(Holder):
    """A `ContextVar`'s value. One that had none keeps what it was given, since it cannot be unset."""

    def read(self) -> dict[Any, Any]:
        with contextlib.suppress(LookupError):
            return {"get()": self.item.get()}
        return {}

    def put(self, key: Any, value: Any) -> None:
        self.item.set(value)

    def remove(self, key: Any) -> None:
        pass
