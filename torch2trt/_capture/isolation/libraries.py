"""Finds the variables that calls keep changing, and the clocks, in installed libraries which use no torch.

The rest of such a library is left alone, since its settings and caches belong to the whole process.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from types import CodeType, ModuleType
from typing import Any, Iterable, Iterator

from .chance import is_a_reading
from .model_code import is_library


class Variable:
    """A global of a library's, as one function names it."""

    def __init__(self, code: CodeType, namespace: dict[str, Any], name: str) -> None:
        self.code, self.namespace, self.name = code, namespace, name
        self._digest = self._read()

    def may_change(self) -> bool:
        """It has since it was first read, or it is a clock."""
        return bool(self._read() != self._digest) or is_a_reading(self.namespace.get(self.name), self.code.co_names)

    def _read(self) -> Any:
        value: Any = self.namespace.get(self.name)
        kind: Any = type(value)
        if issubclass(kind, dict):
            keys = (key for key in self.code.co_consts if type(key) is str)
            return [_shallow(dict.get(value, key)) for key in keys], dict.__len__(value)
        members: Any = {}
        if not issubclass(kind, ModuleType) and kind.__module__ != "logging":
            with contextlib.suppress(AttributeError, ReferenceError):
                members = vars(value) if issubclass(kind, type) else object.__getattribute__(value, "__dict__")
        return [_shallow(members.get(name)) for name in self.code.co_names], _shallow(value)


def variables_of(code: Iterable[tuple[CodeType, dict[str, Any]]]) -> Iterator[Variable]:
    """Those that these functions name, in their own module or as in `library.count`."""
    for one, own in code:
        modules = [vars(module) for module in map(own.get, one.co_names) if type(module) is ModuleType]
        for namespace in [own, *modules]:
            if is_library(namespace):
                yield from (Variable(one, namespace, name) for name in one.co_names if name in namespace)


def _shallow(value: Any) -> Any:
    kind = type(value)
    if kind in (int, float, bool, itertools.count):
        return repr(value)
    return len(value) if kind in (list, deque, set, dict) else None
