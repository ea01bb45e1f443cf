"""Drives `torch2trt.verify`: makes the calls, and gathers what is found into a report."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any, Iterator, Sequence

import torch

from ..._capture import Sandbox
from ..._capture.tf32 import eager_allows_convolutions, eager_allows_matrix_products
from ..._driver.verification import has_tf32
from ..._numerics import eager, fresh
from ..._numerics.judging import Judged, judge
from ..._numerics.oracle import Oracle
from ..._numerics.rounding import Rounding
from ...dataset import Dataset
from ...trt_module import TRTModule
from .pictures import illustrated
from .report import Outcome, Report
from .subject import REFUSALS, Call, Subject

_NOTES = {
    "unknown": "This engine does not record its precision, so it is allowed half precision's error.",
    "tf32": "The engine may use TF32, so its products are allowed half precision's error.",
    "int8": "Random values may lie outside an INT8 engine's calibrated ranges. Pass real inputs to be sure.",
}


def compared(model: Any, converted: TRTModule, inputs: Any) -> Report:
    eager.refuse_training(model)
    subject = Subject.of(converted)
    precision = subject.signature.precision
    with torch.no_grad():
        allowance = _allowance(subject)
        rounding = Rounding("half", is_everywhere=True) if allowance == "unknown" else Rounding(allowance)
        comparison = _Comparison(model, subject, rounding)
        outcomes = []
        worst: dict[int, tuple[str, Judged]] = {}
        for outcome, judged in comparison.on_fresh_inputs() if inputs is None else comparison.on(inputs):
            outcomes.append(outcome)
            for number, one in enumerate(judged):
                if number not in worst or one.figures.severity > worst[number][1].figures.severity:
                    worst[number] = outcome.label, one
    notes = [_NOTES[allowance]] if allowance in _NOTES and (allowance != "int8" or inputs is None) else []
    pictures = [illustrated(one.figures, label, one.got, one.want, one.wrong) for label, one in worst.values()]
    name = getattr(model, "__name__", type(model).__name__)
    return Report(name, subject.ran, subject.place, precision, outcomes, notes, pictures)


def _allowance(subject: Subject) -> str:
    precision = subject.signature.precision
    if precision not in ("float32", "tf32"):
        return precision or "unknown"
    # Older checkpoints call an engine float32 that was built while PyTorch allowed TF32 throughout.
    may_round = precision == "tf32" or (eager_allows_convolutions() and eager_allows_matrix_products())
    return "tf32" if may_round and has_tf32(subject.device) else "float32"


class _Comparison:
    def __init__(self, model: Any, subject: Subject, rounding: Rounding) -> None:
        self._model, self._subject, self._rounding = model, subject, rounding
        self._sandbox, self._is_stateless = Sandbox(model), False
        is_module = isinstance(model, torch.nn.Module)
        self._weight = next(itertools.chain(model.parameters(), model.buffers()), None) if is_module else None

    def on(self, inputs: Any) -> Iterator[tuple[Outcome, list[Judged]]]:
        calls: Any = [("inputs", inputs)]
        if isinstance(inputs, Dataset):
            if not len(inputs):
                raise ValueError("inputs is an empty dataset. Insert at least one call's arguments.")
            calls = ((f"inputs[{index}]", inputs[index]) for index in range(len(inputs)))
        for label, arguments in calls:
            call = self._subject.read(label, self._model, arguments)
            yield self._judged(*self._asked(call, call.tensors[0].device))

    def on_fresh_inputs(self) -> Iterator[tuple[Outcome, list[Judged]]]:
        kinds = list(fresh.FLOATS)
        across = fresh.shapes_across(self._subject.signature, self._subject.is_foreign)
        for seed, (label, shapes) in enumerate(across.items()):
            found = self._fresh(label, shapes, seed, kinds)
            if self._rounding.precision == "int8" and not seed and found[0].differs:
                # Its ranges are not known, so the first call looks for values that lie within them.
                for kind in kinds[1:]:
                    if (again := self._fresh(label, shapes, seed, [kind]))[0].agrees:
                        found, kinds = again, [kind]
                        break
            yield found

    def _fresh(self, label: str, shapes: fresh.Shapes, seed: int, kinds: Sequence[str]) -> tuple[Outcome, list[Judged]]:
        def ask(values: list[torch.Tensor]) -> fresh.Asked:
            return self._asked(self._subject.call_with(label, list(map(self._as_eager, values))), self._subject.device)

        try:
            asked = fresh.accepted(ask, self._subject.signature, shapes, seed, kinds)
        except Exception as error:  # a model may reject values with any kind
            reason = f"The model fails in eager on random values: {type(error).__name__}: {error}"
            return Outcome(label, [tuple(shape) for shape in shapes], skipped=reason), []
        return self._judged(*asked, is_made_up=True)

    def _as_eager(self, x: torch.Tensor) -> torch.Tensor:
        """An engine built elsewhere often takes narrower types than its model."""
        if not self._subject.is_foreign:
            return x
        if x.is_floating_point() and self._weight is not None and self._weight.is_floating_point():
            return x.to(self._weight.dtype)
        return x.long() if x.dtype == torch.int32 else x

    def _asked(self, call: Call, device: torch.device) -> fresh.Asked:
        device = device if self._weight is None else self._weight.device
        oracle = Oracle(eager.of_model(self._model, self._sandbox, self._subject, call, device), self._rounding)
        if not self._is_stateless and not oracle.problem:
            oracle.problem = eager.hidden_state(self._model, self._sandbox, call, device)
            self._is_stateless = not oracle.problem
        return call, oracle

    def _judged(self, call: Call, oracle: Oracle, is_made_up: bool = False) -> tuple[Outcome, list[Judged]]:
        outcome = Outcome(call.label, [tuple(x.shape) for x in call.tensors])
        if oracle.problem:
            return replace(outcome, problem=oracle.problem), []
        try:
            results = self._subject.results(call)
        except REFUSALS as error:
            if is_made_up and oracle.decisions.has_nan:
                return replace(outcome, skipped=f"The model makes NaN of random values: {error}"), []
            return replace(outcome, problem=f"The {self._subject.ran} fails where eager does not: {error}"), []
        judged = judge(oracle, self._subject.signature.outputs, results, self._subject.is_foreign)
        return replace(outcome, outputs=[one.figures for one in judged]), judged
