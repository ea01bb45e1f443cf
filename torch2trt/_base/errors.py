"""What goes wrong in a conversion, and where in the user's model."""

from __future__ import annotations

import difflib
import itertools
import linecache
import re
import sys
import textwrap
import warnings
from dataclasses import dataclass, field
from typing import Iterable, Sequence

_MOST_QUOTED = 3  # lines of one cause; the others are only numbered
_NOT_CALLERS = ("torch2trt", "torch", "contextlib")
_PARTICULARS = re.compile(r"(, )?\w+\[[\d?, ]*\]|\b\d+\b")  # what `tensor_text` writes, and numbers


@dataclass(frozen=True)
class Location:
    """A line of the user's model, and the submodule that was running it.

    `origin` tells apart the calls that one line makes. What a rewrite derives from a node takes its location, so the
    number leads from any node or layer back to the captured call.
    """

    file: str = ""
    line: int = 0
    submodule: str = ""
    origin: int = field(default_factory=itertools.count().__next__, compare=False, repr=False)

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
    cause: str = ""  # shared by problems that are listed as one. By default `what`, but for its shapes and numbers
    reason: str = ""  # what a converter said when it refused


class Refused(Exception):
    """Raised by a converter for a form of its op that it cannot make exact."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(reason)
        self.advice = advice


class ConversionError(RuntimeError):
    """The model could not be converted. The text says why and where."""


class BuildError(ConversionError):
    """TensorRT rejected the network. The text includes TensorRT's own messages, and the model's lines at fault."""


class UnsupportedOpError(ConversionError):
    """The model does things that an engine cannot reproduce. The text lists each with its source line.

    Attributes:
        problems: One item for each call that is refused. It has `what`, `advice` and a `location`, with `file`,
            `line` and `submodule`.
    """

    def __init__(self, text: str, problems: Sequence[Problem] = ()) -> None:
        super().__init__(text)
        self.problems = tuple(problems)


class FailsInEager(ConversionError):
    """The model itself raises, on its sample or at a shape in its range."""


class WrongEngine(ConversionError):
    """An engine was built, and differs from eager by more than rounding explains."""


def warn_caller(text: str) -> None:
    """The warning names the line that called torch2trt, or that called torch where it is from a hook."""
    frame, level = sys._getframe(), 1
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _NOT_CALLERS:
        frame, level = frame.f_back, level + 1
    warnings.warn(text, stacklevel=level)


def report(model_name: str, problems: Sequence[Problem]) -> UnsupportedOpError:
    """One error for all the problems. Each cause is listed once, with its count and its lines."""
    by_cause: dict[str, list[Problem]] = {}
    for problem in problems:
        by_cause.setdefault(problem.cause or _PARTICULARS.sub("", problem.what), []).append(problem)
    count = "1 operation" if len(by_cause) == 1 else f"{len(by_cause)} operations"
    entries = map(_entry, by_cause.values())
    return UnsupportedOpError("\n\n".join([f"{count} in {model_name} cannot be converted.", *entries]), problems)


def _entry(alike: Sequence[Problem]) -> str:
    places: dict[tuple[str, int], Location] = {}
    for problem in alike:
        places.setdefault((problem.location.file, problem.location.line), problem.location)
    lines = [place.with_source() for place in list(places.values())[:_MOST_QUOTED]]
    others: dict[str, list[int]] = {}
    for file, line in sorted(list(places)[_MOST_QUOTED:]):
        others.setdefault(file, []).append(line)
    lines += [f"and in {file} line {', '.join(map(str, numbers))}" for file, numbers in others.items() if file]
    lines += [f"({len(alike)} times)" if len(alike) > 1 else "", alike[0].advice]
    return f"  {alike[0].what}\n" + textwrap.indent("\n".join(filter(None, lines)), "    ")


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, known, 1, cutoff))


def tensor_text(dtype: object, shape: Sequence[object]) -> str:
    return f"{dtype_name(dtype)}[{', '.join(map(str, shape))}]"


def dtype_name(dtype: object) -> str:
    return str(dtype).replace("torch.", "")
