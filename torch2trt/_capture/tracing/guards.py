"""Decides what becomes of each assumption that the trace made about sizes.

The model's own guards must hold at the shapes that the user named, and are checked on each call. torch's functions
ask many more questions, mostly to choose a kernel or a memory layout. Such a guard is dropped once it has been
shown not to matter at a shape where it fails.
"""

from __future__ import annotations

import itertools
from typing import Sequence

import numpy as np
import torch

from ..._base.errors import Location, Problem
from ..._base.trees import map_leaves
from ..._ir.graph import Node, Value, call_op
from ..._ir.sizes import AxisRanges, Condition, Lengths, Size, evaluate
from .counts import FIXED_SHAPE_ADVICE, ROWS_ADVICE
from .symbols import Guard, Symbols

_COUNT_ADVICE = f"The number of rows may go into arithmetic and comparisons, but no loop.\n{ROWS_ADVICE}"


def settle(symbols: Symbols, replayed: Sequence[Lengths]) -> tuple[list[Condition], list[Problem]]:
    conditions: dict[Size, Condition] = {}
    problems: dict[object, Problem] = {}
    for guard in list(symbols.guards.values()):
        if symbols.is_counted(guard.test):
            continue
        failure = next((lengths for lengths in replayed if not evaluate(guard.test, lengths)), None)
        if failure and not guard.from_model and not _ties_two_sizes(guard):
            continue  # the replay at that shape shows whether it matters
        if not _may_matter(guard, symbols, replayed[0]):
            continue
        if failure:
            problems.setdefault(guard.location, _problem(guard, failure))
        else:
            conditions.setdefault(guard.test, Condition(guard.test, guard.location.with_source()))
    for test, location in _divisions(symbols):
        if not symbols.is_counted(test):
            conditions.setdefault(test, Condition(test, location.with_source()))
    return list(conditions.values()), list(problems.values())


def settle_counts(symbols: Symbols, usual: Lengths) -> tuple[list[tuple[Size, Location]], list[Problem]]:
    """The model may not read a count as a plain number. What an op needs of one is left for the engine to check."""
    usual = {**usual, **{name: symbols.ranges.bounds[name][1] for name in symbols.counts}}
    conditions = {test: location for test, location in _divisions(symbols) if symbols.is_counted(test)}
    problems = []
    guards = [guard for guard in symbols.guards.values() if symbols.is_counted(guard.test)]
    # Two masks that keep the same rows, as in `boxes[scores > 0]` and `labels[scores > 0]`, have a count each.
    pairs = (guard for guard in guards if _equates_sizes(guard.test) and all(n.op == "axis" for n in guard.test.args))
    ties = [
        guard.test.axes for guard in pairs if guard.test.axes <= symbols.counts and _may_matter(guard, symbols, usual)
    ]
    for guard in guards:
        if not guard.from_model and _is_short_cut(guard.test, symbols):
            guard.askers.pop(None, None)
        if not _may_matter(guard, symbols, usual, ties):
            continue
        if guard.from_model:
            problems.append(
                Problem("Python reads a length here that depends on a tensor's values.", guard.location, _COUNT_ADVICE)
            )
        elif None in guard.askers and _freezes_a_size(guard.test):
            what = "This call needs a fixed length, and is given one that depends on a tensor's values."
            problems.append(Problem(what, guard.location, FIXED_SHAPE_ADVICE))
        else:
            conditions.setdefault(guard.test, guard.location)
    return list(conditions.items()), problems


def _divisions(symbols: Symbols) -> list[tuple[Size, Location]]:
    """That no size is divided by 0, for which an engine would go on with infinity."""
    tests = [(Size("!=", (_without_casts(divisor), 0)), location) for divisor, location in symbols.divisors.items()]
    return [(test, location) for test, location in tests if counterexamples(test, symbols.ranges)[0]]


def _without_casts(size: Size) -> Size:
    return _without_casts(size.args[0]) if size.op == "float" else size


def _is_short_cut(test: Size, symbols: Symbols) -> bool:
    """Whether torch only passed up a quicker way for one length, or for at most one row. Its usual way covers those."""
    if test.op == "!=":
        return not any(isinstance(side, Size) and side.op == "%" for side in test.args)
    if (test.op, test.args[0]) in (("<", 1), ("<=", 2)) and symbols.ranges.extremes(test.args[1])[0] >= 0:
        return True  # of a length that follows from a count, as that of rows[1:] does
    if (test.op == "==" and not _has_a_stride(test)) or (test.op == "<=" and test.args[0] == 0):  # these are demands
        return False
    grid, _ = symbols.ranges.grid(test)
    has_few_rows = np.any([grid[name] <= 1 for name in test.axes & symbols.counts], axis=0)
    return bool((evaluate(test, grid) | has_few_rows).all())


def _has_a_stride(size: object) -> bool:
    """In a stride, torch takes each length as at least 1."""
    return isinstance(size, Size) and ((size.op == "max" and 1 in size.args) or any(map(_has_a_stride, size.args)))


def _ties_two_sizes(guard: Guard) -> bool:
    """An op can survive a == b being false one way round, by broadcasting, and so pass a replay by luck."""
    return None not in guard.askers and _equates_sizes(guard.test)


def _equates_sizes(test: Size) -> bool:
    return test.op == "==" and all(isinstance(side, Size) for side in test.args)


def _freezes_a_size(test: Size) -> bool:
    return test.op == "==" and not _equates_sizes(test)


def _may_matter(guard: Guard, symbols: Symbols, usual: Lengths, ties: Sequence[frozenset[str]] = ()) -> bool:
    """`ties` are pairs of axes that each call checks to be equal."""
    breaking, is_exhaustive = counterexamples(guard.test, symbols.ranges)
    for lengths, tie in itertools.product(breaking, [*ties] * len(ties)):
        if len(known := tie & lengths.keys()) == 1:
            lengths.update(dict.fromkeys(tie, lengths[min(known)]))
    if None in guard.askers:
        return bool(breaking) or not is_exhaustive
    distinct = {_call_key(node): node for node in guard.askers if node}.values()
    return not all(_shapes_hold(node, {**usual, **lengths}, symbols) for lengths in breaking for node in distinct)


def counterexamples(test: Size, ranges: AxisRanges) -> tuple[list[Lengths], bool]:
    """Up to three points at which `test` is false, and whether the whole range was searched."""
    grid, is_exhaustive = ranges.grid(test)
    failing = np.flatnonzero(~evaluate(test, grid))
    chosen = dict.fromkeys(failing[[0, len(failing) // 2, -1]]) if len(failing) else {}
    return [{name: int(lengths[index]) for name, lengths in grid.items()} for index in chosen], is_exhaustive


def _call_key(node: Node) -> tuple[object, str]:
    return node.op, repr(map_leaves(Value, lambda value: value.shape, (node.args, node.kwargs)))


def _shapes_hold(node: Node, lengths: Lengths, symbols: Symbols) -> bool:
    """Whether the op accepts its operands at these lengths, and gives the shapes that the trace predicts."""

    def shape_of(value: Value) -> tuple[int, ...]:
        return tuple(evaluate(length, lengths) for length in value.shape)

    def argument(leaf: Value | Size) -> object:
        if isinstance(leaf, Size):
            return evaluate(leaf, lengths)
        return torch.empty(shape_of(leaf), dtype=leaf.dtype, device=leaf.device)

    try:
        with symbols.faking():
            results = call_op(node, *map_leaves((Value, Size), argument, (node.args, node.kwargs)))
    except Exception:  # shape functions reject bad operands with all kinds of errors
        return False
    return [tuple(tensor.shape) for tensor in results] == [shape_of(value) for value in node.outputs]


def _problem(guard: Guard, lengths: Lengths) -> Problem:
    given = " and ".join(f"{name} is {lengths[name]}" for name in sorted(guard.test.axes))
    what = f"This line was captured where {guard.test}, which is false when {given}."
    if guard.is_reading or (not guard.from_model and _freezes_a_size(guard.test)):
        advice = (
            "A loop over a dynamic axis freezes it, and so does a function that needs a plain number, as NumPy's do.\n"
            "So does the text of a size, unless it goes straight to a print, a log or an error.\n"
            "Use an operation on the whole tensor, or fix the axis."
        )
    else:
        advice = "An engine takes one path for all shapes. Narrow min_shapes and max_shapes, or remove the branch."
    return Problem(what, guard.location, advice)
