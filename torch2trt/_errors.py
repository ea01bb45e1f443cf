"""What goes wrong in a conversion, and where in the user's model."""

from __future__ import annotations

import linecache
import textwrap
from collections import Counter
from dataclasses import dataclass
from typing import Sequence


@dataclass(frozen=True)
class Location:
    """A line of the user's model, and the submodule that was running it."""

    file: str = ""
    line: int = 0
    submodule: str = ""

    def __str__(self) -> str:
        place = f"{self.file} line {self.line}" if self.file else "the model"
        return f"submodule {self.submodule}, {place}" if self.submodule else place

    def with_source(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f"in {self}:\n  {source}" if source else f"in {self}"


@dataclass(frozen=True)
class Problem:
    """One reason why a model cannot be converted."""

    what: str
    location: Location
    advice: str = ""


class Refused(Exception):
    """Raised by a converter for a form of its op that it cannot make exact."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(reason)
        self.advice = advice


class ConversionError(RuntimeError):
    """The model could not be converted."""


class BuildError(ConversionError):
    """TensorRT rejected the network. The text includes TensorRT's own messages."""


class UnsupportedOpError(ConversionError):
    """The model does things that an engine cannot reproduce. The text lists each with its source line."""


def report(model_name: str, problems: Sequence[Problem]) -> UnsupportedOpError:
    """One error for all the problems. A line that fails in the same way in many submodules is shown once."""

    def kind(problem: Problem) -> tuple[str, str, int]:
        return problem.what, problem.location.file, problem.location.line

    counts = Counter(map(kind, problems))
    entries: dict[tuple[str, str, int], str] = {}
    for problem in problems:
        repeats = counts[kind(problem)]
        lines = [problem.location.with_source(), f"({repeats} times)" if repeats > 1 else "", problem.advice]
        details = textwrap.indent("\n".join(filter(None, lines)), "    ")
        entries.setdefault(kind(problem), f"  {problem.what}\n{details}")
    count = "1 operation" if len(entries) == 1 else f"{len(entries)} operations"
    return UnsupportedOpError("\n\n".join([f"{count} in {model_name} cannot be converted.", *entries.values()]))


def tensor_text(dtype: object, shape: Sequence[object]) -> str:
    return f"{dtype_name(dtype)}[{', '.join(map(str, shape))}]"


def dtype_name(dtype: object) -> str:
    return str(dtype).replace("torch.", "")
