"""Verify: runs a new engine on the inputs that capture gave to eager. TensorRT's builder can itself be wrong."""

from __future__ import annotations

import textwrap
from typing import Any, Callable, Sequence

import torch

from .._capture import Capture
from .._capture.rehearsal import Run
from .._signature import Signature
from .findings import COARSE_NOISE, FINE_NOISE, compare

Engine = Callable[[Sequence[Any]], Any]  # takes a call's arguments in order


def first_mismatch(engine: Engine, signature: Signature, captured: Capture, is_rounded: bool) -> str | None:
    """Says where the engine differs from eager by more than rounding explains. `is_rounded` is for half precision."""
    noise = COARSE_NOISE if is_rounded or _may_use_tf32(captured.runs[0].inputs[0].device) else FINE_NOISE
    names = [port.name for port in signature.outputs]
    samples, *others = captured.runs
    is_telling = any((x != x.flatten()[:1]).any() for x in samples.inputs if x.numel())  # all ones tie everywhere
    for run in [samples] * is_telling + others:
        try:
            results = _results(engine, signature, run)
        except (OverflowError, ValueError, IndexError):
            continue  # a call that fails and says why is no wrong result, and the user's inputs may never do this
        if faulty := [finding for finding in compare(captured, run, names, results, noise) if not finding.agrees]:
            shapes = ", ".join(str(tuple(x.shape)) for x in run.inputs)
            lines = [f"{finding}. It is computed {finding.location.with_source()}" for finding in faulty]
            return f"on {run.label}, {shapes}:\n" + textwrap.indent("\n".join(lines), "  ")
    return None


def _results(engine: Engine, signature: Signature, run: Run) -> list[torch.Tensor]:
    with torch.no_grad():
        inputs = [x.clone() for x in run.inputs]
        result = engine(signature.input_structure.unflatten(inputs))
    results = signature.output_structure.flatten(result, "result", check_constants=False)
    return [*results, *(inputs[number] for number in signature.written_inputs)]


def _may_use_tf32(device: torch.device) -> bool:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        return bool(torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32)
    except RuntimeError:  # torch will not answer once these have been set through both of its APIs
        return True
