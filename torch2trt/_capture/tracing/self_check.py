"""Asks this torch, once, whether its private parts behave as capture needs.

A private name that is gone raises where it is used. One that has moved or changed its meaning may not, and a trace
would then be wrong in silence. So each such reliance is tried here on a few fake tensors.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Callable

import torch

from ..._base.errors import ConversionError, Location
from ..._ir.graph import Value
from ..._ir.sizes import Size, evaluate
from .recorder import CaptureStopped, Recorder
from .symbols import Symbols

_AXIS, _LENGTHS = "rows", range(1, 10)
_FORMULAS: tuple[Callable[[Any], Any], ...] = (
    lambda n: torch.sym_min(n, 5),
    lambda n: torch.sym_max(n, 5),
    lambda n: (2 * n - 7) // 4,
    lambda n: (n - 5) % 3,
    lambda n: math.floor(n / 49 * 49),
    lambda n: math.floor(n * 0.7 * 10),
)
_QUESTIONS: tuple[Callable[[Any], Any], ...] = (
    int,
    lambda n: bool(n == 1),
    lambda n: bool(n > 4),
    lambda n: bool(n % 2 == 0),
)


class _Trial:
    """A trace of one input with a dynamic length."""

    def __init__(self) -> None:
        self.symbols = Symbols(Location)
        self.recorder = Recorder(self.symbols, Location)
        length = self.symbols.new_axis(_AXIS, _LENGTHS[0], _LENGTHS[-1], _LENGTHS[-1])
        self.x = self.recorder.stand_in(Value((length,), torch.float32, torch.device("cpu")))

    def values(self, size: Any) -> list[Any]:
        return [evaluate(size, {_AXIS: length}) for length in _LENGTHS]


def _computes_sizes(trial: _Trial) -> bool:
    sizes = [trial.symbols.size(formula(trial.x.shape[0])) for formula in _FORMULAS]
    wanted = [list(map(formula, _LENGTHS)) for formula in _FORMULAS]
    return list(map(trial.values, sizes)) == wanted and not trial.symbols.guards


def _shows_questions(trial: _Trial) -> bool:
    """The first question would tell a torch that learns from answers all the others."""
    for question in _QUESTIONS:
        with trial.symbols.questions_set_aside() as guards:
            answer = question(trial.x.shape[0])
        same_answer = [question(length) == answer for length in _LENGTHS]
        if [trial.values(guard.test) for guard in guards.values()] != [same_answer]:
            return False
    return True


def _cuts_counts_short(trial: _Trial) -> bool:
    length = trial.symbols.size(trial.x[trial.x > 0][:5].shape[0])
    (count,) = trial.symbols.counts
    return isinstance(length, Size) and [evaluate(length, {count: n}) for n in (0, 2, 5, 9)] == [0, 2, 5, 5]


def _tells_views_from_copies(trial: _Trial) -> bool:
    trial.recorder.graph.inputs = [trial.recorder.value_of(trial.x)]
    trial.x.clone().neg_()
    after_a_copy = trial.recorder.written_inputs
    trial.x[None].neg_()
    return (after_a_copy, trial.recorder.written_inputs) == ([], [0])


def _stops_at_values(trial: _Trial) -> bool:
    try:
        bool(trial.x.sum())
    except CaptureStopped:
        return True
    return False


def _withholds_addresses(trial: _Trial) -> bool:
    try:
        trial.x.data_ptr()
    except RuntimeError:
        return True
    # Older ones cannot, and an extension that reads a fake tensor crashes. JetPack's 2.5.0a0 counts as 2.5.
    return tuple(map(int, torch.__version__.split(".")[:2])) < (2, 5)


_NEEDS = {
    "keep min, max and arithmetic of a dynamic size as Python computes them": _computes_sizes,
    "show each question about a dynamic size": _shows_questions,
    "give x[mask][:5] the lesser of 5 and the mask's count": _cuts_counts_short,
    "tell a view from a copy": _tells_views_from_copies,
    "show where Python reads a tensor's value": _stops_at_values,
    "refuse the address of a fake tensor": _withholds_addresses,
}


@functools.lru_cache(maxsize=None)
def check_torch() -> None:
    for need, is_met in _NEEDS.items():
        try:
            trial = _Trial()
            with torch.no_grad(), trial.recorder.recording():
                passes = is_met(trial)
        except (Exception, CaptureStopped) as error:
            raise _unfit(need) from error
        if not passes:
            raise _unfit(need)


def _unfit(need: str) -> ConversionError:
    return ConversionError(
        f"torch {torch.__version__} does not {need} while it traces, so a converted model could be wrong.\n"
        "Convert with a version from 2.1 to 2.14, or update torch2trt. Saved engines still load and run."
    )
