"""Judges each of one call's outputs against the oracle."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from typing import Sequence

import torch

from .._errors import dtype_name, tensor_text
from . import rows, ties
from .findings import differs
from .oracle import Oracle
from .report import Figures
from .subject import Subject

_MARGIN, _ENOUGH_FOR_A_SCALE = 3, 64
_EXACT_WHOLES = 2.0**23  # from here on, every float32 is a whole number


@dataclass(frozen=True)
class Judged:
    figures: Figures
    got: torch.Tensor
    want: torch.Tensor
    wrong: torch.Tensor | None = None  # where nothing explains the difference


def judge(subject: Subject, oracle: Oracle, results: Sequence[torch.Tensor]) -> list[Judged]:
    ports = subject.signature.outputs[: len(results)]
    groups: dict[int, dict[int, int]] = {}  # for each count, its outputs and their axes
    for number, (port, got, want) in enumerate(zip(ports, results, oracle.results)):
        if len(port.trims) == 1 and got.dtype == want.dtype and _alike_but_for(port.trims[0][0], got, want):
            groups.setdefault(port.trims[0][1], {})[number] = port.trims[0][0]
    judged: dict[int, Judged] = {}
    for axes in groups.values():
        if len({oracle.results[number].shape[axis] for number, axis in axes.items()}) == 1:
            judged.update(_by_rows(subject, oracle, results, axes))
    return [judged.get(number) or _by_place(subject, oracle, number, got) for number, got in enumerate(results)]


def _alike_but_for(axis: int, got: torch.Tensor, want: torch.Tensor) -> bool:
    return got.ndim == want.ndim and got.movedim(axis, 0).shape[1:] == want.movedim(axis, 0).shape[1:]


def _described(subject: Subject, oracle: Oracle, number: int) -> Figures:
    want, location = oracle.results[number], oracle.origins[number].location
    name, where = subject.signature.outputs[number].name, str(location) if location and location.file else ""
    return Figures(name, dtype_name(want.dtype), tuple(want.shape), where)


def _by_place(subject: Subject, oracle: Oracle, number: int, got: torch.Tensor) -> Judged:
    want, figures = oracle.results[number], _described(subject, oracle, number)
    if got.shape != want.shape or (got.dtype != want.dtype and not subject.is_foreign):
        problem = f"is {tensor_text(got.dtype, got.shape)}, where eager gives {tensor_text(want.dtype, want.shape)}"
        return Judged(replace(figures, problem=problem), got, want)
    is_other, tolerance = differs(got, want), 0.0
    is_broken = is_other & ~(got.isfinite() & want.isfinite())
    if want.is_floating_point():
        errors, tolerance = _errors(got, want), _least_tolerance(oracle, want)
        if (errors > tolerance).any():
            tolerance = _tolerance(oracle, number)
        is_huge = want.float().abs() >= _EXACT_WHOLES  # noise passes these over, and so does the tolerance
        is_other = is_broken | ((errors > tolerance) & ~(is_huge & (errors <= oracle.rounding.least * want.abs())))
        figures = _with_errors(figures, errors, tolerance, want)
    wrong = is_other & ~is_broken
    if wrong.any():
        wrong = _beyond_near_ties(oracle, number, got, wrong, tolerance)
    wrong |= is_broken
    counts = int((~want.isnan()).sum()), int(is_other.sum()), int((is_other & ~wrong).sum()), int(is_broken.sum())
    return Judged(figures.counted(*counts), got, want, wrong)


def _beyond_near_ties(
    oracle: Oracle, number: int, got: torch.Tensor, doubted: torch.Tensor, tolerance: float
) -> torch.Tensor:
    want, origin = oracle.results[number], oracle.origins[number]
    follows_a_choice, ranking = origin.follows_a_choice, origin.ranking
    if ranking and origin.sources:
        sources = origin.sources()
        if (ranking.indices.cpu().flatten()[sources] == want).all():  # a cast may have changed them
            least = 0.0 if oracle.rounding.precision == "float32" else oracle.rounding.least
            doubted = doubted & ~ties.ranked_alike(got, sources, ranking, oracle.spread(ranking.step), least)
            follows_a_choice = ranking.follows_a_choice
    if follows_a_choice and doubted.any():
        alternatives = (other[number] for other in oracle.alternatives())
        doubted = doubted & ~ties.witnessed(got, want, doubted, alternatives, tolerance)
    return doubted


def _by_rows(
    subject: Subject, oracle: Oracle, results: Sequence[torch.Tensor], axes: dict[int, int]
) -> dict[int, Judged]:
    def table(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return rows.table([tensors[number] for number in axes], list(axes.values()))

    def per_column(tolerances: dict[int, float]) -> torch.Tensor:
        widths = [rows.table([oracle.results[number]], [axis]).shape[1] for number, axis in axes.items()]
        columns = map(itertools.repeat, (tolerances.get(number, 0.0) for number in axes), widths)
        return torch.tensor(list(itertools.chain(*columns)), dtype=torch.float64, device="cpu")

    floats = [number for number in axes if oracle.results[number].is_floating_point()]
    tolerances = {number: _least_tolerance(oracle, oracle.results[number]) for number in floats}
    ours, theirs = table(results), table(oracle.results)
    pairing = rows.paired(ours, theirs, per_column(tolerances), ())
    if pairing.differing:
        tolerances = {number: _tolerance(oracle, number) for number in floats}
        if not len(theirs):  # there is nothing to measure on
            tolerances = {number: _MARGIN * _least_tolerance(oracle, results[number]) for number in floats}
        pairing = rows.paired(ours, theirs, per_column(tolerances), map(table, oracle.alternatives()))
    # A row with no partner is measured against the one in its place, if that is not to be explained away.
    places = torch.arange(len(ours), device="cpu")
    is_wrong = pairing.differing > pairing.near_ties
    partners = torch.where((pairing.partners < 0) & (places < len(theirs)) & is_wrong, places, pairing.partners)
    judged = {}
    for number, axis in axes.items():
        got, want, figures = results[number], oracle.results[number], _described(subject, oracle, number)
        if number in floats:
            pair = got.index_select(axis, places[partners >= 0]), want.index_select(axis, partners[partners >= 0])
            figures = _with_errors(figures, _errors(*pair), tolerances[number], want)
        broken = max(int((~got.isfinite()).sum() - (~want.isfinite()).sum()), 0) if is_wrong else 0
        count = max(len(ours), len(theirs), pairing.differing)
        figures = figures.counted(count, pairing.differing, pairing.near_ties, broken)
        judged[number] = Judged(replace(figures, unit="rows"), got, want)
    return judged


def _errors(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    """0 where either side is not finite. Those are counted apart."""
    return (got.double() - want.double()).abs().nan_to_num(0.0, 0.0)


def _with_errors(figures: Figures, errors: torch.Tensor, tolerance: float, want: torch.Tensor) -> Figures:
    largest, mean = (float(errors.max()), float(errors.mean())) if errors.numel() else (0.0, 0.0)
    return replace(figures, max_error=largest, mean_error=mean, tolerance=tolerance, magnitude=_magnitude(want))


def _magnitude(want: torch.Tensor) -> float:
    """Whole numbers among others are left out, so that a mask's -1e9 does not excuse everything beside it."""
    sizes = want.float().abs().nan_to_num(0.0, 0.0).flatten()
    fractional = sizes[sizes != sizes.round()]
    return float((fractional if len(fractional) else sizes).max()) if len(sizes) else 0.0


def _least_tolerance(oracle: Oracle, want: torch.Tensor) -> float:
    share = max(oracle.rounding.least, 2 * torch.finfo(want.dtype).eps)
    is_whole = bool((want.float() == want.float().round()).all())
    return min(share * _magnitude(want), 0.25 if is_whole else math.inf)


def _tolerance(oracle: Oracle, number: int) -> float:
    want, measured = oracle.results[number], _MARGIN * oracle.drift(number)
    if oracle.rounding.precision != "float32" and want.numel() >= _ENOUGH_FOR_A_SCALE:
        measured = min(measured, _magnitude(want) / 2)  # beyond this the precision is too coarse for the model
    return max(_least_tolerance(oracle, want), measured)
