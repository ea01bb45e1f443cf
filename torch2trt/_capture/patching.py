"""Attributes replaced for the length of a `with` block."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any, Iterable, Iterator


@contextlib.contextmanager
def patched(replacements: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """Sets each (owner, name, value), and puts back exactly what was there."""
    with contextlib.ExitStack() as undo:
        for owner, name, value in replacements:
            is_inherited = isinstance(owner, type) and name not in vars(owner)
            before = inspect.getattr_static(owner, name) if isinstance(owner, type) else getattr(owner, name)
            setattr(owner, name, value)
            if is_inherited:
                undo.callback(delattr, owner, name)
            else:
                undo.callback(setattr, owner, name, before)
        yield
