"""Finds out whether a model asks about the objects that it is given, as in `a is b`. A trace has one answer only."""

from __future__ import annotations

import functools
from itertools import zip_longest
from typing import Callable, Iterator, Mapping, Sequence

import torch

from ..._ir.limits import peak
from ..._ir.ports import Input
from ..rehearsal.runs import Rehearsal, Run
from .replay import agree


def dependence_on_identity(rehearsal: Rehearsal, run: Run, ports: Mapping[int, Input]) -> str:
    """Where the result differs if several of these inputs are one tensor. Libraries ask too, to save work."""
    for inputs in _shared(run.inputs, ports):
        if where := _difference(rehearsal, run, inputs, functools.lru_cache(maxsize=None)(torch.clone)):
            return f"The result depends on whether inputs are the same tensor {where}"
    return ""


def dependence_on_autograd(rehearsal: Rehearsal, run: Run) -> str:
    """Likewise, if the inputs require gradients."""
    if not any("requires_grad" in code.co_names for code in rehearsal.sandbox.code_run()):
        return ""
    where = _difference(rehearsal, run, run.inputs, lambda x: x.clone().requires_grad_(x.is_floating_point()))
    return where and f"The result depends on that {where}"


def _shared(inputs: Sequence[torch.Tensor], ports: Mapping[int, Input]) -> Iterator[list[torch.Tensor]]:
    """With one input in all the places that take it. The least goes first, since integers may be indices."""
    tried: list[set[int]] = []
    for x in sorted((inputs[number] for number in ports), key=peak):
        places = {number for number, port in ports.items() if port.dtype == x.dtype and port.accepts(x.shape)}
        if len(places) > 1 and places not in tried:
            tried.append(places)
            yield [x if number in places else own for number, own in enumerate(inputs)]


def _difference(
    rehearsal: Rehearsal, like: Run, inputs: list[torch.Tensor], copy: Callable[[torch.Tensor], torch.Tensor]
) -> str:
    usual, other = (Run(like.label, inputs, like.lengths, copy=how) for how in (torch.clone, copy))
    if rehearsal.failure(usual) or rehearsal.failure(other):
        return ""
    if usual.structure == other.structure and all(map(agree, other.results, usual.results)):
        return ""
    detour = next((step or own for step, own in zip_longest(other.steps, usual.steps) if step != own), None)
    return detour[1].with_source() if detour else "in the model."
