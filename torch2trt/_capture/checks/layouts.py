"""Finds out whether a model that asks how a tensor lies in memory gives other results for other answers."""

from __future__ import annotations

from typing import Iterator

import torch

from ..._base.errors import Problem
from ..rehearsal.runs import Rehearsal, Run
from .replay import agree

_ADVICE = "An engine takes only the values of its inputs. Convert on dense samples: x.contiguous().clone()."


def dependence_on_layout(rehearsal: Rehearsal, run: Run) -> Problem | None:
    """Libraries ask so as to choose a kernel, so the question alone is no fault. `run` has varied inputs."""
    if not run.layout_answers and not run.sharing.matters:
        return None
    for inputs in _other_layouts(run.inputs):
        dense, other = (Run(run.label, inputs, run.lengths, copy=copy) for copy in (_dense, _alike))
        if rehearsal.failure(dense) or rehearsal.failure(other):  # as with `view`
            continue
        # On a GPU each layout has kernels of its own, which may round to TF32.
        are_alike = (agree(got, want, want.is_cuda) for got, want in zip(other.results, dense.results))
        if dense.structure != other.structure or not all(are_alike):
            answers = [
                *zip(dense.layout_answers, other.layout_answers),
                *zip(dense.sharing.answers, other.sharing.answers),
            ]
            if asked := next((first for first, second in answers if first != second), None):
                what = f"The result depends on how an input lies in memory, through {asked[0]}."
                return Problem(what, asked[1], _ADVICE)
    return None


def _other_layouts(inputs: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Of all the inputs, and of each alone."""
    groups = [range(len(inputs)), *([number] for number in range(len(inputs)) if len(inputs) > 1)]
    for lay_out in (_with_gaps, _channels_last, _reversed_axes, _shifted, _expanded):
        for group in groups:
            yield [lay_out(x) if number in group and x.ndim and x.numel() else x for number, x in enumerate(inputs)]


def _with_gaps(x: torch.Tensor) -> torch.Tensor:
    return torch.stack([x, x], -1)[..., 1]


def _channels_last(x: torch.Tensor) -> torch.Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.ndim > 2 else x


def _reversed_axes(x: torch.Tensor) -> torch.Tensor:
    axes = list(reversed(range(x.ndim)))
    return x.permute(axes).contiguous().permute(axes)


def _shifted(x: torch.Tensor) -> torch.Tensor:
    return torch.stack([x, x])[1]


def _expanded(x: torch.Tensor) -> torch.Tensor:
    return x[:1].expand_as(x)


def _dense(x: torch.Tensor) -> torch.Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _alike(x: torch.Tensor) -> torch.Tensor:
    """`clone` would close the gaps."""
    whole = x.as_strided([x.untyped_storage().nbytes() // x.element_size()], [1], 0)
    return whole.clone().as_strided(x.shape, x.stride(), x.storage_offset())
