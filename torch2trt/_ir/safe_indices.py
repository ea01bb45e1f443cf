"""What shows, before an engine has run, that none of its indices is out of range."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Mapping

from .sizes import Lengths, Size, evaluate, from_lists, to_lists


@dataclass
class SafeIndices:
    """A call that meets all this need not wait for the engine's own checks. Any other may still be right."""

    spans: dict[str, tuple[int, int]] = field(default_factory=dict)  # by name, an input's least and greatest value
    tests: list[Size] = field(default_factory=list)  # of the inputs' shapes

    def confine(self, name: str, least: int, most: int) -> None:
        earlier = self.spans.get(name, (least, most))
        self.spans[name] = max(least, earlier[0]), min(most, earlier[1])

    def hold_at(self, lengths: Lengths) -> bool:
        return all(test.axes <= lengths.keys() and evaluate(test, lengths) for test in self.tests)

    def to_dict(self) -> dict[str, Any]:
        spans = {name: list(span) for name, span in self.spans.items()}
        return {"spans": spans, "tests": list(map(to_lists, self.tests))}

    @staticmethod
    def from_dict(saved: Mapping[str, Any]) -> SafeIndices:
        spans = {name: (least, most) for name, (least, most) in saved["spans"].items()}
        return SafeIndices(spans, list(map(from_lists, saved["tests"])))
