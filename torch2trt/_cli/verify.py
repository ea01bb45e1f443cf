"""`torch2trt verify`."""

from __future__ import annotations

import argparse
from dataclasses import replace
from typing import Any

import torch

from .. import _trt, verify
from .._base.errors import dtype_name, tensor_text
from .._ir.signature import LENGTHS_OUTPUT, Signature
from ..trt_module import TRTModule, engine_of
from . import convert, machine, models, samples, saved
from .outcome import Exit, Failure, Outcome

_NOT_RUN = (
    "There is no GPU, so THE SAVED ENGINE WAS NOT RUN. This does not show that {} is right, or has these weights.\n"
    "The model was converted afresh, with default options but for the precision and shapes, and evaluated."
)


def run(options: argparse.Namespace) -> Outcome:
    file = saved.read(options.file)
    machine.need_tensorrt()
    is_run = _trt.has_gpu()
    model, module, inputs = (_on_the_gpu if is_run else _afresh)(file, options)
    signature = engine_of(module).signature
    if options.inputs and options.inputs.is_dir():
        inputs = samples.Folder(options, signature.without_state() if signature else file.load())
    with models.users_code(f"Verifying {options.model}", and_ours=True):
        report = verify(model, module, inputs)
    found = report.to_dict()
    if all(call["skipped"] for call in found["calls"]):
        raise Failure(f"{report}\nIf this is the engine's model, give it real values with --inputs.")
    text = str(report) if is_run else f"{report}\n\n{_NOT_RUN.format(file.path)}"
    facts = {"agrees": bool(report), "saved_engine_was_run": is_run, "report": found}
    return Outcome(text, facts, Exit.OK if report else Exit.MISMATCH)


def _on_the_gpu(file: saved.Saved, options: argparse.Namespace) -> tuple[Any, TRTModule, Any]:
    signature = file.load()
    if file.engine.signature is None:
        if any(port.name == LENGTHS_OUTPUT for port in signature.outputs):
            raise Failure(f"{file.path} gives padded results, which only a checkpoint cuts to length. Verify that.")
        if file.manifest and file.manifest.get("state"):
            raise Failure(f"{file.path} has state, which only a checkpoint carries from call to call. Verify that.")
        # TensorRT 8 takes int32 where the model takes int64, and only a checkpoint records that.
        ports = [replace(x, dtype=torch.int64) if x.dtype == torch.int32 else x for x in signature.inputs]
        inputs = samples.asked_for(options, replace(signature, inputs=ports))
    else:
        inputs = samples.for_engine(options, signature)
    return models.load(options), file.module(), inputs


def _afresh(file: saved.Saved, options: argparse.Namespace) -> tuple[Any, TRTModule, Any]:
    """With the shapes and precision that the file records."""
    file.check_header()
    signature = file.engine.signature and file.engine.signature.without_state()
    convert.need_builder(None)
    if signature is None:
        if not (options.shape or options.inputs):
            raise Failure(
                f"There is no GPU to run {file.path}. To convert the model afresh and evaluate that instead, "
                "give --shape or --inputs.",
                Exit.UNAVAILABLE,
            )
        arguments = samples.for_conversion(options)
        inputs = arguments["inputs"] if options.inputs else None
    elif signature.precision == "int8":
        raise Failure("Verifying an INT8 engine needs a GPU: its calibration cannot be repeated.", Exit.UNAVAILABLE)
    else:
        inputs = samples.for_engine(options, signature)
        # The model may not accept random values.
        usual = [port.in_profile(0) for port in signature.inputs]
        tensors = signature.tensors_of(inputs) if options.inputs else samples.random(usual)
        arguments = samples.as_recorded(signature, tensors)
        arguments.update(fp16_mode=signature.precision == "half")
    model = models.load(options)
    module = convert.converted(model, **arguments)
    if signature and (fresh := engine_of(module).signature):
        _check_results_are_alike(signature, fresh.without_state(), f"{file.path} is not an engine of {options.model}")
    return model, module, inputs


def _check_results_are_alike(recorded: Signature, fresh: Signature, verdict: str) -> None:
    """Their dtypes and fixed lengths are all that tells another model's checkpoint with no GPU."""
    sides = [_results(side, bool(recorded.output_shapes)) for side in (recorded, fresh)]
    if sides[0] != sides[1]:
        raise Failure(f"{verdict}: it gives {', '.join(sides[0])}, and the model {', '.join(sides[1])}.", Exit.MISMATCH)


def _results(signature: Signature, with_shapes: bool) -> list[str]:
    if not with_shapes:
        return [dtype_name(port.dtype) for port in signature.outputs]
    shapes = [[length if isinstance(length, int) else "?" for length in shape] for shape in signature.output_shapes]
    return [tensor_text(port.dtype, shape) for port, shape in zip(signature.outputs, shapes)]
