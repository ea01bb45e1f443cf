"""Finds out whether a model is written for one batch alone, as with `x.view(1, 512)`."""

from __future__ import annotations

from typing import Any, Sequence

import torch

from ..._ir.structure import Structure
from ..inputs import fresh_values
from ..rehearsal.runs import Rehearsal, Run, isolated


def why_batch_is_fixed(model: Any, structure: Structure, samples: Sequence[torch.Tensor], greatest: int) -> str | None:
    """Eager's error at another batch, if it takes the samples' shapes and none of the other batches that are tried."""
    rehearsal = Rehearsal(model, structure)

    def failure(shapes: Sequence[Sequence[int]]) -> str | None:
        return rehearsal.failure(Run("another batch", fresh_values(samples, shapes), {}))

    own = [tuple(sample.shape) for sample in samples]
    multiples = {shape[0] * times for shape in own if shape for times in (1, 2)}
    batches = sorted(batch for batch in {1, 2, greatest, *multiples} if batch <= greatest)
    others = [[(batch, *shape[1:]) if shape else () for shape in own] for batch in batches]
    reasons = []
    with isolated():
        for shapes in others:
            if shapes != own:
                reasons.append(failure(shapes))
                if reasons[-1] is None:
                    return None
        return reasons[0] if reasons and failure(own) is None else None
