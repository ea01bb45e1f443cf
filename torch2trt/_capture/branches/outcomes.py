"""What becomes of a call from some question on, and how the outcomes of its two answers are joined."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Sequence

import torch

from ..._base.errors import Location, Problem
from ..._ir.graph import Value
from ..._ir.ops import ASSERTED
from ..tracing import CaptureStopped
from ..tracing.tracer import Tracer
from .choice import Choice
from .pool import Pool

_SAME_RESULTS = (
    "An engine computes both sides of a branch, and keeps one. Return the same nesting, dtypes and numbers of axes on\n"
    "both, such as a tensor with no rows in the place of None. Or move the branch out of the converted module."
)


@dataclass(frozen=True)
class Fork:
    """A question, in the pool's terms."""

    condition: Value  # true for the usual answer
    location: Location
    is_shortcut: bool


@dataclass(frozen=True)
class Outcome:
    tracer: Tracer  # of one of its paths
    results: Sequence[Value] = ()  # and then the last value of every input
    checks: Sequence[Value] = ()  # each fails the call if it is needed and false

    @property
    def raises(self) -> bool:
        return not self.results


def joined(pool: Pool, fork: Fork, usual: Outcome, other: Outcome) -> Outcome:
    if usual.raises or other.raises:
        return usual if usual.raises and other.raises else _checked(pool, fork, usual, other)
    _refuse_unlike(fork, usual, other)
    choice = Choice(pool, fork.condition, fork.location)
    results = list(map(choice.between, usual.results, other.results))
    passed = pool.scalar(True, torch.bool, Location())
    unpaired = [check for check in other.checks if check not in usual.checks]

    def partner(check: Value) -> Value:
        if check in other.checks:
            return check
        found = (one for one in unpaired if pool.makers[one].location == pool.makers[check].location)
        return unpaired.pop(unpaired.index(one)) if (one := next(found, None)) else passed

    checks = [choice.between(check, partner(check)) for check in usual.checks]
    return Outcome(usual.tracer, results, [*checks, *(choice.between(passed, check) for check in unpaired)])


def _refuse_unlike(fork: Fork, usual: Outcome, other: Outcome) -> None:
    what = ""
    if usual.tracer.output_structure != other.tracer.output_structure:
        what = "results that are nested differently, or that hold different Python values"
    for a, b in zip(usual.results, other.results):
        if not what and (a.dtype, len(a.shape), a.device) != (b.dtype, len(b.shape), b.device):
            what = f"{a} and {b}" if a.device == b.device else f"results on {a.device} and on {b.device}"
    if what:
        raise CaptureStopped(Problem(f"The two sides of this branch lead to {what}.", fork.location, _SAME_RESULTS))


def _checked(pool: Pool, fork: Fork, usual: Outcome, other: Outcome) -> Outcome:
    holds, (failed, kept) = fork.condition, (usual, other) if usual.raises else (other, usual)
    if usual.raises:
        holds = pool.call(torch.ops.aten.logical_not.default, [holds], holds, fork.location)
    error = failed.tracer.raised
    message = "".join(f" ({line})" for line in str(error).strip().splitlines()[:1])
    reason = f"The model raises {type(error).__name__}{message} for these inputs, because of the test"
    return replace(kept, checks=[pool.call(ASSERTED, [holds, reason], holds, fork.location), *kept.checks])
