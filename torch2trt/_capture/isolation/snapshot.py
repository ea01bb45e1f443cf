"""Everything that a model can change in Python, saved so that it can be compared and put back."""

from __future__ import annotations

import functools
import queue
import sys
import types
from collections import deque
from contextvars import ContextVar
from enum import Enum
from typing import Any, Collection, Iterable

import numpy
import torch
from torch.utils._python_dispatch import _disable_current_modes

from ..locations import is_installed, is_standard
from . import holders
from .holders import Attributes, ClassAttributes, Global, Holder, Queued, Slots
from .libraries import Variable
from .model_code import SHARED, instructions, is_library, is_model_code
from .opaque import MEMOISED, MOST_ARRAY_BYTES, is_opaque
from .raw_memory import RAW_KINDS, RawMemory

_PLAIN = frozenset({int, float, bool, str, bytes, type(None)})
_CONTAINERS = (
    *((dict, holders.Entries), ((list, deque), holders.Items), (set, holders.Members)),
    *((tuple, holders.Fields), (ContextVar, holders.Variable)),
)
_WRAPPERS = (
    (types.MethodType, ("__self__", "__func__")),
    (types.BuiltinMethodType, ("__self__",)),
    (functools.partial, ("func", "args", "keywords")),
    ((staticmethod, classmethod), ("__func__",)),
    (property, ("fget", "fset")),
)
_SHARED = (*SHARED, "logging", "ipykernel", "torch2trt")


class Snapshot:
    """What the model reaches through its attributes and classes, and the globals and closures of the given code."""

    def __init__(self, model: object, code: Collection[Any] = (), library_state: Iterable[Variable] = ()) -> None:
        self.holders: list[Holder] = []
        self.modules: list[torch.nn.Module] = []
        self.raw_memory: list[RawMemory] = []
        self.unopened: list[types.FunctionType] = []  # a library's, whose closures are left alone
        self._tensors: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._arrays: list[tuple[Any, Any]] = []
        self._seen: dict[Any, object] = {}  # holds each object, so that its id stays its own
        self._has_run = {id(one) for one, namespace in code if is_library(namespace)}  # the ids of code objects
        self._waiting: dict[int, list[types.FunctionType]] = {}  # for their code to run
        self._pending: deque[tuple[Any, Holder | None, Any]] = deque([(model, None, "self")])
        hooks = torch.nn.modules.module._global_forward_pre_hooks, torch.nn.modules.module._global_forward_hooks
        self._pending.extend((hook, None, "a global hook") for table in hooks for hook in table.values())
        for variable in library_state:
            self._add_globals(variable.namespace, (variable.name,))
            if isinstance(kind := variable.namespace.get(variable.name), type):
                self._add_class(kind)
        self._walk()
        for one in code:
            self.add_code(*one)

    def add_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        self._has_run.add(id(code))
        self._add_globals(namespace, code.co_names)
        self._add_library_attributes(code, namespace)
        for function in self._waiting.pop(id(code), ()):
            self._add_function(function)
        self._walk()

    def add_object(self, item: object) -> None:
        self._pending.append((item, None, type(item).__name__))
        self._walk()

    def has_changed(self) -> bool:
        return any(holder.changes() for holder in self.holders) or bool(self._changed_arrays())

    def opaque(self, code_run: Iterable[types.CodeType]) -> list[tuple[Holder, Any]]:
        """The places of the objects whose state it does not hold. An `lru_cache` is one, if its statistics are read."""
        reads_statistics = any("cache_info" in code.co_names for code in code_run)
        return [
            (holder, key)
            for holder in self.holders
            for key, value in holder.saved.items()
            if type(value) not in _PLAIN
            and (reads_statistics if type(value) is MEMOISED else is_opaque(value) and holder.can_stand_in(value))
        ]

    def changed_values(self) -> frozenset[tuple[str, Any]]:
        """Each name, with what tells its new value from another. A number that was given an equal has not changed."""
        found: list[tuple[str, Any]] = [(f"array {id(array)}", array.tobytes()) for array, _ in self._changed_arrays()]
        for holder in self.holders:
            for key in holder.changes():
                old, new = holder.saved.get(key), holder.read().get(key)
                if not (type(old) is type(new) and type(old) in (int, float, str) and old == new):
                    found.append((holder.name_of(key), _token(new)))
        return frozenset(found)

    def restore(self) -> None:
        for holder in self.holders:
            holder.restore()
        for memory in self.raw_memory:
            memory.restore()
        for array, saved in self._changed_arrays():
            array[...] = saved
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            for tensor, data in self._tensors:
                if _geometry(tensor) != _geometry(data):
                    tensor.data = data

    def _changed_arrays(self) -> list[tuple[Any, Any]]:
        return [(array, saved) for array, saved in self._arrays if array.tobytes() != saved.tobytes()]

    def _walk(self) -> None:
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            while self._pending:
                item, parent, key = self._pending.popleft()
                if self._is_new(id(item), item):
                    self._visit(item, parent, key)

    def _is_new(self, identity: Any, item: object) -> bool:
        is_new = identity not in self._seen
        self._seen[identity] = item
        return is_new

    def _add(self, holder: Holder) -> None:
        self.holders.append(holder)
        self._pending.extend((value, holder, key) for key, value in holder.saved.items() if type(value) not in _PLAIN)

    def _visit(self, item: Any, parent: Holder | None, key: Any) -> None:
        kind = type(item)  # and not isinstance, which a proxy answers for what it stands for
        if issubclass(kind, type):
            for base in item.__mro__:
                if is_model_code(getattr(sys.modules.get(base.__module__), "__dict__", {})):
                    self._add_class(base)
        elif kind is types.FunctionType:
            self._add_function(item)
        elif issubclass(kind, torch.Tensor):
            if kind in (torch.Tensor, torch.nn.Parameter) and item.layout == torch.strided and not item.is_nested:
                self._tensors.append((item, item.data))
            if vars(item):
                self._add(Attributes(vars(item), parent, key))
        elif issubclass(kind, queue.Queue):
            self.holders.append(Queued(item, parent, key))
        elif issubclass(kind, RAW_KINDS):
            self.raw_memory.append(RawMemory(item, parent.name_of(key) if parent else str(key)))
        elif kind is numpy.ndarray:
            if item.flags.writeable and item.nbytes <= MOST_ARRAY_BYTES:
                self._arrays.append((item, item.copy()))
        elif kind is MEMOISED and _is_users(getattr(item.__wrapped__, "__globals__", vars(sys))):
            self._add(holders.Cached(item, parent, key))
            self._add_object(item, parent, key)
        elif issubclass(kind, torch.nn.Module) or not _is_shared(kind):
            self._add_object(item, parent, key)

    def _add_class(self, kind: type) -> None:
        if not issubclass(kind, Enum) and self._is_new((id(kind), "attributes"), kind):
            self._add(ClassAttributes(kind, None, kind.__name__))

    def _add_object(self, item: Any, parent: Holder | None, key: Any) -> None:
        kind: Any = type(item)
        container, wrapped, slots = _layout_of(kind)
        if container:
            self._add(container(item, parent, key))
        self._pending.extend((getattr(item, name), parent, key) for name in wrapped)
        if slots:
            self._add(Slots(item, parent, key, slots))
        attributes = None if kind.__module__ == "builtins" else _attributes(item)
        if isinstance(attributes, dict) and (attributes or not container) and self._is_new(id(attributes), attributes):
            self._add(Attributes(attributes, parent, key))
        if issubclass(kind, torch.nn.Module):
            self.modules.append(item)
        self._pending.append((kind, None, ""))

    def _add_function(self, function: types.FunctionType) -> None:
        """Only once it runs, since what another thread's function keeps is not the model's."""
        code, name = function.__code__, function.__name__
        if id(code) not in self._has_run and is_model_code(function.__globals__):
            self._waiting.setdefault(id(code), []).append(function)
            return
        if id(code) not in self._has_run:  # a library's decorator
            self.unopened.append(function)
            self._pending.append((vars(function).get("__wrapped__"), None, name))
            return
        for variable, cell in zip(code.co_freevars, function.__closure__ or ()):
            if self._is_new(id(cell), cell):
                self._add(Slots(cell, None, "", {variable: types.CellType.cell_contents}))
                if namespace := _own_namespace(self.holders[-1].saved.get(variable)):
                    self._add_globals(namespace, code.co_names)
        self._add(Attributes(vars(function), None, name))
        if function.__defaults__ or function.__kwdefaults__:
            self._add(holders.Defaults(function, None, ""))

    def _add_globals(self, namespace: dict[str, Any], names: tuple[str, ...]) -> None:
        namespaces = [namespace]
        for namespace in namespaces:  # which grows by the modules that it names, as in `settings.count += 1`
            for name in names:
                if self._is_new((id(namespace), name), namespace):
                    self._add(Global(namespace, name))
                if (inner := _own_namespace(namespace.get(name))) and not any(inner is one for one in namespaces):
                    namespaces.append(inner)

    def _add_library_attributes(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Only plain values that the code may assign, as in `torch.calls += 1`, and an extension's functions and
        objects that the user's code names. The rest is the library's own.
        """
        modules = [vars(one) for one in map(namespace.get, code.co_names) if type(one) is types.ModuleType]
        for name in {step.argval for step in instructions(code) if step.opname == "STORE_ATTR"} if modules else ():
            for module in modules:
                if type(module.get(name)) in _PLAIN and self._is_new((id(module), name), module):
                    self._add(Global(module, name))
        for module in modules if _is_users(namespace) else ():
            is_pythons = is_standard(module.get("__file__") or "") or module["__name__"] in sys.builtin_module_names
            for name in () if is_pythons else code.co_names:
                if is_opaque(module.get(name)) and self._is_new((id(module), name), module):
                    self._add(Global(module, name))


def _is_users(namespace: dict[str, Any]) -> bool:
    return is_model_code(namespace) and not is_installed(namespace.get("__file__") or "")


def _is_shared(kind: type) -> bool:
    """An FX graph is code, and leads to the caches of whatever traced it."""
    return issubclass(kind, (types.ModuleType, torch.fx.Graph)) or str(kind.__module__).partition(".")[0] in _SHARED


def _own_namespace(item: object) -> dict[str, Any] | None:
    return vars(item) if type(item) is types.ModuleType and is_model_code(vars(item)) else None


@functools.lru_cache(maxsize=256)
def _layout_of(kind: type) -> tuple[Any, tuple[str, ...], dict[str, Any]]:
    """The holder for its contents, the attributes that lead to what it wraps, and its slots."""
    container = next((holder for bases, holder in _CONTAINERS if issubclass(kind, bases)), None)
    wrapped = next((names for bases, names in _WRAPPERS if issubclass(kind, bases)), ())
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return container, wrapped, {one.__name__: one for one in members if isinstance(one, types.MemberDescriptorType)}


def _attributes(item: object) -> object:
    try:
        return type(item).__getattribute__(item, "__dict__")  # past `__getattr__`, which may do anything
    except (AttributeError, ReferenceError):
        return None


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _token(value: Any) -> Any:
    """Equal only for equal values. Tensors and sizes are all alike, since the search follows where they go."""
    kind = type(value)
    if kind in (tuple, list, torch.Size):
        return tuple(map(_token, value))
    if issubclass(kind, (torch.Tensor, torch.SymInt)):
        return kind
    return repr(value) if kind in (bool, int, float, str, type(None)) else object()
