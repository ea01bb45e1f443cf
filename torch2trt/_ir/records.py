"""Rebuilds the classes in which models return their results, with no import on behalf of a checkpoint."""

from __future__ import annotations

import dataclasses
import functools
import sys
import weakref
from typing import Any, Dict, Sequence

_SEEN: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()  # for classes made inside a function


class Record(Dict[str, Any]):
    """Stands for a dict that is a dataclass too, as Hugging Face's outputs are. Unlike those, it can be changed."""

    def __init__(self, items: Any = (), fields: Sequence[str] = ()) -> None:
        super().__init__(items)
        self._names = fields

    def __getattr__(self, name: str) -> Any:
        if name in self or name in vars(self).get("_names", ()):
            return self.get(name)
        raise AttributeError(f"The model's result has no {name}.")

    def __getitem__(self, key: Any) -> Any:
        return self.to_tuple()[key] if isinstance(key, (int, slice)) else super().__getitem__(key)

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())


def name_of(kind: type) -> str:
    name = f"{kind.__module__}:{kind.__qualname__}"
    _SEEN[name] = kind
    return name


def dataclass_instance(name: str, fields: Sequence[str], values: Sequence[Any]) -> Any:
    """`__post_init__` has had its effect on the values already, so nothing of the class is run."""
    instance = object.__new__(_class_for(name, tuple(fields)))
    for field, value in zip(fields, values):
        object.__setattr__(instance, field, value)
    return instance


def attributes(instance: Any) -> dict[str, Any]:
    fields = {field.name: getattr(instance, field.name, None) for field in dataclasses.fields(instance)}
    return {**fields, **getattr(instance, "__dict__", {})}


def _class_for(name: str, fields: tuple[str, ...]) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    found = _SEEN.get(name, found)
    is_usable = isinstance(found, type) and dataclasses.is_dataclass(found)
    return found if is_usable else _stand_in(path.rpartition(".")[2], fields)


@functools.lru_cache(maxsize=None)
def _stand_in(name: str, fields: tuple[str, ...]) -> type:
    return dataclasses.make_dataclass(name, fields)
