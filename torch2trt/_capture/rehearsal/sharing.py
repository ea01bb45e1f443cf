"""Notes `reshape` and its kin, which share memory for some layouts and copy for others. A later write can tell."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ..._base.errors import Location
from ..._base.trees import leaves

_MAY_SHARE = ("contiguous", "reshape", "reshape_as", "flatten", "ravel")


class Sharing:
    def __init__(self) -> None:
        self.answers: list[tuple[str, Location, Any]] = []
        self.matters = False
        self._versions: Any = WeakIdKeyDictionary()

    def before_use(self, tree: Any) -> None:
        """It matters once a tensor is used that was written through another."""
        for tensor in self._known(tree):
            self.matters |= tensor._version != self._versions[tensor]

    def after_call(self, name: str, args: Any, result: Any, locate: Callable[[], Location]) -> Any:
        """Gives the result."""
        tensors = self._known(args)
        if name in _MAY_SHARE and args and _is_plain(result):
            self.answers.append((f"{name}()", locate(), result is args[0] or result._is_view()))
            # A tensor that is given back as it is needs a second name, or a write would not show through which it went.
            result = result.view_as(result) if result is args[0] else result
            tensors += [args[0], result]
        for tensor in tensors:
            self._versions[tensor] = tensor._version
        return result

    def _known(self, tree: Any) -> list[torch.Tensor]:
        return [tensor for tensor in leaves(torch.Tensor, tree) if tensor in self._versions] if self._versions else []


def _is_plain(result: Any) -> bool:
    is_dense = type(result) is torch.Tensor and result.layout == torch.strided and not result.is_nested
    return is_dense and not result.is_inference()  # which has no version
