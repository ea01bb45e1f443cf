"""The tables through which the core, which knows no op, finds converters."""

from __future__ import annotations

import enum
import importlib
from dataclasses import dataclass
from typing import Any, Callable, TypeVar

from ._graph import Graph

F = TypeVar("F", bound=Callable[..., Any])


class Precision(enum.Enum):
    """What an op computes in under `fp16_mode`."""

    HALF = "half"  # gains from half precision and tolerates it
    FLOAT32 = "float32"  # overflows or drifts in half precision
    OPERANDS = "operands"  # whatever its operands already are
    EAGER = "eager"  # exactly eager's dtypes


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    precision: Precision
    uncast: tuple[int, ...]  # the places of arguments that keep eager's dtype, whatever the precision


_CONVERTERS: dict[Any, Converter] = {}
_FUSIONS: list[Callable[..., Graph]] = []


def converter(*ops: Any, precision: Precision = Precision.OPERANDS, uncast: tuple[int, ...] = ()) -> Callable[[F], F]:
    """Registers `function(net, <the op's own parameters>)` for overloads, or by name for another package's."""

    def register(function: F) -> F:
        _CONVERTERS.update(dict.fromkeys(ops, Converter(function, precision, uncast)))
        return function

    return register


def fusion(function: F) -> F:
    """Registers `function(graph, conversion)`, a rewrite of the whole graph. It runs once constants are folded."""
    _FUSIONS.append(function)
    return function


def find_converter(op: Any) -> Converter | None:
    _load_built_ins()
    return _CONVERTERS.get(op) or _CONVERTERS.get(op.name())


def fusions() -> list[Callable[..., Graph]]:
    _load_built_ins()
    return list(_FUSIONS)


def _load_built_ins() -> None:
    importlib.import_module("torch2trt.converters")
