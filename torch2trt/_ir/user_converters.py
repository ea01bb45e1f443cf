"""The converters that users register for their own functions."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Callable, Iterator, Mapping, MutableMapping


@dataclass(frozen=True)
class Registration:
    method_str: str
    function: Any
    owner: Any  # the module or class that has the function as `name`, where that is known
    name: str
    converter: Callable[[Any], None]
    target: Any  # the name or object, as the user gave it
    is_real: bool  # or it only observes


_REGISTRATIONS: dict[Any, Registration] = {}
ATEN_CONVERTERS: dict[Any, Callable[..., Any]] = {}


class _Converters(MutableMapping[Any, Mapping[str, Any]]):
    """The registrations by their targets. Built-in converters work on ATen ops, and are not among them."""

    def __getitem__(self, target: Any) -> Mapping[str, Any]:
        entry = _REGISTRATIONS[self._key(target)]
        fields = {"converter": entry.converter, "is_real": entry.is_real, "method_str": entry.method_str}
        return MappingProxyType({**fields, "method_impl": entry.function})  # a change to a copy would be lost

    def __setitem__(self, target: Any, fields: Mapping[str, Any]) -> None:
        register(target, fields["converter"], fields.get("is_real", True))

    def __delitem__(self, target: Any) -> None:
        del _REGISTRATIONS[self._key(target)]

    def __iter__(self) -> Iterator[Any]:
        return (entry.target for entry in registrations())

    def __len__(self) -> int:
        return len(_REGISTRATIONS)

    def _key(self, target: Any) -> Any:
        for key, entry in _REGISTRATIONS.items():
            if entry.target == target:
                return key
        raise KeyError(f"{target} has no @tensorrt_converter, and built-in converters are not in CONVERTERS.")


CONVERTERS = _Converters()


def registrations() -> list[Registration]:
    return list(_REGISTRATIONS.values())


def register(method: str | Callable[..., Any], converter: Callable[[Any], None], is_real: bool = True) -> None:
    """The last registration for a function wins. A name that this torch does not have is skipped."""
    if isinstance(method, str):
        path, _, name = method.rpartition(".")
        owner = _resolve(path or "__main__")
        if owner is None or not hasattr(owner, name):
            return
        entry = Registration(method, getattr(owner, name), owner, name, converter, method, is_real)
    elif callable(method):
        is_of_an_instance = inspect.ismethod(method) and not isinstance(method.__self__, type)
        function = method.__func__ if is_of_an_instance else method  # type: ignore[attr-defined]
        name = getattr(function, "__name__", type(function).__name__)
        method_str = f"{getattr(function, '__module__', None) or 'torch'}.{getattr(function, '__qualname__', name)}"
        entry = Registration(method_str, function, _owner(function, method_str, name), name, converter, method, is_real)
    else:
        raise TypeError(f"@tensorrt_converter takes a function or its dotted name, not {method!r}.")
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
