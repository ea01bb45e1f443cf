"""What `diagnose` returns."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field

from ..._base.errors import Location

FAULTY_LAYER, OVERFLOW, BUILT_UP = "faulty layer", "overflow", "built-up error"
_HEADINGS = {
    FAULTY_LAYER: "A faulty layer in {}.",
    OVERFLOW: "Half precision overflows in {}.",
    BUILT_UP: "Error builds up in {}, and no one layer is faulty.",
    None: "Nothing found in {}.",
}
_MOST_LAYERS_SHOWN = 6


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """True if nothing was found. Its text says all that its attributes do, with the figures."""

    kind: str | None  # "faulty layer", "overflow" or "built-up error"
    ran_on: str  # "engine" or "evaluator"
    builds: int
    operation: str = ""
    submodule: str = ""
    file: str = ""
    line: int = 0
    layers: dict[str, str] = field(default_factory=dict)  # the type of each, by its name
    keep_float32: list[str] = field(default_factory=list)  # the cure for an overflow
    hidden_by_marking: bool = False
    _model_name: str = ""
    _evidence: str = ""
    _notes: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.kind is None

    def __repr__(self) -> str:
        paragraphs = [_HEADINGS[self.kind].format(self._model_name)]
        if self.kind:
            details = "\n".join([Location(self.file, self.line, self.submodule).with_source(), *self._layer_lines()])
            paragraphs.append(textwrap.indent(f"{self.operation}\n{textwrap.indent(details, '  ')}", "  "))
        return "\n\n".join([*paragraphs, "\n".join(filter(None, (self._evidence, *self._notes)))])

    def _layer_lines(self) -> list[str]:
        lines = [f"  {kind}: {name}" for name, kind in self.layers.items()]
        if len(lines) > _MOST_LAYERS_SHOWN:
            lines[_MOST_LAYERS_SHOWN - 1 :] = [f"  and {len(lines) - _MOST_LAYERS_SHOWN + 1} more, in .layers"]
        return ["as the TensorRT layers:", *lines] if lines else []
