"""Builds and runs the model's own engine, and others that return values from inside it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Callable, Sequence

import torch

from ... import _trt
from ..._base.errors import BuildError
from ..._build.int8.ranges import QUANTIZED
from ..._capture import Capture
from ..._capture.rehearsal import Run
from ..._driver import building
from ..._driver.request import Request
from ..._ir.graph import Node, Value
from ..._ir.structure import Structure
from ..._lower import Lowering, Step
from ..._runtime.executor import Executor
from ...trt_module import TRTModule
from ..reference import reference


@dataclass(frozen=True)
class Outcome:
    results: list[torch.Tensor] | None  # None if the engine cannot run at all
    failure: str = ""  # what the call raises


class Engine:
    """One for another GPU than this machine's is computed by the evaluator."""

    def __init__(self, built: building.Built) -> None:
        self._signature = replace(built.signature, keyword_only=0)
        module = TRTModule._from_built(replace(built, signature=self._signature), keep_network=bool(built.target))
        self.output_names = [port.name for port in built.signature.outputs]
        self._call: Callable[[Sequence[Any]], Any]
        if built.target:
            evaluate = reference(module)
            self._call = lambda arguments: evaluate(*arguments)
        else:
            self._call = partial(Executor(module.engine, self._signature, built.device), cuda_graphs=False)

    def __call__(self, run: Run) -> Outcome:
        outcome, signature = self._attempt(run), self._signature
        checks = signature.index_sites, signature.overflow_sites
        if outcome.failure and any(checks):  # the values show what led to the failed check
            signature.index_sites, signature.overflow_sites = [], []
            outcome = Outcome(self._attempt(run).results, outcome.failure)
            signature.index_sites, signature.overflow_sites = checks
        return outcome

    def _attempt(self, run: Run) -> Outcome:
        signature, inputs = self._signature, [x.clone() for x in run.inputs]
        try:
            result = self._call(signature.input_structure.unflatten(inputs))
        except (NotImplementedError, torch.cuda.OutOfMemoryError):  # neither is the model's fault
            raise
        except (RuntimeError, ValueError, IndexError, OverflowError) as error:
            return Outcome(None, str(error))
        return Outcome(signature.outputs_of(result, inputs))


class Engines:
    def __init__(self, request: Request, captured: Capture, target: str | None, messages: list[str]) -> None:
        self.request, self.captured, self.target, self._messages = request, captured, target, messages
        self.builds = 0
        self.refusal = ""  # why some marked engine could not be had
        self.steps: list[Step] = []  # of the plain engine, even if that was refused
        self._layers: list[tuple[str, str]] = []
        self._has_tf32 = False

    def plain(self) -> Engine:
        built = self._built(replace(self.request, on_lowered=self._note), self.captured, may_leave_half=True)
        self.request = replace(self.request, options=built.options)  # so that the marked engines are like it
        self._has_tf32 = built.signature.precision == "tf32" and not self.target
        return Engine(built)

    def marking(self, values: Sequence[Value]) -> Engine:
        """As much of the model as computes these values, which are its outputs."""
        input_axes = {name for port in self.request.ports for name in port.dynamic_axes.values()}
        part = replace(
            self.captured,
            graph=self.captured.graph.pruned(values),
            output_structure=Structure(["list", [["tensor", number] for number in range(len(values))]]),
            conditions=[condition for condition in self.captured.conditions if condition.test.axes <= input_axes],
            written_inputs=[],
        )
        names = [f"marked_{number}" for number in range(len(values))]
        # A calibration file is for one set of tensors, and must not be overwritten.
        request = self.request.changed(output_names=names, int8_calib_cache=None)
        return Engine(self._built(request, part, may_leave_half=False))

    def steps_of(self, nodes: Sequence[Node]) -> list[Step]:
        origins = {node.origin for node in nodes}
        return [step for step in self.steps if step.origin in origins]

    def layers_of(self, nodes: Sequence[Node]) -> dict[str, str]:
        layers = (self._layers[index] for step in self.steps_of(nodes) for index in step.layers)
        return {name: kind for name, kind in layers if kind != "CONSTANT"}

    def quantises(self, nodes: Sequence[Node]) -> bool:
        calibrates = self.request.calibrates
        return any(step.is_rounded if calibrates else step.op is QUANTIZED for step in self.steps_of(nodes))

    @cached_property
    def float_precision(self) -> str:
        """Of the plain engine's layers that are not in INT8."""
        has_half = any(step.is_rounded or any(y.dtype == torch.float16 for y in step.outputs) for step in self.steps)
        return "half" if has_half else "tf32" if self._has_tf32 else "float32"

    def _built(self, request: Request, captured: Capture, may_leave_half: bool) -> building.Built:
        self._messages.clear()
        try:
            built = building.built_from(request, captured, self.target, self._messages, may_leave_half)
        except BuildError:
            self.builds += 1
            raise
        self.builds += 1
        return built

    def _note(self, lowering: Lowering) -> None:
        network = lowering.net.network
        layers = map(network.get_layer, range(network.num_layers))
        self.steps, self._layers = lowering.steps, [(layer.name, _trt.layer_type(layer)) for layer in layers]
