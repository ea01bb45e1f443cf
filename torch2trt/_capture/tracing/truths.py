"""Makes a question of each truth that is read from a tensor, also by one of torch's own functions."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch

from ..._base.errors import Location
from ..._ir.custom_calls import CustomCall
from .path import Path
from .recorder import Recorder
from .symbols import Symbols

aten = torch.ops.aten
_COMPARISONS: dict[Any, Any] = {aten.equal.default: torch.eq, aten.allclose.default: torch.isclose}


class TruthRecorder(Recorder):
    def __init__(
        self, symbols: Symbols, locate: Callable[[], Location], calls: Sequence[CustomCall], path: Path | None
    ) -> None:
        """Without a path, a branch on values stops the trace."""
        super().__init__(symbols, locate, calls)
        self._path = path

    def _dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        is_truth = op in _COMPARISONS or (op is aten._local_scalar_dense.default and args[0].dtype == torch.bool)
        if not (is_truth and self._path):
            return super()._dispatch(op, args, kwargs)
        return self._path.truth_of(self._test(op, args, kwargs))

    def _test(self, op: Any, args: Any, kwargs: Any) -> Any:
        """A tensor of its own, which no later write can change, unless the truth is known."""
        if self._are_known(args):
            return self.read_values(op, args, kwargs)
        with self._symbols.as_the_models():
            if op is aten.equal.default and (args[0].ndim != args[1].ndim or args[0].shape != args[1].shape):
                return False
        with self:
            return _COMPARISONS[op](*args, **kwargs).all() if op in _COMPARISONS else args[0].reshape(()).clone()
