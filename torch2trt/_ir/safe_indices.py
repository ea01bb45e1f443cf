"""What shows, before an engine has run, that none of its indices is out of range."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Mapping

from .sizes import Lengths, Size, evaluate, from_lists, to_lists


@dataclass
class SafeIndices:
    """A call that meets all this need not wait for the engine's own checks. Any other may still be right."""

    bounds: dict[str, int] = field(default_factory=dict)  # by name, the inputs that must be from 0 to below this
    tests: list[Size] = field(default_factory=list)  # of the inputs' shapes

    def hold_at(self, lengths: Lengths) -> bool:
        return all(test.axes <= lengths.keys() and evaluate(test, lengths) for test in self.tests)

    def to_dict(self) -> dict[str, Any]:
        return {"bounds": self.bounds, "tests": list(map(to_lists, self.tests))}

    @staticmethod
    def from_dict(saved: Mapping[str, Any]) -> SafeIndices:
        return SafeIndices(dict(saved["bounds"]), list(map(from_lists, saved["tests"])))
