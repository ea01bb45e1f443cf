"""Takes a model through the stages: capture, rewrite, check, lower, build and verify."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from .. import _trt
from .._base.errors import report
from .._build.definition import define
from .._capture import Capture
from .._ir.options import Options
from .._lower.unconvertible import check
from .._rewrite import simplified
from .._runtime.executor import Executor
from ..trt_module import TRTModule
from . import arguments
from .building import Built, built_from
from .fallbacks import Attempt, cured, other_routes
from .request import Request
from .verification import Check, Engine, first_mismatch, replays_alike, rounding_of


def convert(model: Any, inputs: Any, options: Options) -> TRTModule:
    request = Request.of(model, inputs, options)
    target = _trt.resolve_target(options.target)
    arguments.check_devices(model, request.ports, request.samples, target)
    with request.on_its_device(), request.typing(), _trt.listening(options.log_level) as messages:
        request, captured = request.with_capture()
        return _verified(request.with_safeguards(captured).with_sums_chosen(captured), captured, target, messages)


def rehearse_conversion(model: Any, inputs: Any, options: Options) -> str:
    """Raises what `convert` would raise before its build, and otherwise says how far the model was checked."""
    # The cache's key would hash every weight, and the plugins' probes would build engines.
    request = Request.of(model, inputs, replace(options, build_cache=False, int8_calib_cache=None)).without_plugins()
    with request.on_its_device():
        request, captured = request.with_capture()
        if _trt.can_define_networks():
            with request.typing(), _trt.listening(options.log_level) as messages:
                define(request, captured, None, messages, is_for_this_gpu=False)
            return f"{request.model_name} converts to a network for {_trt.version()}. It was not built."
        simple = simplified(captured)
        if problems := [*check(simple.graph).values(), *simple.problems, *captured.problems]:
            raise report(request.model_name, problems)
    return (
        f"Every operation in {request.model_name} has a converter. "
        "Checking their arguments too needs a GPU, or: pip install tensorrt-rtx"
    )


def _verified(request: Request, captured: Capture, target: str | None, messages: list[str]) -> TRTModule:
    has_saved_ranges = request.options.has_saved_calibration()  # a build may write it

    def attempt(asked: Request) -> Attempt:
        messages.clear()
        built = built_from(asked, captured, target, messages)
        module, asked = TRTModule._from_built(built, asked.options.keep_network), replace(asked, options=built.options)
        if not asked.options.verify or (engine := _engine_to_verify(built, module)) is None:
            return Attempt(asked, module)
        is_left_to_the_builder = asked.options.use_onnx or asked.calibrates or asked.placement
        rounding = rounding_of(built.signature.precision or "", bool(built.is_rounded and is_left_to_the_builder))
        check = Check(captured, built.signature, rounding, request.calibration, has_saved_ranges)
        if mismatch := first_mismatch(engine, check):
            return Attempt(asked, None, mismatch, other_routes(asked, built), built.is_rounded)
        del engine  # and its context, before another is made
        if built.signature.is_replayable and (calls := _plain_and_replayed(built, module)):
            built.signature.is_replayable = replays_alike(*calls, check)
        return Attempt(asked, module)

    first = attempt(request)
    return cured(first, captured, attempt) if first.module is None else first.module


def _engine_to_verify(built: Built, module: TRTModule) -> Engine | None:
    calls = _plain_and_replayed(built, module)
    return calls[0] if calls else None


def _plain_and_replayed(built: Built, module: TRTModule) -> tuple[Engine, Engine] | None:
    """With a context of their own, which is freed afterwards. None for an engine that is not for this GPU."""
    if built.target:
        return None
    executor = Executor(module.engine, built.signature, built.device)
    return partial(executor, cuda_graphs=False), executor.replayed
