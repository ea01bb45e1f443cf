"""Takes a model through the stages: capture, precautions, network, engine, and the comparison with eager."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import torch

from .. import _trt
from .._base.errors import ConversionError, WrongEngine, report, warn_caller
from .._build.building import Build
from .._build.definition import Definition, define
from .._build.dla import NoDLA
from .._build.dla_forecast import forecast
from .._build.request import Request
from .._ir.options import Options
from .._lower.unconvertible import check
from .._rewrite import simplified
from .._runtime import Engine
from .._safety.rows import why_rows_may_mix
from .attempts import Attempts
from .narrowing import narrowed
from .opening import opened
from .precautions import with_precautions, with_safeguards
from .recipe import Recipe
from .verification import verifier

_ADVICE = (
    "The fault may lie in an earlier line, in a custom converter or in TensorRT, whose builder errs most with "
    "dynamic shapes. torch2trt.diagnose(model, inputs, ...), with the same options, finds the first operation that "
    "goes wrong. verify=False skips this check."
)


def convert(model: Any, inputs: Any, options: Options) -> Engine:
    with opened(model, inputs, options) as request:
        attempts = Attempts(verifier(request))
        try:
            build = attempts.first_sound(with_precautions(request))
        except ConversionError:
            if not attempts.mismatch:
                raise
            first, *others = attempts.failed
            tried = [f"It is no better with {_changes(first, other)}." for other in others]
            raise WrongEngine("\n".join([attempts.mismatch, *tried, _ADVICE])) from None
        build = _in_the_place_of_a_wrong_one(build, attempts) if attempts.mismatch else build
        build.engine.recipe = vars(Recipe.of(build)) if options.refittable else None
        engine = finished(build.engine, request)
    if not options.plugins and options.resize != "plugin" and any(each.route == "plugin" for each in engine.routes):
        _tell_of_the_library()
    return engine


def finished(engine: Engine, request: Request) -> Engine:
    assert engine.signature
    engine.signature = replace(engine.signature, mixes_rows=why_rows_may_mix(request.captured, request.ports))
    return engine if request.options.keep_network else replace(engine, network=None, borrowed=None)


def rehearse_conversion(model: Any, inputs: Any, options: Options) -> str:
    """Raises what `convert` would raise before its build, and otherwise says how far the model was checked."""
    # The cache's key would hash every weight, and the plugins' probes would build engines.
    with opened(model, inputs, replace(options, build_cache=False, int8_calib_cache=None), builds=False) as request:
        request = request.changed(plugins=False, resize=options.resize.replace("plugin", "auto"))
        simple = simplified(request.captured)  # a decomposition may bring in float64
        if options.use_onnx or any(x.dtype == torch.float64 for x in simple.graph.used_values()):
            with_safeguards(request)  # for these alone, its trials may refuse the model
        if _trt.can_define_networks():
            try:
                made = _defined(request)
            except NoDLA:
                made = _defined(replace(request, placement=None))
            verdict = f"{request.model_name} converts to a network for {_trt.version()}. It was not built."
            return f"{verdict}\n{forecast(made, request.placement)}" if request.placement else verdict
        if problems := [*check(simple.graph).values(), *simple.problems, *request.captured.problems]:
            raise report(request.model_name, problems)
    return (
        f"Every operation in {request.model_name} has a converter. "
        "Checking their arguments too needs a GPU, or: pip install tensorrt-rtx"
    )


def _defined(request: Request) -> Definition:
    with request.typing(), _trt.listening() as messages:
        return define(request, messages, builds=False)


@functools.lru_cache(maxsize=None)
def _tell_of_the_library() -> None:
    warn_caller(
        "This engine uses torch2trt's plugins, so it needs libtorch2trt_ops.so wherever it runs. TRTModule sees to "
        "that. C++, DeepStream and Triton must load the library before the engine: converted.export(folder) writes "
        "both. Pass plugins=False for an engine that needs no library, or plugins=True to do without this message."
    )


def _in_the_place_of_a_wrong_one(build: Build, attempts: Attempts) -> Build:
    first, last = attempts.failed[0], attempts.failed[-1]
    if last.lowers_precision and not build.request.lowers_precision:
        build = narrowed(last, attempts.verified) or build
    warn_caller(f"{attempts.mismatch}\nWith {_changes(first, build.request)} it agrees, so that engine is returned.")
    return build


def _changes(before: Request, after: Request) -> str:
    """As the user would ask for them, to save the search next time."""
    old, new = before.options.keywords(), after.options.keywords()
    changes = [f"{name}={value!r}" for name, value in new.items() if value is not old[name]]
    if after.options.rounds_in_floats != before.options.rounds_in_floats:
        changes.append("its fake quantisation in floats")
    if after.kept != before.kept:
        # keep_float32 takes a submodule with its children, so it has no name for the model's own lines.
        kept = sorted(after.kept)
        named = [name for name in kept if name and not any(name.startswith(f"{other}.") for other in kept)]
        changes += [f"keep_float32={named!r}"] * bool(named) + ["float32 in the model's own forward"] * ("" in kept)
    return " and ".join(changes)
