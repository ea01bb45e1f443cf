"""The one comparer: judges each of a call's outputs against the oracle."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Any, Sequence

import numpy as np
import torch

from ..._base.errors import dtype_name
from ..._capture import Capture, Run
from ..._ir.dtypes import as_real
from ..._ir.graph import Value
from ..._ir.ports import Output
from ..decisions import Ranking
from ..eager import of_graph
from ..oracle import Oracle
from ..rounding import Rounding
from ..tolerances import Scales
from . import rows, ties
from .findings import Figures, Finding, other_form

_DRAWS_FOR_A_SHAPE, _ENOUGH_FOR_A_SHARE, _MANY_LABELS = 18, 256, 0.25


def compare_with_graph(
    captured: Capture, run: Run, names: Sequence[str], results: Sequence[torch.Tensor], rounding: Rounding
) -> list[Finding]:
    """`results` are the engine's for the run's inputs, with the new values of those that the model writes to."""
    graph = captured.graph
    counts: dict[Any, int] = {}

    def port(name: str, y: Value) -> Output:
        counted = [(axis, n) for axis, n in enumerate(y.shape) if captured.symbols.is_counted(n)]
        return Output(name, y.dtype, trims=[(axis, counts.setdefault(n, len(counts))) for axis, n in counted])

    oracle = Oracle(of_graph(captured, run), rounding)
    findings = compare(oracle, list(map(port, names, graph.outputs)), [y.cpu() for y in results])
    return [replace(finding, location=graph.location_of(y)) for finding, y in zip(findings, graph.outputs)]


def compare(
    oracle: Oracle, ports: Sequence[Output], results: Sequence[torch.Tensor], any_dtype: bool = False
) -> list[Finding]:
    """`results` are on the CPU. `any_dtype` is for an engine that does not record the model's."""
    results = list(map(as_real, results))
    groups: dict[int, dict[int, int]] = {}  # for each count, its outputs and their axes
    for number, (port, got, want) in enumerate(zip(ports, results, oracle.results)):
        if len(port.trims) == 1 and got.dtype == want.dtype and _alike_but_for(port.trims[0][0], got, want):
            groups.setdefault(port.trims[0][1], {})[number] = port.trims[0][0]
    findings: dict[int, Finding] = {}
    for axes in groups.values():
        if len({oracle.results[number].shape[axis] for number, axis in axes.items()}) == 1:
            findings.update(_by_rows(oracle, ports, results, axes))
    for number, (port, got, want) in enumerate(zip(ports, results, oracle.results)):
        figures = _described(oracle, port, number)
        if got.dtype != want.dtype and not any_dtype:
            findings[number] = _misshapen(figures, got, want)
        elif number not in findings:
            findings[number] = (_by_place if got.shape == want.shape else _by_shape)(oracle, number, figures, got)
    return [findings[number] for number in sorted(findings)]


def differs(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    return (got != want) & ~(got.isnan() & want.isnan())


def _alike_but_for(axis: int, got: torch.Tensor, want: torch.Tensor) -> bool:
    return got.ndim == want.ndim and got.movedim(axis, 0).shape[1:] == want.movedim(axis, 0).shape[1:]


def _described(oracle: Oracle, port: Output, number: int) -> Figures:
    want, location = oracle.results[number], oracle.lineages[number].location
    where = str(location) if location and location.file else ""
    return Figures(port.name, dtype_name(want.dtype), tuple(want.shape), where)


def _misshapen(figures: Figures, got: torch.Tensor, want: torch.Tensor) -> Finding:
    return Finding(replace(figures, problem=other_form(got, want)), got, want)


def _by_shape(oracle: Oracle, number: int, figures: Figures, got: torch.Tensor) -> Finding:
    """A near-tie may change several lengths at once, as in a matrix of overlaps. Then no value has its place."""
    want = oracle.results[number]
    if oracle.lineages[number].follows_a_choice and got.ndim == want.ndim:
        others = itertools.islice(oracle.alternatives(), _DRAWS_FOR_A_SHAPE)
        shapes = np.array([want.shape, *(other[number].shape for other in others if other[number].ndim == want.ndim)])
        if (np.abs(np.subtract(got.shape, want.shape)) <= 2 * np.ptp(shapes, axis=0)).all():
            return Finding(figures.counted(0, want.numel(), want.numel(), 0), got, want)
    return _misshapen(figures, got, want)


def _by_place(oracle: Oracle, number: int, figures: Figures, got: torch.Tensor) -> Finding:
    want = oracle.results[number]
    is_other = differs(got, want)
    is_broken = is_other & ~(got.isfinite() & want.isfinite())
    errors = tolerance = torch.zeros((), device="cpu").expand(want.shape)
    if want.is_floating_point():
        errors = _errors(got, want)
        for tolerance in oracle.tolerances(number, got):
            if not (errors > tolerance).any():
                break
        is_other = is_broken | (errors > tolerance)
        figures = _with_errors(figures, errors, tolerance, oracle.scales[number])
    wrong = _beyond_near_ties(oracle, number, got, is_other, tolerance) if is_other.any() else is_other
    counts = (int(mask.sum()) for mask in (~want.isnan(), is_other, is_other & ~wrong, is_broken & wrong))
    figures = figures.counted(*counts)
    if not wrong.any():
        return Finding(figures, got, want, wrong)
    badness = errors.masked_fill(is_broken, math.inf).masked_fill(~wrong, -1.0)
    place = tuple(map(int, np.unravel_index(int(badness.argmax()), want.shape)))
    detail = f"At {list(place)} it is {got[place].item():.6g}, and {want[place].item():.6g} in eager."
    worst = (float(badness[place]), float(tolerance[place])) if want.is_floating_point() else None
    ranking = oracle.lineages[number].ranking
    has_bad_indices = ranking is not None and not ranking.is_in_range(got)
    return Finding(replace(figures, detail=detail), got, want, wrong, worst, has_bad_indices)


def _beyond_near_ties(
    oracle: Oracle, number: int, got: torch.Tensor, doubted: torch.Tensor, tolerance: torch.Tensor
) -> torch.Tensor:
    want, lineage = oracle.results[number], oracle.lineages[number]
    follows_a_choice, ranking = lineage.follows_a_choice, lineage.ranking
    if ranking and lineage.sources:
        sources = lineage.sources()
        if (ranking.indices.cpu().flatten()[sources] == want).all():  # a cast may have changed them
            if _are_too_many(oracle, ranking, doubted):
                return doubted
            for spread in oracle.spreads(ranking.step):
                doubted = doubted & ~ties.ranked_alike(got, doubted, sources, ranking, spread, oracle.rounding)
                del spread  # the next draws need its memory
                if not doubted.any():
                    break
            follows_a_choice = ranking.follows_a_choice
    # The edge of a function's domain is a near-tie too, as in the root of a number near 0. An overflow is none.
    open_to_ties = doubted if follows_a_choice else doubted & (got.isnan() | ~want.isfinite())
    if open_to_ties.any():
        alternatives = (other[number] for other in oracle.alternatives())
        doubted = doubted & ~ties.among_alternatives(got, want, open_to_ties, alternatives, tolerance)
    return doubted


def _are_too_many(oracle: Oracle, ranking: Ranking, doubted: torch.Tensor) -> bool:
    """In a model that amplifies rounding, any one label may change, but not all of them."""
    if ranking.follows_a_choice or ranking.may_reorder_ties or ranking.indices.numel() < _ENOUGH_FOR_A_SHARE:
        return False
    share = float(doubted.float().mean())
    return share > _MANY_LABELS and share > oracle.rounding.margin * oracle.flips(ranking.step)


def _by_rows(
    oracle: Oracle, ports: Sequence[Output], results: Sequence[torch.Tensor], axes: dict[int, int]
) -> dict[int, Finding]:
    def table(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return rows.table([tensors[number] for number in axes], list(axes.values()))

    def per_column(number: int) -> torch.Tensor:
        own = rows.table([tolerances.get(number, torch.zeros_like(results[number]))], [axes[number]])
        return torch.cat([own, own.new_zeros(1, own.shape[1])]).amax(0)

    floats = [number for number in axes if number in oracle.scales]
    ours, theirs = table(results), table(oracle.results)
    stages = zip(*(oracle.tolerances(number, results[number], axes[number]) for number in floats))
    if not len(theirs):  # there is nothing to measure on
        stages = zip(*([3 * Scales(results[number], oracle.rounding).tolerances((), ())] for number in floats))
    for stage in stages if floats else [()]:
        tolerances = dict(zip(floats, stage))
        columns = torch.cat(list(map(per_column, axes)))
        if ours.shape == theirs.shape and ties.are_alike(ours, theirs, columns).all():
            break
    partners, differing, near_ties = rows.paired(ours, theirs, columns, map(table, oracle.alternatives()))
    # A row with no partner is measured against the one in its place, if that is not to be explained away.
    places = torch.arange(len(ours), device="cpu")
    is_wrong = differing > near_ties
    partners = torch.where((partners < 0) & (places < len(theirs)) & is_wrong, places, partners)
    findings = {}
    for number, axis in axes.items():
        got, want, figures = results[number], oracle.results[number], _described(oracle, ports[number], number)
        if number in floats:
            pair = got.index_select(axis, places[partners >= 0]), want.index_select(axis, partners[partners >= 0])
            figures = _with_errors(figures, _errors(*pair), tolerances[number], oracle.scales[number])
        broken = max(int((~got.isfinite()).sum() - (~want.isfinite()).sum()), 0) if is_wrong else 0
        count = max(len(ours), len(theirs), differing)
        figures = figures.counted(count, differing, near_ties, broken)
        findings[number] = Finding(replace(figures, unit="rows"), got, want)
    return findings


def _errors(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    """0 where either side is not finite. Those are counted apart."""
    return (got.double() - want.double()).abs_().nan_to_num_(0.0, 0.0)


def _with_errors(figures: Figures, errors: torch.Tensor, tolerance: torch.Tensor, scales: Scales) -> Figures:
    largest, mean = (float(errors.max()), float(errors.mean())) if errors.numel() else (0.0, 0.0)
    widest = float(tolerance.max().nan_to_num()) if tolerance.numel() else 0.0
    return replace(figures, max_error=largest, mean_error=mean, tolerance=widest, magnitude=scales.magnitude)
