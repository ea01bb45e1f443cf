"""What the comparer finds for one output."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import torch

from ..._base.errors import Location, tensor_text


@dataclass(frozen=True)
class Figures:
    """One output of one call. A float differs if it is beyond the tolerance."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    location: str
    unit: str = "values"
    compared: int = 0
    differing: int = 0
    near_ties: int = 0
    non_finite: int = 0  # of the differing ones
    max_error: float | None = None
    mean_error: float | None = None
    tolerance: float | None = None  # the widest. A channel of smaller values has less
    magnitude: float | None = None
    problem: str = ""
    detail: str = ""  # of the worst value that nothing explains

    def counted(self, compared: int, differing: int, near_ties: int, non_finite: int) -> Figures:
        return replace(self, compared=compared, differing=differing, near_ties=near_ties, non_finite=non_finite)

    @property
    def agrees(self) -> bool:
        return not self.problem and self.differing == self.near_ties


@dataclass(frozen=True)
class Finding:
    """The figures, with the tensors behind them. Its text is one line."""

    figures: Figures
    got: torch.Tensor
    want: torch.Tensor
    wrong: torch.Tensor | None = None  # where nothing explains the difference
    worst: tuple[float, float] | None = None  # the largest error of a float there, and its tolerance
    has_bad_indices: bool = False
    location: Location = field(default_factory=Location)  # in the captured graph, if it was compared with that

    @property
    def agrees(self) -> bool:
        return self.figures.agrees

    @property
    def difference(self) -> float:
        """The worst error of floats, and otherwise a count."""
        return math.inf if self.figures.problem else self._error[0] if self._error else self.figures.differing

    @property
    def allowed(self) -> float:
        return self._error[1] if self._error else self.figures.near_ties

    @property
    def _error(self) -> tuple[float, float] | None:
        largest = self.figures.max_error
        if self.agrees and largest is not None and not self.worst:
            return largest, max(largest, self.figures.tolerance or 0.0)
        return self.worst

    def __str__(self) -> str:
        figures = self.figures
        if self.got.shape != self.want.shape or figures.problem:
            return f"{figures.name} {other_form(self.got, self.want)}"
        if self._error:
            return f"{figures.name} is off by {self.difference:.3g}, where rounding explains {self.allowed:.3g}"
        counts = f"{figures.differing:,} of {figures.compared:,} {figures.unit}"
        remark = ". One of its indices is out of range" * self.has_bad_indices
        return f"{figures.name} differs in {counts}, where near-ties explain {figures.near_ties:,}{remark}"


def other_form(got: torch.Tensor, want: torch.Tensor) -> str:
    return f"is {tensor_text(got.dtype, got.shape)}, where eager gives {tensor_text(want.dtype, want.shape)}"
