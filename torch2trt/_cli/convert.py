"""`torch2trt convert`."""

from __future__ import annotations

import argparse
import contextlib
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

from .. import _trt
from .._base import files
from .._base.capacity import is_out_of_memory
from .._base.errors import ConversionError, FailsInEager, WrongEngine, warn_caller
from .._ir.options import Options
from .._ir.pixels import Scaling
from .._ir.ports import Input
from .._ir.signature import LENGTHS_OUTPUT
from .._runtime import Names
from .._runtime.export import deepstream
from .._trt.plugins import library
from ..torch2trt import torch2trt
from ..trt_module import TRTModule, engine_of
from . import inspect, machine, models, names, output, samples, saved, settings
from .data import scaling_of
from .outcome import Exit, Failure, Outcome, failing_on


def run(options: argparse.Namespace) -> Outcome:
    path, kind = output.prepared(options)
    if options.refittable and kind != "checkpoint":
        raise Failure("Only a checkpoint can be refitted. Write name.pth, from which refit writes any other --output.")
    arguments = settings.before_the_model(options)
    if len(options.profile or ()) > 1 and (options.triton is not None or options.deepstream):
        raise Failure("Triton and DeepStream get one range of shapes. Give it with --shape, in place of --profile.")
    exporting = serving(options, lambda: samples.ports_of(arguments))
    need_builder(options.target)
    model = models.load(options)
    arguments.update(settings.for_devices(options, model))
    was_calibrated = Options(int8_calib_cache=(cache := options.calibration_cache)).has_saved_calibration()
    module = converted(model, **arguments)
    names.tell_which_got_which(options, module, arguments["inputs"])
    if was_calibrated and options.calibration:
        warn_caller(f"The ranges come from {cache}, not from {options.calibration}. Delete the cache to renew them.")
    return written(module, path, kind, exporting, options)


def written(
    module: TRTModule, path: Path, kind: str, exporting: dict[str, Any], options: argparse.Namespace
) -> Outcome:
    engine, data = engine_of(module), bytes(module.engine.serialize())
    facts = inspect.facts_of(saved.Saved(path, kind, None, data, engine, Names.of(engine.signature)))
    output.check(path, kind, options.triton)  # a file may have come during the build
    if kind == "export":
        with failing_on(ValueError, code=Exit.REFUSED):
            facts["path"] = str(module.export(path, **exporting))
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
    facts["refittable"] &= kind == "checkpoint"
    is_compared = options.verify and not engine.target
    ending = "It was compared with eager on this GPU." if is_compared else "The engine was built, but not run."
    return Outcome(f"{inspect.text_of(facts)}\n\n{ending}", {**facts, "compared_with_eager": is_compared})


def serving(options: argparse.Namespace, ports: Callable[[], Sequence[Input]]) -> dict[str, Any]:
    """The arguments of `export`."""
    if options.triton is None and not options.triton_checks:
        raise Failure("--no-triton-checks has no effect without --triton.")
    if not options.deepstream:
        return {"triton": options.triton, "triton_checks": options.triton_checks}
    scaling = scaling_of(options, "--deepstream")
    with failing_on(TypeError, ValueError):
        deepstream.check_inputs(ports(), Scaling.of(scaling))
    return {"deepstream": scaling}


def need_builder(target: str | None) -> None:
    machine.need_tensorrt()
    with failing_on(ConversionError, ValueError, code=Exit.USAGE if _trt.can_define_networks() else Exit.UNAVAILABLE):
        _trt.resolve_target(target)


def converted(model: Any, **arguments: Any) -> TRTModule:
    with exit_codes():
        return torch2trt(model, **arguments)


@contextlib.contextmanager
def exit_codes() -> Iterator[None]:
    """For each error of a conversion."""
    try:
        yield
    except (ConversionError, TypeError, ValueError, ImportError) as error:
        raise Failure(str(error), _exit_for(error)) from error


def _exit_for(error: Exception) -> Exit:
    cause = error.__cause__ if isinstance(error, ConversionError) else None
    if isinstance(error, ImportError) or isinstance(cause, library.Unavailable) or is_out_of_memory(cause):
        return Exit.UNAVAILABLE
    if isinstance(error, (TypeError, ValueError, FailsInEager)):
        return Exit.USAGE
    return Exit.MISMATCH if isinstance(error, WrongEngine) else Exit.REFUSED
