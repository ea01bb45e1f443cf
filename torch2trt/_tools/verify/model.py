"""Calls the user's model in eager, and leaves it as it was."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import Any, Iterator, Sequence

import torch
from torch import nn

from ..._capture import state_of
from ..._capture.hidden_state.search import dependence_on_history
from ..._capture.isolation.indices import IndexGuard
from ..._capture.isolation.sandbox import Sandbox
from ..._capture.locations import Locator, call_model
from ..._capture.saved_programs import SavedPrograms
from ..._capture.state.slots import Carrier
from ..._ir.structure import Structure
from ..._numerics.eager import Eager, Given, Misnested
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
            if (drops or learns) and module.training:  # a frozen script has no mode
                raise ValueError(f"{name or type(module).__name__} is in training mode. Call model.eval() first.")
        self.function, self._sandbox, self._is_stateless = model, Sandbox(model, SavedPrograms().followed), False
        self.weight = next(iter([*model.parameters(), *model.buffers()]), None) if is_module else None
        self._carrier = Carrier()

    def oracle(self, subject: Subject, call: Call, device: torch.device, rounding: Rounding) -> Oracle:
        """`device` is for a model that has no weights."""
        device = device if self.weight is None else self.weight.device
        other_state = self._find_state(subject, call, device) if call.state and not self._carrier.slots else ""

        @contextlib.contextmanager
        def running(mode: Any, given: Given) -> Iterator[list[torch.Tensor]]:
            torch.clear_autocast_cache()  # or a second run would skip the first's casts
            inputs = [given(x.detach().to(device, copy=True)) for x in (*call.tensors, *call.state)]
            if call.state and not self._carrier.slots:
                raise Misnested(other_state)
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
            inputs = [x.detach().to(device) for x in (*call.tensors, *call.state)]
            if problem := dependence_on_history(self._sandbox, partial(self._called, call), inputs):
                oracle.problem = f"{problem.what} It is used {problem.location.with_source()}"
            self._is_stateless = not problem
        return oracle

    def _called(self, call: Call, inputs: Sequence[torch.Tensor]) -> Any:
        def run(own: Sequence[torch.Tensor]) -> Any:
            return call_model(called, [self.function, call.structure.unflatten(own), call.keywords])

        return self._carrier.call(run, inputs)

    def _find_state(self, subject: Subject, call: Call, device: torch.device) -> str:
        """Says how the model's differs from the engine's, if it does."""
        signature, structure = subject.signature, call.structure
        structure = Structure(["dict", structure.tree[1], signature.parameters]) if call.keywords else structure
        slots = {slot.name: slot for slot in state_of(self.function, structure, [x.to(device) for x in call.tensors])}
        if {name: slot.port for name, slot in slots.items()} == signature.state_inputs:
            self._carrier = Carrier([slots[name] for name in signature.state])
            return ""
        kept = {name: str(port) for name, port in signature.state_inputs.items()}
        found = {
            name: str(slot.port) for name, slot in slots.items()
        } or "none. If it starts as None, call it once first"
        return f"The engine has the state {kept}, and the model {found}."
