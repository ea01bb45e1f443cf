"""Finds the variables that calls keep changing, and the clocks, in installed libraries which use no torch.

The rest of such a library is left alone, since its settings and caches belong to the whole process.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from types import CodeType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, Collection, Iterable, Iterator

import numpy

from .chance import is_a_generator, is_a_reading
from .model_code import SHARED, is_library

_DEPTH, _MOST_ARRAY_BYTES = 3, 1 << 20


class Variable:
    """A global of a library's, as one function names it."""

    def __init__(self, code: CodeType, namespace: dict[str, Any], name: str) -> None:
        self.code, self.namespace, self.name = code, namespace, name
        self._digest = self._read()

    def may_change(self) -> bool:
        """It has since it was first read, or it is a clock or a generator of random numbers."""
        return bool(self._read() != self._digest) or is_a_reading(self.namespace.get(self.name), self.code.co_names)

    def is_kept_by(self, code: CodeType) -> bool:
        """Whether that code names it, or is that of the function which it is."""
        value = self.namespace.get(self.name)
        return code is self.code or (type(value) is FunctionType and code is value.__code__)

    def _read(self) -> Any:
        names = [*self.code.co_names, *(key for key in self.code.co_consts if type(key) is str)]
        return _digest(self.namespace.get(self.name), names)


def variables_of(code: Iterable[tuple[CodeType, dict[str, Any]]]) -> Iterator[Variable]:
    """Those that these functions name, in their own module or as in `library.part.count`."""
    for one, own in code:
        namespaces = [own]
        for namespace in namespaces:  # which grows by the modules that it names
            modules = (vars(module) for module in map(namespace.get, one.co_names) if type(module) is ModuleType)
            if namespace is own or is_library(namespace):
                namespaces += (inner for inner in modules if not any(inner is known for known in namespaces))
            if is_library(namespace):
                yield from (Variable(one, namespace, name) for name in one.co_names if name in namespace)


def generators_keeper(frame: FrameType) -> Any:
    """The object whose method this is, if the method names a generator among its attributes, as SciPy's `rvs` does."""
    code = frame.f_code
    owner = frame.f_locals.get("self") if code.co_varnames[:1] == ("self",) else None
    parts = _parts(owner)
    return owner if any(is_a_generator(dict.get(parts, name)) for name in code.co_names) else None


def _digest(value: Any, names: Collection[str], depth: int = _DEPTH) -> Any:
    """Of a long container, it has the length, the last items and those with these names."""
    kind: Any = type(value)
    if kind in (int, float, bool, str, itertools.count) or issubclass(kind, numpy.number):
        return repr(value)
    if kind is numpy.ndarray:
        return value.tobytes() if value.nbytes <= _MOST_ARRAY_BYTES else None
    if kind is set or not depth:
        return len(value) if kind in (list, deque, set, dict) else None
    if kind in (list, deque, tuple):
        return len(value), [_digest(item, names, depth - 1) for item in _last(value, 4**depth)]
    parts = _parts(value)
    keys = [*_last(dict.keys(parts), 4**depth), *names]
    held = {key: dict.get(parts, key) for key in keys if dict.__contains__(parts, key)}
    return dict.__len__(parts), [_digest(item, names, depth - 1) for item in held.values()]


def _last(items: Any, count: int) -> list[Any]:
    """In one step, since another thread may be changing them."""
    return list(itertools.islice(reversed(items), count))


def _parts(value: Any) -> dict[Any, Any]:
    kind: Any = type(value)
    if issubclass(kind, dict):
        return value  # type: ignore[no-any-return]
    if issubclass(kind, ModuleType) or str(kind.__module__).partition(".")[0] in (*SHARED, "logging", "torch2trt"):
        return {}
    found: dict[Any, Any] = {}
    with contextlib.suppress(AttributeError, ReferenceError, TypeError, ValueError):  # the last for an empty cell
        if kind is GeneratorType:
            return dict(value.gi_frame.f_locals)
        if kind is MethodType:
            return {"self": value.__self__}
        if kind is FunctionType and not is_library(value.__globals__):
            return {}
        found.update(vars(value) if issubclass(kind, type) else object.__getattribute__(value, "__dict__"))
        if kind is FunctionType:
            found.update(enumerate([value.__defaults__, value.__kwdefaults__]))
            found.update((id(cell), cell.cell_contents) for cell in value.__closure__ or ())
    return found
