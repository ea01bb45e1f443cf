"""The tables through which the core, which knows no op, finds converters and rewrites."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable, TypeVar

from . import user_converters
from .environment import Environment
from .graph import Graph, Node

F = TypeVar("F", bound=Callable[..., Any])
Rewrite = Callable[[Graph, Environment], Graph]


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
    uncast: tuple[int, ...]  # the places of `uncast_operands`


USERS_OP = "an op that has an @aten_converter"
_CONVERTERS: dict[Any, Converter] = {}
_REWRITES: dict[str, Rewrite] = {}
_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
_CORRECTIONS: dict[Any, Callable[..., Any]] = {}


def converter(
    *ops: Any, precision: Precision = Precision.OPERANDS, uncast: tuple[int, ...] = (), **settings: Any
) -> Callable[[F], F]:
    """Registers `function(net, <the op's own parameters>, **settings)` for overloads, or by name for another package's.

    With `settings` one function serves a family of ops, under one decorator for each.
    """

    def register(function: F) -> F:
        bound = partial(function, **settings) if settings else function
        _CONVERTERS.update(dict.fromkeys(ops, Converter(bound, precision, uncast)))
        return function

    return register


def decomposition(*ops: Any) -> Callable[[F], F]:
    """Registers `function(<the op's own parameters>)`, which computes the op in PyTorch from ops that convert.

    Each part then gets its own precision and safeguards. It must not branch on a size that may be dynamic.
    Another package's op is given by name.
    """

    def register(function: F) -> F:
        _DECOMPOSITIONS.update(dict.fromkeys(ops, function))
        return function

    return register


def correction(*ops: Any) -> Callable[[F], F]:
    """Registers a function in the place of PyTorch's decomposition, for an op where that differs from the kernel."""

    def register(function: F) -> F:
        _CORRECTIONS.update(dict.fromkeys(ops, function))
        return function

    return register


def find_correction(op: Any) -> Callable[..., Any] | None:
    return _CORRECTIONS.get(op)


def find_decomposition(op: Any) -> Callable[..., Any] | None:
    return _DECOMPOSITIONS.get(op) or _DECOMPOSITIONS.get(op.name())


def rewrite(function: Rewrite) -> Rewrite:
    """Registers `function(graph, env)`, which gives a new graph. It runs where `_rewrite.PASSES` has its name."""
    _REWRITES[function.__name__] = function
    return function


def find_rewrite(name: str) -> Rewrite:
    return _REWRITES[name]


def find_converter(op: Any) -> Converter | None:
    assert _CONVERTERS, "import torch2trt.converters first"
    if op in user_converters.ATEN_CONVERTERS:
        return _CONVERTERS[USERS_OP]
    return _CONVERTERS.get(op) or _CONVERTERS.get(op.name())


def precision_of(op: Any) -> Precision | None:
    return found.precision if (found := find_converter(op)) else None


def uncast_operands(node: Node) -> list[Any]:
    """The arguments that keep eager's dtype, whatever the precision."""
    return [node.args[place] for place in found.uncast] if (found := find_converter(node.op)) else []


def has_users_ops(graph: Graph) -> bool:
    """No digest covers what a user's converter does, so the engine of such a graph must not come from a cache."""
    return any(node.op in user_converters.ATEN_CONVERTERS for node in graph.nodes)
