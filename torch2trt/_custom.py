"""The converters that users register for their own functions."""

from __future__ import annotations

import functools
import importlib
import sys
from dataclasses import dataclass
from typing import Any, Callable


@dataclass(frozen=True)
class Registration:
    method_str: str
    function: Any
    owner: Any  # the module or class that has the function as `name`, where that is known
    name: str
    converter: Callable[[Any], None]


_REGISTRATIONS: dict[Any, Registration] = {}


def registrations() -> list[Registration]:
    return list(_REGISTRATIONS.values())


def register(method: str | Callable[..., Any], converter: Callable[[Any], None]) -> None:
    """The last registration for a function wins. A name that this torch does not have is skipped."""
    if isinstance(method, str):
        path, _, name = method.rpartition(".")
        owner = _resolve(path or "__main__")
        if owner is None or not hasattr(owner, name):
            return
        entry = Registration(method, getattr(owner, name), owner, name, converter)
    else:
        name = getattr(method, "__name__", type(method).__name__)
        method_str = f"{getattr(method, '__module__', None) or 'torch'}.{getattr(method, '__qualname__', name)}"
        entry = Registration(method_str, method, _owner(method, method_str, name), name, converter)
    key = (id(entry.owner), name) if entry.owner else id(entry.function)
    _REGISTRATIONS.pop(key, None)
    _REGISTRATIONS[key] = entry


def _owner(function: Any, method_str: str, name: str) -> Any:
    import torch

    bound_to = getattr(function, "__self__", None)
    candidates = [
        bound_to if isinstance(bound_to, type) else None,
        _resolve(method_str.rpartition(".")[0]),
        torch.nn.functional,
        torch,
        torch.Tensor,
    ]
    return next((owner for owner in candidates if getattr(owner, name, None) == function), None)


def _resolve(path: str) -> Any:
    parts = path.split(".")
    for count in range(len(parts), 0, -1):
        module_name = ".".join(parts[:count])
        try:
            module = sys.modules.get(module_name) or importlib.import_module(module_name)
        except ImportError:
            continue
        return functools.reduce(lambda owner, name: getattr(owner, name, None), parts[count:], module)  # type: ignore[arg-type,return-value]
    return None
