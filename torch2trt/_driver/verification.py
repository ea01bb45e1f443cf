"""Verify: runs a new engine on the inputs that capture gave to eager. TensorRT's builder can itself be wrong."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, replace
from typing import Any, Callable, Sequence

import torch

from .._build.int8.batches import Batches
from .._capture import Capture
from .._capture.rehearsal import Run, is_varied
from .._ir.signature import Signature, axis_lengths
from .._numerics.findings import compare
from .._numerics.fresh import within_limits
from .._numerics.judging import differs
from .._numerics.rounding import Rounding
from .._tools.verify.subject import REFUSALS

Engine = Callable[[Sequence[Any]], Any]  # takes a call's arguments in order
_LENIENCE = 10  # a false alarm in float32 has no cure, and would stop the conversion


def rounding_of(precision: str, is_everywhere: bool = False) -> Rounding:
    """What a conversion allows an engine of this precision."""
    return Rounding(precision, is_everywhere, _LENIENCE)


def calibration_run(calibration: Batches) -> Run:
    inputs = calibration[0]
    return Run("the first calibration batch", inputs, axis_lengths(calibration.ports, [x.shape for x in inputs]))


@dataclass(frozen=True)
class Check:
    """What a new engine is held to."""

    captured: Capture
    signature: Signature
    rounding: Rounding
    calibration: Batches | None = None
    has_saved_ranges: bool = False  # for INT8, from data that need not be at hand

    def runs(self) -> list[Run]:
        """Those on which results are compared. Constant inputs tie everywhere."""
        sample, *fresh = self.captured.runs
        given = [calibration_run(self.calibration)] if self.calibration else []
        is_int8 = self.rounding.precision == "int8"
        runs = [run for run in (given if is_int8 else [*given, sample]) if is_varied(run.inputs)]
        if is_int8 and (runs or self.has_saved_ranges):  # other values may lie outside the calibrated ranges
            return runs
        return [*runs, *(replace(run, inputs=within_limits(self.signature, run.inputs)) for run in fresh)]

    def results(self, engine: Engine, run: Run) -> list[torch.Tensor]:
        with torch.no_grad():
            inputs = [x.clone() for x in run.inputs]
            result = engine(self.signature.input_structure.unflatten(inputs))
        return self.signature.outputs_of(result, inputs)

    def mismatch(self, run: Run, results: Sequence[torch.Tensor]) -> str | None:
        findings = compare(self.captured, run, [port.name for port in self.signature.outputs], results, self.rounding)
        lines = [
            f"{finding}. It is computed {finding.location.with_source()}" for finding in findings if not finding.agrees
        ]
        return _on(run, "\n".join(lines)) if lines else None


def first_mismatch(engine: Engine, check: Check) -> str | None:
    """Says where the engine differs from eager by more than rounding explains."""
    sample, runs = check.captured.runs[0], check.runs()
    try:
        on_the_sample = check.results(engine, sample)
    except REFUSALS as error:
        return _on(sample, f"It raises {type(error).__name__} where eager does not: {error}")
    is_compared = not runs
    for run in runs:
        try:
            results = on_the_sample if run is sample else check.results(engine, run)
        except REFUSALS:
            continue  # a call that fails and says why is no wrong result, and the user's inputs may never do this
        if mismatch := check.mismatch(run, results):
            return mismatch
        is_compared = True
    return None if is_compared else check.mismatch(sample, on_the_sample)


class _NoReplay(Exception):
    pass


def replays_alike(engine: Engine, replayed: Engine, check: Check) -> bool:
    """Whether a CUDA graph gives what a plain call does. `replayed` gives None where it can make no graph."""

    def replay(arguments: Sequence[Any]) -> Any:
        if (result := replayed(arguments)) is None:
            raise _NoReplay
        return result

    for run in (*check.runs(), check.captured.runs[0]):
        try:
            plain = check.results(engine, run)
        except REFUSALS:
            continue
        try:
            results = check.results(replay, run)
        except _NoReplay:
            return True
        except REFUSALS:
            return False
        if all(a.shape == b.shape and not differs(a, b).any() for a, b in zip(results, plain)):
            return True
        return check.mismatch(run, results) is None  # some kernels add in no fixed order
    return True


def _on(run: Run, text: str) -> str:
    shapes = ", ".join(str(tuple(x.shape)) for x in run.inputs)
    return f"on {run.label}, {shapes}:\n{textwrap.indent(text, '  ')}"


def has_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
