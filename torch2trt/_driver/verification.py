"""Verify: runs a new engine on the inputs that capture gave to eager. TensorRT's builder can itself be wrong."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Callable, Sequence

import torch

from .. import _trt
from .._base.errors import WrongEngine
from .._build.building import Build
from .._build.int8.batches import Batches
from .._build.int8.steps import Steps
from .._build.request import Request
from .._capture import Capture, Run
from .._capture.inputs import is_varied, within_limits
from .._ir.ports import axis_lengths
from .._ir.signature import Signature
from .._numerics import REFUSALS, Rounding, compare_with_graph, differs
from .._runtime import Engine, executor_for
from .._runtime.executor import NoReplay

Call = Callable[[Sequence[Any]], Any]  # an engine, which takes a call's arguments in order


def verifier(first: Request) -> Callable[[Build], Build]:
    """It raises `WrongEngine`. Every engine is tried on the first request's inputs, whatever its own precision."""
    has_saved_ranges = first.options.has_saved_calibration()  # a build may write it

    def verified(build: Build) -> Build:
        request, signature = build.request, build.engine.signature
        if not request.options.verify or (call := _plain_call(build.engine)) is None:
            return build
        assert signature is not None
        is_left_to_the_builder = request.options.use_onnx or request.calibrates or request.placement
        is_everywhere = bool(is_left_to_the_builder) and signature.precision in ("half", "int8")
        rounding = Rounding.in_a_conversion(signature.precision or "", is_everywhere)
        check = Check(request.captured, signature, rounding, first.calibration, has_saved_ranges)
        mismatch = first_mismatch(call, check)
        del call  # and its context, before another is made
        if mismatch:
            raise WrongEngine(
                f"The engine that {_trt.version()} built for {request.model_name} differs from eager {mismatch}"
            )
        if signature.is_replayable and (calls := _plain_and_replayed(build.engine)):
            signature.is_replayable = replays_alike(*calls, check)
        return build

    return verified


def _plain_call(engine: Engine) -> Call | None:
    calls = _plain_and_replayed(engine)
    return calls[0] if calls else None


def _plain_and_replayed(engine: Engine) -> tuple[Call, Call] | None:
    """With a context of their own, which is freed afterwards. None for an engine that is not for this GPU."""
    if engine.target:
        return None
    executor = executor_for(engine)
    return partial(executor, cuda_graphs=False), executor.replayed


def calibration_run(calibration: Batches) -> Run:
    """The first state is often all zeros, which would hide what is done with it."""
    which, inputs = ("second", calibration[1]) if isinstance(calibration, Steps) else ("first", calibration[0])
    return Run(f"the {which} calibration batch", inputs, axis_lengths(calibration.ports, [x.shape for x in inputs]))


@dataclass(frozen=True)
class Check:
    """What a new engine is held to."""

    captured: Capture
    signature: Signature
    rounding: Rounding
    calibration: Batches | None = None
    has_saved_ranges: bool = False  # for INT8, from data that need not be at hand

    @cached_property
    def sample(self) -> Run:
        """Beside calibration data it is often made up, and may lie beyond what INT8 takes."""
        run = self.captured.runs[0]
        return replace(run, inputs=within_limits(self.signature, run.inputs)) if self.calibration else run

    def runs(self) -> list[Run]:
        """Those on which results are compared. Constant inputs tie everywhere."""
        sample, fresh = self.sample, self.captured.runs[1:]
        given = [calibration_run(self.calibration)] if self.calibration else []
        is_int8 = self.rounding.precision == "int8"
        runs = [run for run in (given if is_int8 else [*given, sample]) if is_varied(run.inputs)]
        if is_int8 and (runs or self.has_saved_ranges):  # other values may lie outside the calibrated ranges
            return runs
        return [*runs, *(replace(run, inputs=within_limits(self.signature, run.inputs)) for run in fresh)]

    def results(self, engine: Call, run: Run) -> list[torch.Tensor]:
        with torch.no_grad():
            inputs = [x.clone() for x in run.inputs]
            result = engine(self.signature.input_structure.unflatten(inputs))
        return self.signature.outputs_of(result, inputs)

    def mismatch(self, run: Run, results: Sequence[torch.Tensor]) -> str | None:
        findings = compare_with_graph(
            self.captured, run, [port.name for port in self.signature.outputs], results, self.rounding
        )
        lines = [
            f"{finding}. It is computed {finding.location.with_source()}" for finding in findings if not finding.agrees
        ]
        return _on(run, "\n".join(lines)) if lines else None


def first_mismatch(engine: Call, check: Check) -> str | None:
    """Says where the engine differs from eager by more than rounding explains."""
    sample, runs = check.sample, check.runs()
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


def replays_alike(engine: Call, replayed: Call, check: Check) -> bool:
    """Whether a CUDA graph gives what a plain call does."""
    for run in (*check.runs(), check.sample):
        try:
            plain = check.results(engine, run)
        except REFUSALS:
            continue
        try:
            results = check.results(replayed, run)
        except NoReplay:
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
