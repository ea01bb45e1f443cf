"""Calls with a length of 0 on a dynamic axis. Engines are built from 1 up, so only empty results can be given."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Mapping, Sequence

from .sizes import Lengths, Shape, evaluate, from_lists, to_lists


@dataclass(frozen=True)
class EmptyCalls:
    cases: Sequence[frozenset[str]]  # the axes that are 0 together, where eager was seen to give `shapes`
    shapes: Sequence[Shape]  # of the outputs

    @property
    def axes(self) -> frozenset[str]:
        return frozenset().union(*self.cases)

    def check(self, lengths: Lengths) -> None:
        zeros = frozenset(name for name, length in lengths.items() if not length)
        if zeros not in self.cases or not all(map(is_empty, shapes_at(self.shapes, lengths))):
            taken = "; or ".join(map(zeros_text, self.cases))
            raise ValueError(
                f"In this call {zeros_text(zeros)}. An empty call works only if all of eager's results are empty, "
                f"which conversion found where {taken}."
            )

    def to_dict(self) -> dict[str, Any]:
        return {"cases": list(map(sorted, self.cases)), "shapes": [list(map(to_lists, s)) for s in self.shapes]}

    @staticmethod
    def from_dict(saved: Mapping[str, Any]) -> EmptyCalls:
        return EmptyCalls(list(map(frozenset, saved["cases"])), [tuple(map(from_lists, s)) for s in saved["shapes"]])


def shapes_at(shapes: Sequence[Shape], lengths: Lengths) -> list[tuple[int, ...]]:
    """A length that depends on values, as the number of detections does, is taken to be 0."""
    known = defaultdict(int, lengths)
    return [tuple(int(evaluate(length, known)) for length in shape) for shape in shapes]


def is_empty(shape: Sequence[int]) -> bool:
    return min(shape, default=1) == 0


def zeros_text(axes: frozenset[str]) -> str:
    return f"{' and '.join(sorted(axes))} {'is' if len(axes) == 1 else 'are'} 0"
