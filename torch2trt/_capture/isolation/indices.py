"""Raises for an index that is out of range. In a CUDA kernel it would end the process's use of the GPU."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ..._base.trees import leaves, map_leaves
from ..._ir.ops import ONE_HOT
from ..._ir.schemas import acceptable, by_name, parameter_names

_INDEX_PARAMETERS = ("index", "indices", "offsets", "repeats", "target")
_CHECKED = frozenset([*_INDEX_PARAMETERS, "rois"])


class IndexGuard(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        check_indices(op, args, kwargs or {})
        return op(*acceptable(op, args), **(kwargs or {}))


def check_indices(op: Any, args: Any, kwargs: Any) -> None:
    if op is not ONE_HOT and _CHECKED.isdisjoint(parameter_names(op)):
        return
    given = by_name(op, args, kwargs)
    if isinstance(regions := given.get("rois"), torch.Tensor):  # torchvision checks these on no device
        with _disable_current_modes():
            if not ((regions[:, 0] > -1) & (regions[:, 0] < len(args[0]))).all():
                raise IndexError("A region names an image that is not in the batch.")
    elif (op is ONE_HOT or _takes_indices(given)) and any(map(_is_unchecked, leaves(torch.Tensor, given))):
        # An extension's op may have no CPU kernel.
        with _disable_current_modes(), contextlib.suppress(NotImplementedError):
            on_cpu, named = map_leaves(torch.Tensor, _stand_in, (args, kwargs))
            op(*on_cpu, **named)


def _takes_indices(given: dict[str, Any]) -> bool:
    indices = leaves(torch.Tensor, [given.get(name) for name in _INDEX_PARAMETERS])
    return any(x.dtype in (torch.int32, torch.int64) for x in indices)


def _is_unchecked(x: torch.Tensor) -> bool:
    return x.device.type != "cpu"


def _stand_in(x: torch.Tensor) -> torch.Tensor:
    return torch.empty(x.shape, dtype=torch.float32, device="cpu") if x.is_floating_point() else x.to("cpu", copy=True)
