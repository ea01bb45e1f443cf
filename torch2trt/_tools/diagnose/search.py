"""Runs the plain engine, then one with every value marked, and bisects where those two do not settle it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Collection, Sequence

import torch

from ... import _trt
from ..._base.errors import BuildError, ConversionError, Problem, UnsupportedOpError
from ..._capture import Run
from ..._ir.graph import Node, Value
from ..._ir.ops import CUSTOM
from ..._ir.safeguards import is_users
from ..._lower import Step
from ..._numerics import Finding
from .diagnosis import BUILT_UP, FAULTY_LAYER, OVERFLOW, Diagnosis
from .engines import Engines, Outcome
from .inspection import Inspection, Mismatch
from .judge import Judge, peak
from .marks import Marks
from .overflow import HALF_MAX, HALF_TINY, has_overflowed, submodules_to_keep


def search(engines: Engines) -> Diagnosis:
    with torch.inference_mode(False), torch.no_grad():
        try:
            engine = engines.plain()
        except UnsupportedOpError:
            step = next((step for step in engines.steps if step.problem), None)
            if step and step.problem and not engines.captured.problems and (nodes := _at_fault(engines, step)):
                return _Search(engines).refused(nodes, step.problem)
            raise
        except BuildError as error:
            return _Search(engines).broken(engines.runs[0], str(error))
        outcomes, names = list(map(engine, engines.runs)), engine.output_names
        del engine
        return _Search(engines).judged(outcomes, names)


def _at_fault(engines: Engines, step: Step) -> list[Node]:
    """Of a refused step. Empty for a form of an op that its converter declines, before it adds any layer."""
    nodes = [node for node in engines.captured.graph.nodes if node.origin == step.origin]
    nodes = [node for node in nodes if node.outputs == step.outputs] or nodes
    return nodes if step.is_misshapen or (step.layers and any(map(is_users, nodes))) else []


@dataclass(frozen=True)
class _Symptom:
    """What the plain engine did on one run."""

    run: Run
    findings: list[Finding]  # for each output
    failure: str

    @property
    def is_wrong(self) -> bool:
        return bool(self.failure) or not all(finding.agrees for finding in self.findings)

    def __str__(self) -> str:
        if self.failure:
            return f"The model's own engine fails: {self.failure}"
        worst = next((finding for finding in self.findings if not finding.agrees), None)
        return f"In the model's own engine, {worst}." if worst else ""


class _Search:
    def __init__(self, engines: Engines) -> None:
        self._engines, self._request, self._captured = engines, engines.request, engines.captured
        self._judge = Judge(self._captured, "int8" if self._request.calibration else engines.float_precision)
        self._marks = Marks(self._captured, engines.steps)
        self._inspection = Inspection(engines, self._marks, self._judge)
        self._notes: list[str] = []

    def judged(self, outcomes: Sequence[Outcome], names: Sequence[str]) -> Diagnosis:
        """The plain engine was built, and had these outcomes on the runs."""
        symptoms = []
        for run, outcome in zip(self._engines.runs, outcomes):
            if outcome.results is None:
                return self.broken(run, outcome.failure)
            findings = self._judge.from_the_start(run, self._captured.graph.outputs, names, outcome.results)
            symptoms.append(_Symptom(run, findings, outcome.failure))
        wrong = next((symptom for symptom in symptoms if symptom.is_wrong), None)
        return self._inspected([wrong] if wrong else symptoms)

    def _inspected(self, symptoms: Sequence[_Symptom]) -> Diagnosis:
        by_label = {symptom.run.label: symptom for symptom in symptoms}
        for mismatch in self._inspection.mismatches(self._marks.values, [symptom.run for symptom in symptoms]):
            symptom = by_label[mismatch.run.label]
            if not self._is_surely_right(symptom):
                return self._blamed(mismatch, str(symptom))
            is_overflow = self._is_overflow(mismatch)
            if not is_overflow and not self._engines.quantises(mismatch.nodes):
                doubt = "The outputs of the model's own engine agree with eager: either they do not show the fault"
                return self._blamed(mismatch, f"{doubt} on these inputs, or marking brought it about.")
            what = "Half precision overflows" if is_overflow else "INT8 is coarse"
            self._notes = self._notes or [
                f"{what} in {mismatch.nodes[-1].location}, which does no harm on these inputs."
            ]
        if symptoms[0].is_wrong:
            return self._spread(symptoms[0])
        for symptom in symptoms:
            for y, finding in zip(self._captured.graph.outputs, symptom.findings):
                if self._is_amplified(symptom.run, y, finding):
                    return self._built_up(symptom, y, f"In the model's own engine, {finding}.")
        labels = "; ".join(by_label)
        evidence = f"The outputs agree with eager, and so does each marked value ({len(self._inspection.tested)})."
        return self._diagnosis(None, [], evidence, f"They were compared on {labels}.")

    def _is_surely_right(self, symptom: _Symptom) -> bool:
        return not symptom.is_wrong and not any(self._judge.is_large(f.difference, f.want) for f in symptom.findings)

    def _is_amplified(self, run: Run, output: Value, finding: Finding) -> bool:
        """Whether rounding has made a large error, and not by way of a near-tie."""
        departure = self._inspection.departures.get((run.label, output))
        is_smooth = departure is not None and not departure.follows_a_flip
        return is_smooth and self._judge.is_large(finding.difference, finding.want)

    def _is_in_half(self, nodes: Sequence[Node]) -> bool:
        return self._request.options.fp16_mode and any(step.is_rounded for step in self._engines.steps_of(nodes))

    def _is_overflow(self, mismatch: Mismatch) -> bool:
        return self._is_in_half(mismatch.nodes) and has_overflowed(mismatch.finding, mismatch.largest)

    def _blamed(self, mismatch: Mismatch, symptom: str) -> Diagnosis:
        nodes, run, finding = mismatch.nodes, mismatch.run, mismatch.finding
        if self._is_overflow(mismatch):
            return self._overflow(mismatch, symptom)
        evidence = f"It is wrong even where eager is given the engine's own inputs to it, on {_described(run)}:"
        evidence += f"\n  {finding}."
        if self._engines.quantises(nodes) and finding.got.shape == finding.want.shape:
            advice = "It is in INT8. Calibrate on inputs like these, or name its submodule in keep_float32."
            return self._diagnosis(BUILT_UP, nodes, evidence, symptom, advice)
        if self._is_in_half(nodes) and 0 < peak(finding.want) < HALF_TINY:
            advice = "Its values are too small for half precision. Name their submodules in keep_float32."
            return self._diagnosis(BUILT_UP, nodes, evidence, symptom, advice)
        return self._diagnosis(FAULTY_LAYER, nodes, evidence, symptom)

    def _overflow(self, mismatch: Mismatch, symptom: str) -> Diagnosis:
        engines, largest = self._engines, mismatch.largest
        culprits = [step for step in engines.steps_of(mismatch.nodes) if step.is_rounded]
        names = submodules_to_keep(
            self._captured.graph, engines.steps, self._inspection.peaks, culprits, self._request.kept
        )
        reach = f"Its values reach {largest:.3g}" if largest > HALF_MAX else "A value inside it is too large"
        evidence = f"{reach} on {_described(mismatch.run)}, and half precision ends at {HALF_MAX:.0f}."
        advice = f"Convert with keep_float32={names}, to hold the large values in float32 until they are small again."
        if names == [""]:
            advice = "No submodule holds all of it. Move it into one for keep_float32, or convert without fp16_mode."
        return self._diagnosis(OVERFLOW, mismatch.nodes, evidence, symptom, advice, keep_float32=names)

    def _spread(self, symptom: _Symptom) -> Diagnosis:
        """The plain engine is wrong, and no marked operation is."""
        inspection, outputs = self._inspection, self._captured.graph.outputs
        for y, finding in zip(outputs, symptom.findings):
            departure = inspection.departures.get((symptom.run.label, y))
            if finding.agrees or departure is None or inspection.differs_unmarked:
                continue
            if departure.error > min(finding.allowed, finding.difference / 2):  # the marked engine is wrong too
                faint = inspection.faint
                return self._blamed(faint, str(symptom)) if faint else self._built_up(symptom, y, str(symptom))
        return self._hidden(symptom)

    def _built_up(self, symptom: _Symptom, output: Value, result: str) -> Diagnosis:
        run, departures = symptom.run, self._inspection.departures
        leading = [y for node in self._captured.graph.pruned([output]).nodes for y in node.outputs]
        first = next((y for y in leading if (run.label, y) in departures and departures[run.label, y].is_large), output)
        evidence = f"Each operation is right for the inputs that the engine gives it, on {_described(run)}."
        if departures[run.label, first].is_large:
            evidence += (
                f"\nThis is the first whose error so far is beyond {self._judge.large_share:.1%} of its largest value."
            )
        is_rounded = any(step.is_rounded for step in self._engines.steps)
        advice = "Try keep_float32 on the submodules up to this one." if is_rounded else ""
        return self._diagnosis(BUILT_UP, self._nodes_of(first), evidence, result, advice)

    def _hidden(self, symptom: _Symptom) -> Diagnosis:
        """Engines that end early mark only what crosses their end, so all before that is fused as in the plain one."""

        def is_wrong(values: list[Value]) -> bool:
            outcome = self._engines.marking(values)(symptom.run)
            if outcome.failure or outcome.results is None:
                return True
            findings = self._judge.from_the_start(symptom.run, values, [""] * len(values), outcome.results)
            return not all(finding.agrees for finding in findings)

        marks = self._marks
        if not marks.values:  # the model computes nothing
            return self._diagnosis(FAULTY_LAYER, [], str(symptom))
        place = self._first_end(is_wrong, if_refused=False)
        alive, reader = marks.alive_after(place), self._nodes_of(marks.values[place])
        unmarked = [y for y in (marks.alive_after(place - 1) if place else ()) if y not in alive]
        nodes = self._nodes_of(unmarked[-1]) if unmarked else reader
        is_hidden = marks.values[place] in self._inspection.tested
        evidence = f"An engine that ends here is the shortest that is wrong, on {_described(symptom.run)}."
        if unmarked:
            evidence = (
                f"An engine that ends here is right, on {_described(symptom.run)}.\nIt is wrong once it goes on to "
                f"{self._name(reader[-1])} {reader[-1].location.with_source()}"
            )
        note = "Marking intermediate outputs hid this fault, so look to how TensorRT fuses these layers." * is_hidden
        layers = self._engines.layers_of([*nodes, *reader])
        return self._diagnosis(
            FAULTY_LAYER, nodes, evidence, note, str(symptom), layers=layers, hidden_by_marking=is_hidden
        )

    def broken(self, run: Run, failure: str) -> Diagnosis:
        """The plain engine cannot be built or run, as when a layer's wrong shape meets a right one."""
        if not self._marks.values:
            raise BuildError(failure)
        place = self._first_end(lambda values: self._engines.marking(values)(run).results is None, if_refused=True)
        nodes = self._nodes_of(self._marks.values[place])
        symptom = f"The model's own engine fails: {failure}"
        evidence = "An engine that ends here is the shortest that fails."
        earlier = self._earlier(nodes[-1], [run])
        return self._blamed(earlier, symptom) if earlier else self._diagnosis(FAULTY_LAYER, nodes, evidence, symptom)

    def refused(self, nodes: Sequence[Node], problem: Problem) -> Diagnosis:
        if earlier := self._earlier(nodes[0], self._engines.runs):
            return self._blamed(earlier, f"Later, {self._name(nodes[-1])} is refused: {problem.reason}.")
        return self._diagnosis(FAULTY_LAYER, nodes, f"It is refused, because {problem.reason}.", problem.advice)

    def _earlier(self, node: Node, runs: Sequence[Run]) -> Mismatch | None:
        return next(self._inspection.mismatches(self._marks.before(node), runs), None)

    def _first_end(self, is_bad: Callable[[list[Value]], bool], if_refused: bool) -> int:
        """The place of the first mark at which an engine is bad. The whole model is known to be."""
        low, high = 0, len(self._marks.values) - 1
        while low < high:
            middle = (low + high) // 2
            try:
                is_past_it = is_bad(self._marks.alive_after(middle))
            except ConversionError:
                is_past_it = if_refused
            low, high = (low, middle) if is_past_it else (middle + 1, high)
        return low

    def _nodes_of(self, y: Value) -> list[Node]:
        return self._marks.segment(y, set(self._marks.values)).nodes

    def _name(self, node: Node) -> str:
        if node.op is not CUSTOM:
            return str(node)
        function = self._captured.custom_calls[node.args[2]].sample.registration.method_str
        return f"{function}({', '.join(map(str, node.inputs))})"

    def _diagnosis(self, kind: str | None, nodes: Sequence[Node], evidence: str, *notes: str, **more: Any) -> Diagnosis:
        engines, notes = self._engines, (*notes, *self._notes)
        if nodes:
            # Of ops that torch2trt fused, the one after which the layers are named.
            node = next((node for node in reversed(nodes) if engines.steps_of([node])), nodes[-1])
            place = {name: getattr(node.location, name) for name in ("file", "line", "submodule")}
            more = {"operation": self._name(node), **place, "layers": engines.layers_of(nodes), **more}
            notes = (*notes, _remedy(node, more["layers"].values()) if kind == FAULTY_LAYER else "")
        if engines.refusal:
            notes = (*notes, f"Not all values could be marked at once, or at all: {engines.refusal}")
        builds = f"{engines.builds} build{'s' * (engines.builds != 1)} with {_trt.version()}"
        if not engines.builds:
            where = "Nothing was built or run."
        elif engines.target:
            where = f"The reference evaluator computed the networks on the CPU, after {builds}. No engine was run."
        else:
            where = f"The engines ran on {torch.cuda.get_device_name(self._request.device)}, after {builds}."
        more.update(_model_name=self._request.model_name, _evidence=evidence, _notes=(*notes, where))
        return Diagnosis(kind, "evaluator" if engines.target else "engine", engines.builds, **more)


def _remedy(node: Node, layer_types: Collection[str]) -> str:
    if is_users(node):
        return f"Its layers come from your @{'tensorrt' if node.op is CUSTOM else 'aten'}_converter."
    if "RESIZE" in layer_types:
        return 'resize="exact-layers" avoids the resize layer.'
    return "plugins=False avoids the plugin." if "PLUGIN_V2" in layer_types else ""


def _described(run: Run) -> str:
    return f"{run.label}, {', '.join(str(tuple(x.shape)) for x in run.inputs)}"
