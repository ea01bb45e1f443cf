"""Finds out whether a model asks about the objects that it is given, as in `a is b`. A trace has one answer only.

Libraries ask so as to save work, so eager is run with the other answer. Where no run settles the matter,
having the question in the model's own code is enough.
"""

from __future__ import annotations

import functools
from itertools import combinations, zip_longest
from typing import Callable, Collection, Iterator, Mapping, Sequence

import torch

from ..._base.errors import Location
from ..._ir.limits import peak
from ..._ir.ports import Input
from ..isolation.identity_tests import line_comparing_variables
from ..rehearsal.runs import Rehearsal, Run
from .replay import agree

_FEW = 4  # inputs, of which each choice is tried


def dependence_on_identity(rehearsal: Rehearsal, run: Run, ports: Mapping[int, Input], has_branches: bool) -> str:
    """Where the result may differ if several of these inputs are one tensor."""
    untried = {pair for pair in combinations(ports, 2) if _may_be_one(*(ports[number] for number in pair))}
    if not untried:
        return ""
    for x, places in _shared(run.inputs, ports):
        inputs = [x if number in places else own.clone() for number, own in enumerate(run.inputs)]
        where = _difference(rehearsal, run, inputs, functools.lru_cache(maxsize=None)(torch.clone))
        if where:
            return f"The result depends on whether inputs are the same tensor {where}"
        untried.difference_update(() if where is None else combinations(places, 2))
    for code in rehearsal.sandbox.code_run() if untried or has_branches else ():
        if line := line_comparing_variables(code):
            return f"The result may depend on that {Location(code.co_filename, line).with_source()}"
    return ""


def dependence_on_autograd(rehearsal: Rehearsal, run: Run, has_branches: bool) -> str:
    """Likewise, if inputs require gradients."""
    asking = [code for code in rehearsal.sandbox.code_run() if "requires_grad" in (*code.co_names, *code.co_consts)]
    if asking and has_branches:
        return (
            f"The result may depend on that {Location(asking[0].co_filename, asking[0].co_firstlineno).with_source()}"
        )
    floats = [id(x) for x in run.inputs if x.is_floating_point()]
    for chosen in _choices(floats, 1) if asking else ():
        if where := _difference(rehearsal, run, run.inputs, functools.partial(_requiring, chosen)):
            return f"The result depends on that {where}"
    return ""


def _requiring(chosen: Collection[int], x: torch.Tensor) -> torch.Tensor:
    return x.clone().requires_grad_(id(x) in chosen)


def _may_be_one(a: Input, b: Input) -> bool:
    ranges = zip(a.min_shape, b.min_shape, a.max_shape, b.max_shape)
    is_alike = (a.dtype, len(a.min_shape)) == (b.dtype, len(b.min_shape))
    return is_alike and all(max(lengths[:2]) <= min(lengths[2:]) for lengths in ranges)


def _choices(numbers: Sequence[int], count: int) -> list[tuple[int, ...]]:
    """All together, and if they are few, each `count` of them."""
    parts = combinations(numbers, count) if count < len(numbers) <= _FEW else ()
    return [tuple(numbers), *parts] if len(numbers) >= count else []


def _shared(inputs: Sequence[torch.Tensor], ports: Mapping[int, Input]) -> Iterator[tuple[torch.Tensor, Sequence[int]]]:
    """An input, and places that take it. The least goes first, since integers may be indices."""
    tried: set[tuple[int, ...]] = set()
    for x in sorted((inputs[number] for number in ports), key=peak):
        takers = [number for number, port in ports.items() if port.dtype == x.dtype and port.accepts(x.shape)]
        yield from ((x, places) for places in _choices(takers, 2) if places not in tried)
        tried.update(_choices(takers, 2))


def _difference(
    rehearsal: Rehearsal, like: Run, inputs: list[torch.Tensor], copy: Callable[[torch.Tensor], torch.Tensor]
) -> str | None:
    """None if that is not known: eager does not take these inputs, or agrees on them by other steps."""
    usual, other = (Run(like.label, inputs, like.lengths, copy=how) for how in (torch.clone, copy))
    if rehearsal.failure(usual) or rehearsal.failure(other):
        return None
    if usual.structure == other.structure and all(map(agree, other.results, usual.results)):
        return "" if other.steps == usual.steps else None
    detour = next((step or own for step, own in zip_longest(other.steps, usual.steps) if step != own), None)
    return detour[1].with_source() if detour else "in the model."
