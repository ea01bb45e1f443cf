"""Runs an engine that has several shape profiles."""

from __future__ import annotations

import functools
from typing import Any, Sequence

import torch

from .._ir.signature import Signature
from .executor import Executor


class ProfilesExecutor(Executor):
    """It serves the first profile itself. Each other has a context of its own.

    Switching one context would update its layers' resources each time, and lose its CUDA graphs.
    """

    def __init__(self, engine: Any, signature: Signature, device: torch.device) -> None:
        super().__init__(engine, signature, device)
        others = range(1, signature.profile_count)
        self._others = [Executor(self.engine, signature, device, profile=number) for number in others]
        self._profile_for = functools.lru_cache(maxsize=64)(signature.profile_for)

    def serving(self, arguments: Sequence[Any]) -> Executor:
        number = self._profile_for(tuple([x.shape for x in self.signature.flatten(arguments)]))
        return self._others[number - 1] if number else self  # which refuses shapes that are in none

    def replayed(self, arguments: Sequence[Any]) -> Any:
        return Executor.replayed(self.serving(arguments), arguments)

    def __call__(self, arguments: Sequence[Any], cuda_graphs: bool | None, check_int64: bool = True) -> Any:
        return Executor.__call__(self.serving(arguments), arguments, cuda_graphs, check_int64)
