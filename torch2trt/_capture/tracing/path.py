"""One way through a model's branches on values, and on counts. It answers each question that the trace meets."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Collection

import numpy as np
import torch

from ..._base.errors import Location
from ..._base.trees import map_leaves
from ..._ir.sizes import Dim, Size, all_hold, evaluate
from .symbols import Symbols


@dataclass(frozen=True)
class Question:
    """Each has a usual answer: true for a tensor, and for a count the one that many rows give."""

    test: torch.Tensor | Size  # true for the usual answer
    location: Location
    is_flipped: bool
    is_shortcut: bool = False  # the other answer means that nothing was found


class Path:
    def __init__(self, symbols: Symbols, flips: Collection[int], locate: Callable[[], Location]) -> None:
        """`flips` are the numbers of the questions that get the other answer."""
        self.questions: list[Question] = []
        self.required: list[tuple[Size, Location]] = []  # of counts, found on a sample of their range and so checked
        self.truths: list[tuple[Location, bool]] = []  # what Python read of each bool tensor, also a constant one
        self.rows: dict[str, tuple[Location, int]] = {}  # by its count, each mask's line and traced number of rows
        self.number_lines: set[Location] = set()
        self.moved_from: dict[str, int] = {}  # the traced lengths that an answer has changed, as they were
        self.on_question: Callable[[], None] = lambda: None
        self._symbols, self._flips, self._locate = symbols, flips, locate
        self._facts: dict[Size, bool] = {}
        self._empties: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    @property
    def is_straight(self) -> bool:
        return not self.questions and not self.required

    @property
    def answers(self) -> list[tuple[Location, bool]]:
        return [(question.location, question.is_flipped) for question in self.questions]

    def holds_for(self, lengths: dict[str, int]) -> bool:
        """Whether these counts lead this way, as far as they are known."""
        return all(evaluate(test, lengths) == fact for test, fact in self._facts.items() if test.axes <= lengths.keys())

    def truth_of(self, test: torch.Tensor | bool) -> bool:
        truth = test if isinstance(test, bool) else self._ask(test)
        self.truths.append((self._locate(), truth))
        return truth

    def answer(self, test: Size) -> bool:
        """To a question about counts. It is no branch if their bounds and the earlier answers decide it."""
        if test in self._facts:
            return self._facts[test]
        self._note_kept_boxes(test)
        related = self._facts_about(test)
        grid, is_exhaustive = self._symbols.ranges.grid(Size.chain("and", [test, *related]))
        truths = evaluate(test, grid)
        is_possible = all_hold(related, grid, len(truths))
        sides = {side: {name: grid[name][is_possible & (truths == side)] for name in grid} for side in (True, False)}
        sides = {side: points for side, points in sides.items() if all(map(len, points.values()))}
        answer = bool(evaluate(test, self._symbols.traced_lengths(test)))
        if len(sides) == 2:
            answer = answer != bool(self._zeros(sides[answer]))
            answer = answer == self._ask(_as_fact(test, answer), bool(self._zeros(sides[not answer])))
            self._move_to(sides[answer], [_as_fact(test, answer), *related], is_exhaustive)
        else:
            answer = next(iter(sides), answer)
            self.required += [] if is_exhaustive else [(_as_fact(test, answer), self._locate())]
        self._facts[test] = answer
        return answer

    def with_empties(self, tree: Any) -> Any:
        """Once nothing was found, torch is given plain empty tensors, and so takes the ways that it takes in eager."""
        return map_leaves((torch.Tensor, torch.SymInt), self._emptied, tree) if self._symbols.zeros else tree

    def _facts_about(self, test: Size) -> list[Size]:
        return [_as_fact(other, fact) for other, fact in self._facts.items() if other.axes & test.axes]

    def _note_kept_boxes(self, test: Size) -> None:
        """NMS keeps its best box. So if it was given one, no path has it find nothing, and eager could take none."""
        for name in sorted(test.axes & self._symbols.boxes.keys()):
            if not self._may_be_zero(self._symbols.boxes[name]):
                self._facts[Size("<", (0, Size.axis(name)))] = True

    def _may_be_zero(self, length: Dim) -> bool:
        if not isinstance(length, Size):
            return not length
        self._note_kept_boxes(length)
        tests = [Size("==", (length, 0)), *self._facts_about(length)]
        grid, is_exhaustive = self._symbols.ranges.grid(both := Size.chain("and", tests))
        return not is_exhaustive or bool(evaluate(both, grid).any())

    def _ask(self, test: torch.Tensor | Size, is_shortcut: bool = False) -> bool:
        """Whether it gets the usual answer."""
        self.on_question()
        self.questions.append(Question(test, self._locate(), len(self.questions) in self._flips, is_shortcut))
        return not self.questions[-1].is_flipped

    def _zeros(self, points: dict[str, Any]) -> list[str]:
        counts = (name for name in points if name in self._symbols.counts and self._symbols.ranges.bounds[name][1])
        return [name for name in counts if not points[name].any()]

    def _move_to(self, points: dict[str, Any], facts: list[Size], is_exhaustive: bool) -> None:
        """The rest of the path is traced at the greatest lengths that lead to it."""
        zeros = self._zeros(points)
        self._symbols.take_as_zero(zeros)
        self.required += [(Size("==", (Size.axis(name), 0)), self._locate()) for name in zeros if not is_exhaustive]
        traced = {**self._symbols.traced_lengths(Size.chain("and", facts)), **dict.fromkeys(zeros, 0)}
        if not all_hold(facts, traced, 1).all():
            best = np.argmax(sum(points.values()))
            before = self._symbols.trace_at({name: int(points[name][best]) for name in points if name not in zeros})
            self.moved_from = {**before, **self.moved_from}

    def _emptied(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.SymInt):
            return self._symbols.without_zeros(leaf)
        shape = [self._symbols.without_zeros(length) for length in leaf.shape]
        if not any(isinstance(old, torch.SymInt) and isinstance(n, int) and not n for n, old in zip(shape, leaf.shape)):
            return leaf
        if id(leaf) not in self._empties:
            self._empties[id(leaf)] = leaf, torch.zeros(shape, dtype=leaf.dtype, device=leaf.device)
        return self._empties[id(leaf)][1]


def _as_fact(test: Size, answer: bool) -> Size:
    return test if answer else Size("not", (test,))
