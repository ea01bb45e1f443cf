"""`torch2trt.compile_report`: what `torch.compile` runs where, and why."""

from __future__ import annotations

import itertools
import textwrap
import weakref
from dataclasses import dataclass
from typing import Any, Iterator, Mapping, MutableMapping

_PROGRAMS: MutableMapping[int, Any] = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()
_MOST_NAMED = 6


@dataclass(frozen=True)
class Placement:
    """Operations that follow each other, and run in the same place.

    Attributes:
        runs_in: `"engine"` or `"pytorch"`.
        operations: Their names, in order.
        where: The submodule and line of the first.
        reason: Why they stay in PyTorch.
        engines: The inputs that each of their engines takes.
        calls_in_pytorch: How many calls no engine could take, for each reason.
    """

    runs_in: str
    operations: tuple[str, ...]
    where: str
    reason: str
    engines: tuple[str, ...]
    calls_in_pytorch: Mapping[str, int]

    def __str__(self) -> str:
        names, more = self.operations[:_MOST_NAMED], len(self.operations) - _MOST_NAMED
        title = f"{'engine' if self.runs_in == 'engine' else 'PyTorch'}: {', '.join(names)}"
        lines = [f"in {self.where}", *[self.reason] * bool(self.reason), *(f"takes {one}" for one in self.engines)]
        lines += [f"{count} call(s) ran in PyTorch. {reason}" for reason, count in self.calls_in_pytorch.items()]
        return f"{title}{f' and {more} more' * (more > 0)}\n" + textwrap.indent("\n".join(lines), "  ")


@dataclass(frozen=True, repr=False)
class CompileReport:
    """Its text says what runs where, and why.

    Attributes:
        graphs: For each graph that Dynamo has traced and run, its parts in order.
    """

    graphs: tuple[tuple[Placement, ...], ...]

    def __repr__(self) -> str:
        return "\n".join(self._lines()) or 'Nothing that was compiled with backend="torch2trt" has been called.'

    def _lines(self) -> Iterator[str]:
        for number, parts in enumerate(self.graphs, 1):
            in_engines = sum(len(part.operations) for part in parts if part.runs_in == "engine")
            yield f"Graph {number}: {in_engines} of {sum(len(part.operations) for part in parts)} operations in engines"
            yield from (textwrap.indent(str(part), "  ") for part in parts)


def include(program: object) -> None:
    _PROGRAMS[next(_NUMBERS)] = program


def compile_report() -> CompileReport:
    """Says which operations `torch.compile(model, backend="torch2trt")` runs in engines, and why the others are not.

    It covers every graph that Dynamo holds for this backend, once that has been called. Python between graphs is
    Dynamo's own matter, and `TORCH_LOGS=graph_breaks` shows it.

    Returns:
        A `CompileReport`, which prints as a list.
    """
    return CompileReport(tuple(tuple(parts) for program in list(_PROGRAMS.values()) for parts in program.placements()))
