"""Finds an engine that agrees with eager, in the place of one that does not, or raises."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field, replace
from typing import Any, Callable, Sequence

from .. import _trt
from .._base.errors import ConversionError
from .._capture import Capture
from .._numerics.sums.products import is_product
from ..trt_module import TRTModule
from .building import Built
from .request import Request

_MOST_NARROWING_BUILDS = 6  # each may take minutes
_ADVICE = (
    "The fault may lie in an earlier line, in a custom converter or in TensorRT, whose builder errs most with "
    "dynamic shapes. torch2trt.diagnose(model, inputs, ...), with the same options, finds the first operation that "
    "goes wrong. verify=False skips this check."
)


@dataclass(frozen=True)
class Attempt:
    """One build, and what its check found."""

    request: Request  # after the build's own fallbacks, which a further build must not undo
    module: TRTModule | None  # None if it is wrong
    mismatch: str = ""
    other_routes: dict[str, Any] = field(default_factory=dict)
    is_rounded: bool = False


def other_routes(request: Request, built: Built) -> dict[str, Any]:
    """The arguments that avoid what this engine took on trust, unless the user asked for it."""
    if request.options.use_onnx:
        return {}
    may_resize = request.options.resize == "auto" and _trt.count_layers(built.network, "RESIZE")
    may_unplug = built.has_plugins and not request.demands_plugins
    return {**({"resize": "exact-layers"} if may_resize else {}), **({"plugins": False} if may_unplug else {})}


def cured(first: Attempt, captured: Capture, attempt: Callable[[Request], Attempt]) -> TRTModule:
    request = first.request
    text = f"The engine that {_trt.version()} built for {request.model_name} differs from eager {first.mismatch}"
    search = _Search(captured, attempt)
    found = search.cure_for(first)
    if found is None or found.module is None:
        tried = [f"It is no better with {_changes(request, other)}." for other in search.failed]
        raise ConversionError("\n".join([text, *tried, _ADVICE]))
    warnings.warn(
        f"{text}\nWith {_changes(request, found.request)} it agrees, so that engine is returned.", stacklevel=5
    )
    return found.module


class _Search:
    def __init__(self, captured: Capture, attempt: Callable[[Request], Attempt]) -> None:
        self._captured, self._attempt = captured, attempt
        self.failed: list[Request] = []

    def cure_for(self, first: Attempt) -> Attempt | None:
        """Plain float32 is the last resort. But it is built early, since if it is wrong no part of it can help."""
        request = first.request.changed(**first.other_routes)
        if first.other_routes and (found := self._right(request)):
            return found
        if not first.is_rounded or request.placement:  # a DLA has no float32
            return None
        if not request.options.fp16_mode and not request.calibration:
            return self._with_all_sums_widened(request)
        plain = replace(request.changed(fp16_mode=False, int8_mode=False), calibration=None)
        if (exact := self._right(plain)) is None:
            return None
        narrowed = None if request.options.use_onnx else self._narrowed(request)
        if narrowed is None and request.calibration and request.options.fp16_mode:
            narrowed = self._right(plain.changed(fp16_mode=True).with_sums_chosen(self._captured))
        return narrowed or exact

    def _with_all_sums_widened(self, request: Request) -> Attempt | None:
        """For a model that is half in eager, which adds in float32."""
        products = [node.location for node in self._captured.graph.nodes if is_product(node)]
        if not products or request.options.use_onnx or request.options.widen_sums is False:
            return None
        return self._right(replace(request.changed(widen_sums=True), to_widen=products))

    def _narrowed(self, request: Request) -> Attempt | None:
        """Gives ever smaller stretches of a float32 model back to the lower precision, while the engine stays right."""
        parts = _parts(self._captured, request)
        kept, best, builds = set(range(len(parts))), None, 0
        at_fault = [range(len(parts))]  # each is known to hold some part that must be kept
        while at_fault and len(stretch := at_fault.pop(0)) > 1:
            halves = [stretch[: len(stretch) // 2], stretch[len(stretch) // 2 :]]
            for half in halves:
                if (builds := builds + 1) > _MOST_NARROWING_BUILDS:
                    return best
                names = {name for number in kept.difference(half) for name in parts[number]}
                if found := self._right(replace(request, kept=request.kept | names)):
                    kept, best = kept.difference(half), found
                    halves.remove(half)
                    break
            at_fault = sorted([*at_fault, *halves], key=len, reverse=True)
        return best

    def _right(self, request: Request) -> Attempt | None:
        try:
            found = self._attempt(request.with_safeguards(self._captured))
        except ConversionError:
            found = None
        if found is not None and found.module is not None:
            return found
        self.failed.append(request)
        return None


def _parts(captured: Capture, request: Request) -> list[list[str]]:
    """The submodules in the order in which they run. Each part has one with a product, and those that follow it."""
    nodes = [node for node in captured.graph.nodes if node.location.submodule not in request.kept]
    with_products = {node.location.submodule for node in nodes if is_product(node)}
    parts: list[list[str]] = [[]]
    for name in dict.fromkeys(node.location.submodule for node in nodes):
        if name in with_products and not with_products.isdisjoint(parts[-1]):
            parts.append([])
        parts[-1].append(name)
    return parts


def _changes(before: Request, after: Request) -> str:
    """As the user would ask for them, to save the search next time."""
    old, new = before.options.keywords(), after.options.keywords()
    changes = [f"{name}={value!r}" for name, value in new.items() if value is not old[name]]
    if after.kept != before.kept:
        changes.append(_kept_text(sorted(after.kept)))
    return " and ".join(changes)


def _kept_text(names: Sequence[str]) -> str:
    """keep_float32 takes a submodule with its children, so it has no name for the model's own lines."""
    named = [name for name in names if name and not any(name.startswith(f"{other}.") for other in names)]
    return " and ".join(
        [f"keep_float32={named!r}"] * bool(named) + ["float32 in the model's own forward"] * ("" in names)
    )
