"""`torch2trt bench`."""

from __future__ import annotations

import argparse
import time
from functools import partial
from typing import Any, Callable

import numpy as np
import torch

from .._base.errors import tensor_text
from .._capture import state_of
from .._capture.inputs import within_limits
from .._capture.locations import call_model
from .._ir.structure import Structure
from ..trt_module import TRTModule
from . import machine, models, samples, saved
from .outcome import Failure, Outcome

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def run(options: argparse.Namespace) -> Outcome:
    if not options.model and (options.weights or options.weights_key or options.pretrained or options.model_arg):
        raise Failure("To time eager PyTorch too, name the model after the file.")
    file = saved.read(options.file)
    machine.need_gpu("Timing an engine")
    signature = file.load()
    inputs = samples.for_engine(options, signature)
    if inputs is None:
        inputs = samples.structure_of(signature).unflatten(within_limits(signature, samples.random(signature.inputs)))
    subjects = {"engine": file.module(), **({"eager": models.load(options)} if options.model else {})}
    times = {}
    for name, subject in subjects.items():
        with models.users_code(f"Running {options.model if name == 'eager' else 'the engine'}", and_ours=True):
            times[name] = _milliseconds(subject, inputs, options, _reset_of(subject, inputs, file))
    facts: dict[str, Any] = {
        "gpu": torch.cuda.get_device_name(),
        "inputs": [tensor_text(x.dtype, x.shape) for x in Structure.of(inputs, "inputs")[1]],
        "warmup": options.warmup,
        "runs": options.runs,
        "milliseconds": times,
        "speedup": times["eager"]["p50"] / times["engine"]["p50"] if options.model else None,
    }
    lines = [
        f"{', '.join(facts['inputs'])} on {facts['gpu']}: {options.runs} calls after {options.warmup} to warm up\n",
        "ms".ljust(8) + "".join(f"{label:>10}" for label in times["engine"]),
        *(name.ljust(8) + "".join(f"{value:10.3f}" for value in row.values()) for name, row in times.items()),
    ]
    if options.model:
        lines.append(f"\nAt the median, the engine is {facts['speedup']:.2f} times as fast as eager.")
    return Outcome("\n".join(lines), facts)


def _reset_of(subject: Any, inputs: Any, file: saved.Saved) -> Callable[[], None] | None:
    """So many calls would fill a cache, so each starts from the same state."""
    if not file.engine.initial_state:
        return None
    if isinstance(subject, TRTModule):
        return partial(subject.set_state, subject.get_state())
    slots = state_of(subject, *Structure.of(inputs, "inputs"))

    def reset() -> None:
        for slot in slots:
            slot.put(slot.original.clone())

    return reset


def _milliseconds(
    subject: Any, inputs: Any, options: argparse.Namespace, reset: Callable[[], None] | None
) -> dict[str, float]:
    """Percentiles and the mean of the time from a call until the GPU has finished it."""
    times = []
    with torch.no_grad():
        torch.cuda.synchronize()
        for _ in range(options.warmup + options.runs):
            if reset:
                reset()
                torch.cuda.synchronize()
            start = time.perf_counter()
            call_model(subject, inputs)
            torch.cuda.synchronize()
            times.append((time.perf_counter() - start) * 1000)
    del times[: options.warmup]
    ranked = {label: float(np.percentile(times, share)) for label, share in _PERCENTILES.items()}
    return {**ranked, "mean": float(np.mean(times))}
