"""`torch2trt convert`."""

from __future__ import annotations

import argparse
from typing import Any

from .. import _trt
from .._base import files
from .._base.capacity import is_out_of_memory
from .._base.errors import ConversionError, FailsInEager, WrongEngine, warn_caller
from .._ir.signature import LENGTHS_OUTPUT
from .._runtime import Names
from .._trt.plugins import library
from ..torch2trt import torch2trt
from ..trt_module import TRTModule, engine_of
from . import inspect, machine, models, output, samples, saved
from .outcome import Exit, Failure, Outcome, failing_on

_PASSED_ON = (
    *("keep_float32", "widen_sums", "resize", "plugins", "target", "verify"),
    *("workspace_limit", "optimization_level", "for_profiling"),
)


def run(options: argparse.Namespace) -> Outcome:
    path, kind = output.chosen(options.output)
    output.check(path, kind)
    if options.keep_float32 and not options.fp16:
        raise Failure("--keep-float32 has no effect without --fp16.")
    arguments = samples.for_conversion(options)
    need_builder(options.target)
    arguments.update({name: getattr(options, name) for name in _PASSED_ON}, fp16_mode=options.fp16)
    module = converted(models.load(options), **arguments)
    engine, data = engine_of(module), bytes(module.engine.serialize())
    facts = inspect.facts_of(saved.Saved(path, kind, None, data, engine, Names.of(engine.signature)))
    output.check(path, kind)  # a file may have come during the build
    if kind == "export":
        module.export(path)
    elif kind == "checkpoint":
        module.save(path)
    else:
        files.write(path, data)
        is_padded = any(y["name"] == LENGTHS_OUTPUT for y in facts["outputs"])
        if engine.initial_state:
            warn_caller("This engine's caller must carry its state. An export, -o folder/, has the first values.")
        if facts["checks"] or facts["conditions"] or facts["limits"] or is_padded:
            warn_caller("This engine's caller has checks to make. An export, -o folder/, lists them.")
    del facts["format_version"]
    is_compared = options.verify and not engine.target
    ending = "It was compared with eager on this GPU." if is_compared else "The engine was built, but not run."
    return Outcome(f"{inspect.text_of(facts)}\n\n{ending}", {**facts, "compared_with_eager": is_compared})


def need_builder(target: str | None) -> None:
    machine.need_tensorrt()
    with failing_on(ConversionError, ValueError, code=Exit.USAGE if _trt.can_define_networks() else Exit.UNAVAILABLE):
        _trt.resolve_target(target)


def converted(model: Any, **arguments: Any) -> TRTModule:
    """`torch2trt()`, with an exit code for each of its errors."""
    try:
        return torch2trt(model, **arguments)
    except (ConversionError, TypeError, ValueError, ImportError) as error:
        raise Failure(str(error), _exit_for(error)) from error


def _exit_for(error: Exception) -> Exit:
    cause = error.__cause__ if isinstance(error, ConversionError) else None
    if isinstance(error, ImportError) or isinstance(cause, library.Unavailable) or is_out_of_memory(cause):
        return Exit.UNAVAILABLE
    if isinstance(error, (TypeError, ValueError, FailsInEager)):
        return Exit.USAGE
    return Exit.MISMATCH if isinstance(error, WrongEngine) else Exit.REFUSED
