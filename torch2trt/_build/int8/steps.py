"""Calibration data for a model with state: the items are consecutive calls, each with the state that it meets."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Iterator

import torch

from ..._capture import Capture, run_graph
from ..._capture.isolation.indices import IndexGuard
from ..._ir.ports import axis_lengths
from ..._numerics.eager import unless_eager_rejects
from .batches import Batches

_LEAST_STEPS = 8  # one sample alone would show only the first state, which is often all zeros


@dataclass(frozen=True)
class Steps(Batches):
    """`ports` end with the state's. Where eager rejects a call, as when a cache is full, the state starts afresh."""

    captured: Capture

    def __len__(self) -> int:
        return max(len(self._calls), _LEAST_STEPS)

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        initial = state = self.captured.runs[0].inputs[len(self._calls.ports) :]
        for number in range(len(self)):
            call = self._calls[number % len(self._calls)]
            if (after := self._state_after([*call, *state])) is None:
                state, after = initial, self._state_after([*call, *initial])
            yield [*call, *state]
            state = after or initial

    def __getitem__(self, number: int) -> list[torch.Tensor]:
        return next(batch for place, batch in enumerate(self) if place == number)

    @cached_property
    def _calls(self) -> Batches:
        return Batches(self.dataset, self.ports[: -len(self.captured.state)], self.device)

    def _state_after(self, inputs: list[torch.Tensor]) -> list[torch.Tensor] | None:
        captured, lengths = self.captured, axis_lengths(self.ports, [x.shape for x in inputs])
        with unless_eager_rejects(), IndexGuard():  # type: ignore[no-untyped-call]
            outputs = run_graph(captured.graph, inputs, {**captured.runs[0].lengths, **lengths}, captured.custom_calls)
            return [y.contiguous() for y in outputs[-len(captured.state) :]]
        return None
