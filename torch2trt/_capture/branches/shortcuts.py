"""Shortcuts for "nothing found" that have nothing to do with each other, as those of the images in a batch.

Their combinations are too many to trace. So each is taken alone, and then the first two together, the first three,
and so on, which shows a model that counts them.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Callable, Sequence

import torch

from ..._base.errors import Location
from .choice import Choice
from .outcomes import Fork, Outcome, refuse_unlike
from .pool import Pool

Follow = Callable[[Sequence[int]], "tuple[Outcome, list[Fork]]"]  # the path with these of the forks flipped


def with_separate_shortcuts(pool: Pool, follow: Follow) -> Outcome | None:
    """None unless each shortcut only puts constants in the place of some results, whatever the others do."""
    usual, forks = follow([])
    changes: dict[Fork, dict[int, object]] = {}
    outcome = usual
    for place, fork in reversed(list(enumerate(forks))):
        other, asked = follow([place])
        if other.raises or not set(asked) <= set(forks) or not set(other.checks) <= set(usual.checks):
            return None
        refuse_unlike(fork, usual, other)
        own = changes[fork] = {n: y for n, y in enumerate(other.results) if y is not usual.results[n]}
        skipped = {n for later in forks if later not in asked for n in changes[later]}
        if not pool.varying.isdisjoint(own.values()) or not skipped <= own.keys():
            return None
        choice, passed = Choice(pool, fork.condition, fork.location), pool.scalar(True, torch.bool, Location())
        results = [choice.between(y, other.results[n]) if n in own else y for n, y in enumerate(outcome.results)]
        pairs = zip(outcome.checks, usual.checks)
        checks = [check if first in other.checks else choice.between(check, passed) for check, first in pairs]
        outcome = replace(outcome, results=results, checks=checks)
    for count in range(2, len(forks) + 1):
        other, asked = follow(range(count))
        if other.raises or not set(asked) <= set(forks) or not set(other.checks) <= set(usual.checks):
            return None
        expected: dict[int, object] = dict(enumerate(usual.results))
        for fork in reversed(asked[:count]):
            expected.update(changes[fork])
        is_as_expected = list(other.results) == list(expected.values())
        if not is_as_expected or other.tracer.output_structure != usual.tracer.output_structure:
            return None
        if len(asked) <= count:
            break
    return outcome
