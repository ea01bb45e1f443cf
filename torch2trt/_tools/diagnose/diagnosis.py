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
    """What `diagnose` found. It is true if that is nothing. Its text says all that its attributes do, with figures.

    Attributes:
        kind: `"faulty layer"` if the operation is wrong even where eager is given the engine's own inputs to it, or
            cannot be built. `"overflow"` if a value passes 65,504 in half precision where a conversion cannot foresee
            it, as inside a custom converter's layers. `"built-up error"` if no layer is at fault but an output is far
            from eager's, as where INT8 is too coarse. Otherwise `None`.
        ran_on: `"engine"` or `"evaluator"`.
        builds: How many engines were built, usually 2.
        operation: The call, with its operands' types. For built-up error it is the first whose error is beyond 0.1%
            of its largest value in float32, 3% in half precision or TF32, or 25% in INT8.
        submodule: The name of the submodule that makes the call.
        file: The file that has the call.
        line: Its line there.
        layers: The type of each of its TensorRT layers, by the layer's name.
        keep_float32: For an overflow, what to pass under that name. It includes what you passed.
        hidden_by_marking: Whether the fault went away while the operation's result was an output of the engine, which
            points to how TensorRT fuses it.
    """

    kind: str | None
    ran_on: str
    builds: int
    operation: str = ""
    submodule: str = ""
    file: str = ""
    line: int = 0
    layers: dict[str, str] = field(default_factory=dict)
    keep_float32: list[str] = field(default_factory=list)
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
