"""Gets an engine for a captured model: from the cache, from the builder, or by a fallback if the build fails."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from .. import _trt
from .._base.errors import BuildError
from .._build import engine_cache, faults, tf32, timing_cache
from .._build.builder import build
from .._build.definition import Definition, define
from .._capture import Capture
from .._ir.options import Options
from .._ir.signature import shown_shape
from .._lower import Step
from .._runtime.plan import Plan
from .._trt.weak_typing import UnsafeInHalf
from .request import Request


@dataclass
class Built(Definition):
    """A definition, and the engine that came of it."""

    plan: Any = None
    target: str | None = None
    device: torch.device = field(default_factory=partial(torch.device, "cpu"))
    options: Options = field(default_factory=Options)  # after any fallback, which a further build must not undo

    @property
    def is_rounded(self) -> bool:
        return self.signature.precision in ("half", "int8")


def built_from(
    request: Request, captured: Capture, target: str | None, messages: list[str], may_leave_half: bool = True
) -> Built:
    """Without `may_leave_half`, the engine is one of many that look into another, so its failure is not looked into."""
    with request.typing():
        made = _defined(request, captured, target, messages)
        try:
            plan = _plan(request, made, messages)
        except BuildError as error:
            if (fallback := _fallback(request, captured, made, error, may_leave_half)) is None:
                lines = faults.named_lines(str(error), made.network, made.steps)
                if not lines and may_leave_half and not isinstance(error, UnsafeInHalf):
                    lines = _searched_lines(request, captured, target)
                error.args = (f"{error}{lines}",)
                raise
        else:
            return Built(**vars(made), plan=plan, target=target, device=request.device, options=request.options)
    del made  # its weights
    messages.clear()
    return built_from(fallback, captured, target, messages, may_leave_half)


def _defined(request: Request, captured: Capture, target: str | None, messages: list[str]) -> Definition:
    has_tf32, allowed = tf32.is_available(target, request.device), tf32.Allowed.in_eager(captured.graph)
    if has_tf32 and not (request.options.fp16_mode or request.options.use_onnx or request.calibration):
        captured = tf32.with_exact_products(captured, allowed)
    made = define(request, captured, target, messages, is_for_this_gpu=target is None)
    uses_tf32 = has_tf32 and tf32.switch_on_if_harmless(made.config, made.network, made.steps, allowed)
    floats = "half" if made.uses_half else "tf32" if uses_tf32 else "float32"
    precision = floats if request.calibration is None else "int8"
    shapes = [shown_shape(y.shape, request.ports) for y in captured.graph.outputs]
    made.signature = replace(made.signature, precision=precision, output_shapes=shapes)
    return made


def _fallback(
    request: Request, captured: Capture, made: Definition, error: BuildError, may_leave_half: bool
) -> Request | None:
    """What to try after a failed build, if anything."""

    def without(what: str, fallback: Request) -> Request:
        warnings.warn(f"torch2trt tries again without {what}, because {error}", stacklevel=1)
        return fallback

    if isinstance(error, UnsafeInHalf) and request.options.fp16_mode and may_leave_half:
        return without("fp16_mode", request.changed(fp16_mode=False))
    avoided = request.options.unbuilt_resizes
    resizes = {step.location for step in made.steps if _has_resize_layer(made.network, step)} - avoided
    named = resizes & {step.location for step in faults.named_steps(str(error), made.network, made.steps)}
    if named:  # the routes say so. One at a time, a decoder would be built again for each of its resizes
        return request.changed(unbuilt_resizes=avoided | (resizes if avoided else named))
    if made.has_plugins and not request.demands_plugins:  # the library must never stop a model from converting
        return without("its plugins", request.without_plugins())
    if request.may_leave_the_calibrator:
        return without("TensorRT's calibrator", request.changed(int8_route="qdq"))
    if resizes and not isinstance(error, UnsafeInHalf):
        return request.changed(unbuilt_resizes=avoided | resizes)
    return None


def _has_resize_layer(network: Any, step: Step) -> bool:
    return any(_trt.layer_type(network.get_layer(index)) == "RESIZE" for index in step.layers)


def _searched_lines(request: Request, captured: Capture, target: str | None) -> str:
    if request.options.use_onnx:  # the exporter takes only the whole model
        return ""
    # A part must touch neither the caches, which are for whole models, nor diagnose's record of the whole.
    trial = replace(request, on_lowered=None).changed(output_names=None, int8_calib_cache=None, build_cache=False)

    def builds(part: Capture) -> bool:
        with _trt.listening() as messages:
            defined = _defined(trial, part, target, messages)
            try:
                _plan(trial, defined, messages)
            except BuildError:
                return False
        return True

    return faults.searched_lines(captured, builds)


def _plan(request: Request, made: Definition, messages: list[str]) -> Any:
    """The serialised engine, from the cache if it is there."""

    def make_plan() -> Any:
        parts = made.builder, made.network, made.config, made.pins_half
        with made.around_the_build():
            return build(*parts, request.model_name, messages, request.caches_timings, made.borrowed)

    if made.digest is None:
        return make_plan()
    setting = timing_cache.setting(made.config), request.options.for_profiling
    key = engine_cache.fingerprint(made.digest, request.ports, made.network, setting)
    return engine_cache.saved_or_built(key, make_plan, _loads)


def _loads(saved: Any) -> bool:
    """The key cannot cover all that TensorRT checks, such as the driver, or a patched library with the same version."""
    if not _trt.has_gpu():
        return True
    try:
        with _trt.muted():
            Plan(saved).load()
    except RuntimeError:
        return False
    return True
