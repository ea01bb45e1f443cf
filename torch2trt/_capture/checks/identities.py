"""Finds out whether a model asks about the objects that it is given, as in `a is b`. A trace has one answer only.

Libraries ask so as to save work, so eager is run with the other answer. Where no run settles the matter,
having the question in the model's own code is enough.
"""

from __future__ import annotations

import functools
from collections import Counter
from itertools import combinations
from types import CodeType
from typing import Callable, Collection, Hashable, Iterator, Mapping, Sequence

import torch

from ..._base.errors import Location
from ..._ir.limits import peak
from ..._ir.ports import Input
from ..isolation.identity_tests import line_comparing_variables
from ..rehearsal.runs import Rehearsal, Run
from .replay import agree, first_detour

_FEW = 4  # inputs, of which each choice is tried


def dependence_on_identity(rehearsal: Rehearsal, run: Run, ports: Mapping[int, Input], has_branches: bool) -> str:
    """Where the result may differ if several of these inputs are one tensor."""
    is_settled = not has_branches and not _may_meet_at_other_shapes(ports.values())
    for inputs in _shared(run.inputs, list(ports)):
        if where := _difference(rehearsal, run, inputs, functools.lru_cache(maxsize=None)(torch.clone)):
            return f"The result depends on whether inputs are the same tensor {where}"
        is_settled &= where is not None
    for code in () if is_settled or len(ports) < 2 else rehearsal.sandbox.code_run():
        if line := line_comparing_variables(code):
            return _suspicion(code, line)
    return ""


def dependence_on_autograd(rehearsal: Rehearsal, run: Run, has_branches: bool) -> str:
    """Likewise, if inputs require gradients."""
    asking = [code for code in rehearsal.sandbox.code_run() if "requires_grad" in (*code.co_names, *code.co_consts)]
    if asking and has_branches:
        return _suspicion(asking[0], asking[0].co_firstlineno)
    floats = [id(x) for x in run.inputs if x.is_floating_point()]
    for chosen in _choices(floats, 1) if asking else ():
        if where := _difference(rehearsal, run, run.inputs, functools.partial(_requiring, chosen)):
            return f"The result depends on that {where}"
    return ""


def _suspicion(code: CodeType, line: int) -> str:
    return f"The result may depend on that {Location(code.co_filename, line).with_source()}"


def _requiring(chosen: Collection[int], x: torch.Tensor) -> torch.Tensor:
    return x.clone().requires_grad_(id(x) in chosen)


def _may_meet_at_other_shapes(ports: Collection[Input]) -> bool:
    ranges = {(port.dtype, port.min_shape, port.max_shape) for port in ports}
    kinds = Counter((dtype, len(least)) for dtype, least, _ in ranges)
    return any(least != most and kinds[dtype, len(least)] > 1 for dtype, least, most in ranges)


def _choices(numbers: Sequence[int], count: int) -> list[Collection[int]]:
    """All together, and if they are few, each `count` of them."""
    return [set(numbers), *(combinations(numbers, count) if count < len(numbers) <= _FEW else ())]


def _shared(inputs: Sequence[torch.Tensor], numbers: Sequence[int]) -> Iterator[list[torch.Tensor]]:
    """With one tensor for chosen inputs of the same dtype and shape. It is the least, since integers may be indices."""
    for chosen in _choices(numbers, 2):
        least: dict[Hashable, torch.Tensor] = {}
        ordered = sorted(chosen, key=lambda number: peak(inputs[number]))
        shared = {n: least.setdefault((inputs[n].dtype, inputs[n].shape), inputs[n]) for n in ordered}
        if len(least) < len(shared):
            yield [shared.get(number, x) for number, x in enumerate(inputs)]


def _difference(
    rehearsal: Rehearsal, like: Run, inputs: list[torch.Tensor], copy: Callable[[torch.Tensor], torch.Tensor]
) -> str | None:
    """None if that is not known: eager does not take these inputs, or agrees on them by other steps."""
    usual, other = (Run(like.label, inputs, like.lengths, copy=how) for how in (torch.clone, copy))
    if rehearsal.failure(usual) or rehearsal.failure(other):
        return None
    if usual.structure == other.structure and all(map(agree, other.results, usual.results)):
        return "" if other.steps == usual.steps else None
    detour = first_detour(other, usual)
    return detour.with_source() if detour else "in the model."
