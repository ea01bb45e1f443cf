"""Lets the model run, and then leaves it as it was."""

from __future__ import annotations

import contextlib
import types
from collections import deque
from dataclasses import dataclass
from typing import Any, Iterator

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .._schemas import acceptable, written_tensors
from .._trees import leaves

_CONTAINERS = (dict, list, set, deque)


@dataclass(frozen=True)
class Rebinding:
    name: str
    before: torch.Tensor
    after: Any
    is_registered: bool  # a buffer or a parameter


class Snapshot:
    """The contents of every container and object that the model can reach through its attributes."""

    def __init__(self, model: object) -> None:
        self._saved: list[tuple[str, Any, Any]] = []
        seen: set[int] = set()
        pending: list[tuple[str, Any]] = [("self", getattr(model, "__self__", model))]
        while pending:
            path, item = pending.pop()
            if id(item) in seen:
                continue
            seen.add(id(item))
            if isinstance(item, _CONTAINERS):
                self._saved.append((path, item, _contents(item)))
            pending.extend(_children(path, item))

    def rebindings(self) -> list[Rebinding]:
        """The places that held a tensor and now hold something else."""
        found = []
        for path, container, before in self._saved:
            now = dict(_entries(_contents(container)))
            for key, old in _entries(before):
                if isinstance(old, torch.Tensor) and now.get(key) is not old:
                    is_registered = path.endswith(("._buffers", "._parameters"))
                    name = f"{path}.{key}" if isinstance(key, str) else f"{path}[{key}]"
                    for internal in ("._modules", "._buffers", "._parameters"):
                        name = name.replace(internal, "")
                    found.append(Rebinding(name, old, now.get(key), is_registered))
        return found

    def restore(self) -> None:
        for _, container, before in self._saved:
            if _identities(_contents(container)) != _identities(before):
                container.clear()
                (container.update if isinstance(container, (dict, set)) else container.extend)(before)


def _contents(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _entries(contents: Any) -> Any:
    return contents.items() if isinstance(contents, dict) else enumerate(contents)


def _identities(contents: Any) -> list[tuple[Any, int]]:
    return [(key, id(value)) for key, value in _entries(contents)]


def _children(path: str, item: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(item, (*_CONTAINERS, tuple)):
        for key, value in _entries(_contents(item)):
            yield f"{path}.{key}" if isinstance(key, str) else f"{path}[{key}]", value
    elif _is_model_state(item):
        yield path, vars(item)


def _is_model_state(item: Any) -> bool:
    """Loggers, threads and the like belong to the whole process, and must not be wound back."""
    if isinstance(item, (type, types.ModuleType, types.FunctionType, types.MethodType, torch.Tensor)):
        return False
    is_shared = type(item).__module__.split(".")[0] in ("logging", "threading", "queue", "multiprocessing", "asyncio")
    return isinstance(getattr(item, "__dict__", None), dict) and not is_shared


class _WriteLog(TorchDispatchMode):
    """Copies each tensor that was there before the run, just before an op writes to it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.originals: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._made_here: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in written_tensors(op, args, kwargs):
            if _address(tensor) not in self._made_here:
                self.originals.append((tensor.data, tensor.clone()))
        result = op(*acceptable(op, args), **kwargs)
        given = set(map(_address, leaves(torch.Tensor, (args, kwargs))))
        self._made_here.update(set(map(_address, leaves(torch.Tensor, result))) - given)
        return result


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


@contextlib.contextmanager
def writes_undone() -> Iterator[None]:
    log = _WriteLog()
    try:
        with log:
            yield
    finally:
        with torch.inference_mode():  # the one mode in which any tensor may be written
            for tensor, original in reversed(log.originals):
                tensor.copy_(original)
