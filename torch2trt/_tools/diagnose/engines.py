"""Builds and runs the model's own engine, and others that return values from inside it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Sequence

import torch

from ... import _trt
from ..._base.errors import BuildError
from ..._build.building import Build
from ..._build.request import Request
from ..._capture import Run
from ..._driver.attempts import Attempts
from ..._driver.verification import calibration_run
from ..._ir.graph import Node, Value
from ..._ir.quantization import QUANTIZED
from ..._lower import Lowering, Step
from ..._numerics import REFUSALS
from ..._numerics.simulation import varied_runs
from ..._runtime import Engine, executor_for
from ..reference import evaluated


@dataclass(frozen=True)
class Outcome:
    results: list[torch.Tensor] | None  # None if the engine cannot run at all
    failure: str = ""  # what the call raises
    failed_at: str = ""  # the site of the check on indices that raised it


class Runner:
    """An engine for another GPU than this machine's is computed by the evaluator."""

    def __init__(self, engine: Engine) -> None:
        assert engine.signature is not None
        self._signature, self.output_names = engine.signature, [port.name for port in engine.signature.outputs]
        self._call = evaluated(engine) if engine.target else partial(executor_for(engine), cuda_graphs=False)

    def __call__(self, run: Run) -> Outcome:
        outcome, signature = self._attempt(run), self._signature
        checks = signature.index_sites, signature.overflow_sites
        if outcome.failure and any(checks):  # the values show what led to the failed check
            signature.index_sites, signature.overflow_sites = [], []
            outcome = replace(outcome, results=self._attempt(run).results)
            signature.index_sites, signature.overflow_sites = checks
        return outcome

    def _attempt(self, run: Run) -> Outcome:
        signature, inputs = self._signature, [x.clone() for x in run.inputs]
        try:
            result = self._call(signature.input_structure.unflatten(inputs))
        except (NotImplementedError, torch.cuda.OutOfMemoryError):  # neither is the model's fault
            raise
        except (RuntimeError, *REFUSALS) as error:
            return Outcome(None, str(error), getattr(error, "site", ""))
        return Outcome(signature.outputs_of(result, inputs))


class Engines:
    def __init__(self, request: Request) -> None:
        self.request, self.captured, self.target = request, request.captured, request.target
        # Random values may lie outside the calibrated ranges.
        self.runs = [calibration_run(request.calibration)] if request.calibration else varied_runs(request.captured)
        self._as_built = request  # after any fallback
        self.builds = 0
        self.refusal = ""  # why some marked engine could not be had
        self.steps: list[Step] = []  # of the plain engine, even if that was refused
        self._layers: list[tuple[str, str]] = []
        self._has_tf32 = False

    def plain(self) -> Runner:
        self._as_built, engine = self._built(replace(self.request, on_lowered=self._note), is_trial=False)
        self._has_tf32 = bool(engine.signature and engine.signature.precision == "tf32" and not self.target)
        return Runner(engine)

    def marking(self, values: Sequence[Value]) -> Runner:
        """As much of the model as computes these values, which are its outputs. It is built as the plain one was."""
        return Runner(self._built(self._as_built.for_part(self.captured.part(values)), is_trial=True).engine)

    def steps_of(self, nodes: Sequence[Node]) -> list[Step]:
        origins = {node.origin for node in nodes}
        return [step for step in self.steps if step.origin in origins]

    def layers_of(self, nodes: Sequence[Node]) -> dict[str, str]:
        layers = (self._layers[index] for step in self.steps_of(nodes) for index in step.layers)
        return {name: kind for name, kind in layers if kind != "CONSTANT"}

    def quantises(self, nodes: Sequence[Node]) -> bool:
        calibrates = self._as_built.calibrates
        return any(step.is_rounded if calibrates else step.op is QUANTIZED for step in self.steps_of(nodes))

    @cached_property
    def float_precision(self) -> str:
        """Of the plain engine's layers that are not in INT8."""
        has_half = any(step.is_rounded or any(y.dtype == torch.float16 for y in step.outputs) for step in self.steps)
        if any(y.dtype == torch.bfloat16 for step in self.steps for y in step.outputs):
            return "bfloat16"
        return "half" if has_half else "tf32" if self._has_tf32 else "float32"

    def _built(self, request: Request, is_trial: bool) -> Build:
        try:
            build = Attempts(is_trial=is_trial).first_sound(request)
        except BuildError:
            self.builds += 1
            raise
        self.builds += 1
        return build

    def _note(self, lowering: Lowering) -> None:
        network = lowering.net.network
        layers = map(network.get_layer, range(network.num_layers))
        self.steps, self._layers = lowering.steps, [(layer.name, _trt.layer_type(layer)) for layer in layers]
