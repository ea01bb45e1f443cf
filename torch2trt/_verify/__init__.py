"""Verify: runs a new engine on the inputs that capture gave to eager. TensorRT's builder can itself be wrong."""

from __future__ import annotations

import textwrap
from typing import Any, Callable, Sequence

import torch

from .._capture import Capture
from .._capture.rehearsal import Run, is_varied
from .._capture.replay import run_graph
from .._int8.batches import Batches
from .._signature import Signature, axis_lengths
from .findings import COARSE_NOISE, FINE_NOISE, INT8_NOISE, compare

Engine = Callable[[Sequence[Any]], Any]  # takes a call's arguments in order


def first_mismatch(
    engine: Engine, signature: Signature, captured: Capture, is_rounded: bool, calibration: Batches | None
) -> str | None:
    """Says where the engine differs from eager by more than rounding explains. `is_rounded` is for half precision."""
    if calibration:  # random values may lie outside the calibrated ranges
        runs, noise = [_calibration_run(captured, calibration)], INT8_NOISE
    else:
        is_coarse = is_rounded or may_use_tf32(captured.runs[0].inputs[0].device)
        runs, noise = captured.runs, COARSE_NOISE if is_coarse else FINE_NOISE
    names = [port.name for port in signature.outputs]
    for run in runs:
        if run is runs[0] and not is_varied(run.inputs):
            continue  # it ties everywhere
        try:
            results = _results(engine, signature, run)
        except (OverflowError, ValueError, IndexError):
            continue  # a call that fails and says why is no wrong result, and the user's inputs may never do this
        if faulty := [finding for finding in compare(captured, run, names, results, noise) if not finding.agrees]:
            shapes = ", ".join(str(tuple(x.shape)) for x in run.inputs)
            lines = [f"{finding}. It is computed {finding.location.with_source()}" for finding in faulty]
            return f"on {run.label}, {shapes}:\n" + textwrap.indent("\n".join(lines), "  ")
    return None


def _calibration_run(captured: Capture, calibration: Batches) -> Run:
    inputs = calibration[0]
    lengths = axis_lengths(calibration.ports, [x.shape for x in inputs])
    outputs = run_graph(captured.graph, inputs, lengths, captured.custom_calls)
    count = len(outputs) - len(captured.written_inputs)
    written = dict(zip(captured.written_inputs, outputs[count:]))
    inputs_after = [written.get(number, x) for number, x in enumerate(inputs)]
    return Run("the first calibration batch", inputs, lengths, results=outputs[:count], inputs_after=inputs_after)


def _results(engine: Engine, signature: Signature, run: Run) -> list[torch.Tensor]:
    with torch.no_grad():
        inputs = [x.clone() for x in run.inputs]
        result = engine(signature.input_structure.unflatten(inputs))
    return signature.outputs_of(result, inputs)


def has_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def may_use_tf32(device: torch.device) -> bool:
    if not has_tf32(device):
        return False
    try:
        return bool(torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32)
    except RuntimeError:  # torch will not answer once these have been set through both of its APIs
        return True
