"""A whole model in a file of weights. Its attributes are part of what it computes, as its weights are."""

from __future__ import annotations

import functools
import reprlib
import shlex
import types
import weakref
from pathlib import Path
from typing import Any, Iterator, Mapping

import numpy as np
import torch

from . import weight_sets
from .outcome import Failure

_WRAPPERS = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel, torch.optim.swa_utils.AveragedModel)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module())) | {"_compiled_call_impl"}
_MOST_LEVELS = 8
_ABSENT = "not set"


def unwrapped(module: Any) -> Any:
    while isinstance(module, _WRAPPERS) or hasattr(module, "_orig_mod"):
        module = module.module if isinstance(module, _WRAPPERS) else module._orig_mod
    return module


def of_class(kind: Any, saved: Any, key: str | None, path: Path) -> torch.nn.Module | None:
    """The chosen weights, if they are a whole model of that class."""
    if (first := next((module for module in modules_in(saved) if type(module) is kind), None)) is None:
        return None
    found: torch.nn.Module = unwrapped(weight_sets.chosen(saved, key, first.state_dict(keep_vars=True), path))
    return found if type(found) is kind else None


def modules_in(saved: Any, level: int = 0) -> Iterator[torch.nn.Module]:
    if isinstance(saved, torch.nn.Module):
        yield from saved.modules()
    elif isinstance(saved, Mapping) and level < _MOST_LEVELS:
        for value in saved.values():
            yield from modules_in(value, level + 1)


def check_is_like(saved: torch.nn.Module, made: torch.nn.Module, name: str, path: Path) -> None:
    if difference := first_difference(saved, unwrapped(made)):
        its_name = shlex.quote(f"{type(saved).__module__}:{type(saved).__qualname__}")
        raise Failure(
            f"{path} holds a whole model, which is not the one that {name} gives: {difference}.\n"
            f"To convert the file's model as it is, name it as {its_name}, with no --model-arg. "
            "To take only its weights, save its state_dict()."
        )


def first_difference(saved: torch.nn.Module, made: torch.nn.Module) -> str | None:
    """In anything but what a state dict holds. What cannot be compared counts as different."""
    theirs, ours = (dict(module.named_modules(remove_duplicate=False)) for module in (saved, made))
    for name in {**theirs, **ours}:
        kinds = [type(side[name]).__name__ if name in side else _ABSENT for side in (theirs, ours)]
        if type(theirs.get(name)) is not type(ours.get(name)):
            return f"{name or 'the class'} is {kinds[0]} in the file, and {kinds[1]} here"
        left, right = _attributes(theirs[name]), _attributes(ours[name])
        for key in {**left, **right}:
            pair = left.get(key, _ABSENT), right.get(key, _ABSENT)
            if not _is_same(*pair):
                shown = [value if value is _ABSENT else reprlib.repr(value) for value in pair]
                return f"{name}{'.' * bool(name)}{key} is {shown[0]} in the file, and {shown[1]} here"
    return None


def _attributes(module: torch.nn.Module) -> dict[str, Any]:
    return {
        **{key: value for key, value in vars(module).items() if key not in _OF_EVERY_MODULE},
        **{key: module._buffers.get(key) for key in module._non_persistent_buffers_set},
        **{key: list(getattr(module, key).values()) for key in _HOOKS},
        "submodules": list(module._modules),  # a Sequential runs them in this order
    }


def _is_same(a: Any, b: Any, level: int = 0) -> bool:
    if a is b:
        return True
    if type(a) is not type(b) or level > _MOST_LEVELS:
        return False
    if isinstance(a, torch.nn.Parameter):  # another name for a weight, as in an RNN's list
        return True
    if isinstance(a, torch.Tensor):
        is_rounded = a.is_floating_point() and b.is_floating_point()  # as by .half() before saving
        return (is_rounded or a.dtype == b.dtype) and torch.equal(a.cpu(), b.to("cpu", a.dtype))
    if isinstance(a, np.ndarray):
        return np.array_equal(a, b)
    if isinstance(a, Mapping):
        return list(a) == list(b) and all(_is_same(a[key], b[key], level + 1) for key in a)
    if isinstance(a, (list, tuple)):
        return len(a) == len(b) and all(_is_same(x, y, level + 1) for x, y in zip(a, b))
    if isinstance(a, functools.partial):
        return _is_same((a.func, a.args, a.keywords), (b.func, b.args, b.keywords), level + 1)
    if isinstance(a, types.MethodType):
        is_of_a_part = isinstance(a.__self__, torch.nn.Module)
        return a.__func__ is b.__func__ and (is_of_a_part or _is_same(a.__self__, b.__self__, level + 1))
    if isinstance(a, weakref.ref):
        return _is_same(a(), b(), level + 1)
    if hasattr(a, "__dict__") and not isinstance(a, (type, types.FunctionType, int, float, str)):
        return _is_same(vars(a), vars(b), level + 1)
    return (a == b) is True or (isinstance(a, np.generic) and bool(a == b))
