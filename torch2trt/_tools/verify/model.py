"""Calls the user's model in eager, and leaves it as it was."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any, Iterator, Sequence

import torch
from torch import nn

from ..._capture.hidden_state.search import dependence_on_history
from ..._capture.isolation.sandbox import Sandbox
from ..._capture.locations import Locator, call_model
from ..._capture.saved_programs import SavedPrograms
from ..._numerics.eager import Eager, Given, IndexGuard, Misnested
from ..._numerics.full_float32 import full_float32
from ..._numerics.oracle import Oracle
from ..._numerics.rounding import Rounding
from .subject import Call, Subject, called


class Model:
    def __init__(self, model: Any) -> None:
        is_module = isinstance(model, nn.Module)
        for name, module in model.named_modules() if is_module else ():
            drops = isinstance(module, nn.modules.dropout._DropoutNd) and module.p > 0
            learns = isinstance(module, nn.modules.batchnorm._BatchNorm) and module.track_running_stats
            if module.training and (drops or learns):
                raise ValueError(f"{name or type(module).__name__} is in training mode. Call model.eval() first.")
        self.function, self._sandbox, self._is_stateless = model, Sandbox(model, SavedPrograms().followed), False
        self.weight = next(iter([*model.parameters(), *model.buffers()]), None) if is_module else None

    def oracle(self, subject: Subject, call: Call, device: torch.device, rounding: Rounding) -> Oracle:
        """`device` is for a model that has no weights."""
        device = device if self.weight is None else self.weight.device

        @contextlib.contextmanager
        def running(mode: Any, given: Given) -> Iterator[list[torch.Tensor]]:
            torch.clear_autocast_cache()  # or a second run would skip the first's casts
            inputs = [given(x.detach().to(device, copy=True)) for x in call.tensors]
            with self._sandbox.eager():
                with full_float32(), IndexGuard(), mode:  # type: ignore[no-untyped-call]
                    result = self._called(call, inputs)
                try:
                    tensors = subject.arranged(result, inputs)
                except ValueError as error:
                    raise Misnested(error) from error
                yield tensors

        oracle = Oracle(Eager(running, Locator(self.function).here), rounding)
        if not self._is_stateless and not oracle.problem:
            inputs = [x.detach().to(device) for x in call.tensors]
            if problem := dependence_on_history(self._sandbox, partial(self._called, call), inputs):
                oracle.problem = f"{problem.what} It is used {problem.location.with_source()}"
            self._is_stateless = not problem
        return oracle

    def _called(self, call: Call, inputs: Sequence[torch.Tensor]) -> Any:
        return call_model(called, [self.function, call.structure.unflatten(inputs), call.keywords])
