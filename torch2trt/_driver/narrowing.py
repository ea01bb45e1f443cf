"""Where an engine is right only in float32, finds how much of it may go back to the lower precision."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable

from .._base.errors import ConversionError
from .._build.building import Build
from .._build.request import Request
from .._numerics import is_product
from .attempts import Attempts
from .precautions import with_precautions, with_safeguards

_MOST_BUILDS = 6  # each may take minutes


def narrowed(wrong: Request, verified: Callable[[Build], Build]) -> Build | None:
    """A right engine that keeps only some submodules in float32, or else one in half in the place of INT8."""

    def right(request: Request, prepared: Callable[[Request], Request] = with_safeguards) -> Build | None:
        try:
            return Attempts(verified, is_trial=True).first_sound(prepared(request))
        except ConversionError:
            return None

    found = None if wrong.options.use_onnx else _bisected(wrong, right)
    if found is None and wrong.calibration and wrong.options.fp16_mode:
        return right(replace(wrong.changed(int8_mode=False), calibration=None), with_precautions)
    return found


def _bisected(request: Request, right: Callable[[Request], Build | None]) -> Build | None:
    """Gives ever smaller stretches of a float32 model back to the lower precision, while the engine stays right."""
    parts = _parts(request)
    kept, best, builds = set(range(len(parts))), None, 0
    at_fault = [range(len(parts))]  # each is known to hold some part that must be kept
    while at_fault and len(stretch := at_fault.pop(0)) > 1:
        halves = [stretch[: len(stretch) // 2], stretch[len(stretch) // 2 :]]
        for half in halves:
            if (builds := builds + 1) > _MOST_BUILDS:
                return best
            names = {name for number in kept.difference(half) for name in parts[number]}
            if found := right(replace(request, kept=request.kept | names)):
                kept, best = kept.difference(half), found
                halves.remove(half)
                break
        at_fault = sorted([*at_fault, *halves], key=len, reverse=True)
    return best


def _parts(request: Request) -> list[list[str]]:
    """The submodules in the order in which they run. Each part has one with a product, and those that follow it."""
    nodes = [node for node in request.captured.graph.nodes if node.location.submodule not in request.kept]
    with_products = {node.location.submodule for node in nodes if is_product(node)}
    parts: list[list[str]] = [[]]
    for name in dict.fromkeys(node.location.submodule for node in nodes):
        if name in with_products and not with_products.isdisjoint(parts[-1]):
            parts.append([])
        parts[-1].append(name)
    return parts
