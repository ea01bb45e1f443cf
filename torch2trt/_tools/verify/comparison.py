"""Drives `torch2trt.verify`: makes the calls, and gathers what is found into a report."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Iterator, List, Sequence, Tuple

import torch

from ..._capture.inputs import ORDINARY
from ..._capture.tf32 import eager_allows_convolutions, eager_allows_matrix_products
from ..._numerics import REFUSALS, Finding, Rounding, compare, has_tf32
from ..._numerics.eager import unless_eager_rejects
from ..._numerics.oracle import Oracle
from ...dataset import Dataset
from ...trt_module import TRTModule
from . import random_calls
from .model import Model
from .pictures import illustrated
from .report import Outcome, Report
from .subject import Call, Subject

Compared = Tuple[Outcome, List[Finding]]
_LEAST_STEPS = 3  # of a model with state, whose first is often all zeros
_NOTES = {
    "unknown": "This engine does not record its precision, so it is allowed half precision's error.",
    "tf32": "The engine may use TF32, so its products are allowed half precision's error.",
    "int8": "Random values may lie outside an INT8 engine's calibrated ranges. Pass real inputs to be sure.",
}


def compared(function: Any, converted: TRTModule, inputs: Any) -> Report:
    model, subject = Model(function), Subject.of(converted)
    allowance = _allowance(subject)
    rounding = Rounding("half", is_everywhere=True) if allowance == "unknown" else Rounding(allowance)
    comparison, outcomes = _Comparison(model, subject, rounding, subject.initial_state), []
    worst: dict[int, tuple[str, Finding]] = {}  # for each output
    with torch.inference_mode(False), torch.no_grad():
        for outcome, findings in comparison.on_random_inputs() if inputs is None else comparison.on(inputs):
            outcomes.append(outcome)
            for number, finding in enumerate(findings):
                if number not in worst or _severity(finding) > _severity(worst[number][1]):
                    worst[number] = outcome.label, finding
    notes = [_NOTES[allowance]] if allowance in _NOTES and (allowance != "int8" or inputs is None) else []
    pictures = [illustrated(*pair) for pair in worst.values()]
    name = getattr(function, "__name__", type(function).__name__)
    return Report(name, subject.ran, subject.place, subject.signature.precision, outcomes, notes, pictures)


def _severity(finding: Finding) -> tuple[bool, int, int, int]:
    figures = finding.figures
    return not figures.agrees, figures.differing - figures.near_ties, figures.differing, figures.compared


def _allowance(subject: Subject) -> str:
    precision = subject.signature.precision
    if precision not in ("float32", "tf32"):
        return precision or "unknown"
    # Older checkpoints call an engine float32 that was built while PyTorch allowed TF32 throughout.
    may_round = precision == "tf32" or (eager_allows_convolutions() and eager_allows_matrix_products())
    return "tf32" if may_round and has_tf32(subject.device) else "float32"


@dataclass
class _Comparison:
    model: Model
    subject: Subject
    rounding: Rounding
    state: Sequence[torch.Tensor]  # as the engine's last call left it. Both sides go on from that, so neither drifts

    def on(self, inputs: Any) -> Iterator[Compared]:
        calls: Any = [("inputs", inputs)]
        if isinstance(inputs, Dataset):
            if not len(inputs):
                raise ValueError("inputs is an empty dataset. Insert at least one call's arguments.")
            calls = ((f"inputs[{index}]", inputs[index]) for index in range(len(inputs)))
        for label, arguments in calls:
            yield self._given(label, arguments)
        with unless_eager_rejects():  # as when a cache is full
            for number in range(len(inputs) if isinstance(inputs, Dataset) else 1, _LEAST_STEPS if self.state else 0):
                yield self._given(f"{label} as call {number + 1}", arguments)

    def _given(self, label: str, arguments: Any) -> Compared:
        call = replace(self.subject.read(label, self.model.function, arguments), state=self.state)
        return self._compared(call, self.model.oracle(self.subject, call, call.tensors[0].device, self.rounding))

    def on_random_inputs(self) -> Iterator[Compared]:
        kinds, signature, skipped = list(ORDINARY), self.subject.signature.without_state(), 0
        across = random_calls.shapes_across(signature, ties_axes=self.subject.is_foreign)
        for seed, (label, shapes) in enumerate(across.items()):
            found = self._random(label, shapes, seed, kinds)
            if self.rounding.precision == "int8" and not seed and found[0].differs:
                # Its ranges are not known, so the first call looks for values that lie within them.
                for kind in kinds[1:]:
                    if (again := self._random(label, shapes, seed, [kind]))[0].agrees:
                        found, kinds = again, [kind]
                        break
            skipped += bool(found[0].skipped)
            yield found
        # A model may need two batches to be equal, and never ask whether they are.
        tied = random_calls.shapes_across(signature, ties_axes=True) if skipped else {}
        untried = [(label, shapes) for label, shapes in tied.items() if shapes not in across.values()]
        for seed, (label, shapes) in enumerate(untried[:skipped], len(across)):
            yield self._random(f"{label}, with equal axes", shapes, seed, kinds)

    def _random(self, label: str, shapes: random_calls.Shapes, seed: int, kinds: Sequence[str]) -> Compared:
        def ask(values: list[torch.Tensor]) -> random_calls.Asked:
            call = replace(self.subject.call_with(label, list(map(self._as_eager, values))), state=self.state)
            return call, self.model.oracle(self.subject, call, self.subject.device, self.rounding)

        try:
            asked = random_calls.accepted(ask, self.subject.signature.without_state(), shapes, seed, kinds)
        except Exception as error:  # a model may reject values with any kind
            reason = f"The model fails in eager on random values: {type(error).__name__}: {error}"
            return Outcome(label, [tuple(shape) for shape in shapes], skipped=reason), []
        return self._compared(*asked, is_made_up=True)

    def _as_eager(self, x: torch.Tensor) -> torch.Tensor:
        """An engine built elsewhere often takes narrower types than its model."""
        weight = self.model.weight
        if not self.subject.is_foreign:
            return x
        if x.is_floating_point() and weight is not None and weight.is_floating_point():
            return x.to(weight.dtype)
        return x.long() if x.dtype == torch.int32 else x

    def _compared(self, call: Call, oracle: Oracle, is_made_up: bool = False) -> Compared:
        outcome = Outcome(call.label, [tuple(x.shape) for x in call.tensors])
        if oracle.problem:
            return replace(outcome, problem=oracle.problem), []
        try:
            results = self.subject.results(call)
        except REFUSALS as error:
            if not is_made_up:
                return replace(outcome, problem=f"The {self.subject.ran} fails where eager does not: {error}"), []
            # A call that fails and says why is no wrong result, and the user's inputs may never do this.
            refuses = f"The {self.subject.ran} refuses these random values, which eager takes"
            reason = "The model makes NaN of random values" if oracle.decisions.has_nan else refuses
            return replace(outcome, skipped=f"{reason}: {error}"), []
        self.state = results[len(results) - len(self.state) :]
        findings = compare(oracle, self.subject.signature.outputs, results, self.subject.is_foreign)
        return replace(outcome, outputs=[finding.figures for finding in findings]), findings
