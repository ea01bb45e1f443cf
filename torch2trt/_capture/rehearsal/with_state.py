"""A rehearsal whose runs have the model's state as their last inputs, so that none depends on another."""

from __future__ import annotations

from typing import Any, Sequence

import torch

from ..._ir.ports import Input
from ..._ir.structure import Structure
from ..patching import patched
from ..state.ledger import Ledger
from ..state.slots import Carrier, Slot
from .runs import Rehearsal, Run


class RehearsalWithState(Rehearsal):
    def __init__(self, model: Any, structure: Structure, state: Sequence[Slot]) -> None:
        super().__init__(model, structure)
        self.carrier, self.ledger = Carrier(state), Ledger(state)

    def call(self, inputs: list[torch.Tensor]) -> Any:
        return self.carrier.call(super().call, inputs)

    def rehearse(self, samples: Sequence[torch.Tensor], inputs: Sequence[Input]) -> list[Run]:
        """One more run meets the state that the sample leaves."""
        first, second, *others = runs = super().rehearse(samples, inputs)
        if not self.carrier.slots:
            return runs
        count = len(samples) - len(self.carrier.slots)
        values = [*second.inputs[:count], *first.inputs_after[count:]]
        following = Run("the call after the sample's", values, {**first.lengths})
        self.perform(following)
        self._hold_to_the_model_itself([first, following], count)
        return [first, second, following, *others]

    def _hold_to_the_model_itself(self, steps: Sequence[Run], count: int) -> None:
        """They get the results of a model that keeps its own state, since it might tell that from our copies."""
        own = [Run(step.label, step.inputs[:count], step.lengths, is_sample=step.is_sample) for step in steps]
        with patched([(self, "carrier", Carrier())]):
            self.perform(*own)
        for step, true in zip(steps, own):
            step.structure, step.results = true.structure, true.results
