"""Attributes replaced for the length of a `with` block."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from types import FunctionType
from typing import Any, Callable, ContextManager, Iterable, Iterator

# Patches, and the flags that torch sets on entering a dispatch mode, belong to the whole process, and each block puts
# back what it found. Two threads inside such blocks would leave each other's behind, so they take turns.
ONE_THREAD = threading.RLock()
_ABSENT = object()
_REPLACED: dict[int, Any] = {}  # by the id of each function that is in place now


@contextlib.contextmanager
def patched(replacements: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """Sets each (owner, name, value), and puts back exactly what was there."""
    with ONE_THREAD, contextlib.ExitStack() as undo:
        for owner, name, value in replacements:
            is_inherited = isinstance(owner, type) and name not in vars(owner)
            before = inspect.getattr_static(owner, name) if isinstance(owner, type) else getattr(owner, name)
            setattr(owner, name, value)
            if is_inherited:
                undo.callback(delattr, owner, name)
            else:
                undo.callback(setattr, owner, name, before)
            if isinstance(value, (FunctionType, staticmethod, classmethod)):
                _REPLACED[id(value)] = _ABSENT if is_inherited else before
                undo.callback(_REPLACED.pop, id(value), None)
        yield


def in_this_thread(real: Callable[..., Any], substitute: Callable[..., Any]) -> Callable[..., Any]:
    """What to patch in for `real`, which other threads go on calling. The substitute is given it first."""
    thread = threading.get_ident()

    @functools.wraps(real)
    def either(*args: Any, **kwargs: Any) -> Any:
        return substitute(real, *args, **kwargs) if threading.get_ident() == thread else real(*args, **kwargs)

    return either


def substituted(substitutes: Iterable[tuple[Any, str, Callable[..., Any]]]) -> ContextManager[None]:
    return patched((owner, name, in_this_thread(getattr(owner, name), how)) for owner, name, how in substitutes)


def unpatched(attributes: dict[Any, Any]) -> dict[Any, Any]:
    """As they will be once the functions that are patched in now have gone."""
    originals = {name: _REPLACED.get(id(value), value) for name, value in attributes.items()}
    return {name: value for name, value in originals.items() if value is not _ABSENT}


def calling(original: Any, **ours: Any) -> Callable[..., Any]:
    """A mode does not see the calls inside torch's function, so a copy of that is given ours."""
    return FunctionType(original.__code__, {**original.__globals__, **ours}, None, original.__defaults__)
