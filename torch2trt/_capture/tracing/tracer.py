"""Runs the model on fake tensors, and records what it does."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
import sys
from typing import Any, Collection, Iterator, Sequence

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode

from ..._base.errors import Location, Problem
from ..._base.trees import leaves
from ..._ir.custom_calls import CustomCall
from ..._ir.graph import Graph, Value
from ..._ir.ports import Input
from ..._ir.recurrent import KINDS
from ..._ir.schemas import SYMBOLIC
from ..._ir.sizes import Dim, Lengths, Size
from ..._ir.structure import NotRepresentable, Structure
from ..isolation.holders import Holder
from ..isolation.messages import uses_a_tensors_text
from ..isolation.model_code import STATE_ADVICE, Stopped, is_deliberate, model_lines
from ..isolation.sandbox import Visit
from ..isolation.scratch import files_spared
from ..isolation.system_calls import unwatched, watched
from ..isolation.tensors import is_assertion
from ..isolation.time_limits import HeldClocks
from ..numbers import MOST_LISTED, Number, listed, with_numbers
from ..patching import patched, substituted
from ..rehearsal.runs import LOOP_ADVICE, MOST_OPS, TOO_MANY_OPS, Run, step_name
from ..rehearsal.with_state import RehearsalWithState
from .caught_errors import unnoted
from .counts import whole_batched_nms
from .custom_calls import CustomCalls
from .disguise import Disguise
from .found_state import note_other_tensors, note_slots
from .functional import without_writes
from .path import Path
from .python_functions import python_followed
from .recorder import OPAQUE_ADVICE, CaptureStopped
from .replacements.assertions import asserted
from .replacements.indexing import has_computed_scalars, set_at_computed_scalars, with_computed_scalars_applied
from .replacements.recurrent import MIXED_ADVICE, MIXED_BY_AUTOCAST, PACKED_CHECKS, is_under_cpu_autocast
from .replacements.table import replacements
from .symbols import Symbols
from .truths import TruthRecorder
from .untraceable import explained

_PRODUCTS = ("linear", "matmul", "__matmul__", "__rmatmul__")
_VALUE_READS = ("tolist", "item", "__bool__", "__int__", "__float__", "__index__", "__contains__")
_DATA_READS = ("numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage")
_LEAVES_TORCH = "A tensor's data leaves PyTorch here, and capture cannot follow it."
_TEXT = "The text of a tensor is used here for more than a message, and an engine has no text."
_TEXT_ADVICE = "Compare the tensor itself, or index with it. Its text may only be printed, logged or raised."
_COUNTED_TRUTH = "Python takes the truth of a tensor here, and its number of rows depends on a tensor's values."
_COUNTED_TRUTH_ADVICE = "Write .any() or .all() to test its values, or len(...) to test whether it has rows."
_MOST_QUESTIONS = 200
_ENDLESS = f"One call branches on values more than {_MOST_QUESTIONS} times. A loop that values end has no bound."
_ENDLESS_ADVICE = "Loop a fixed number of times, or convert the loop's body and loop in Python."
_EFFECT_ADVICE = "An engine would never do it. Move it out of the converted module."
_RESULT_ADVICE = (
    "Return tensors, in lists, tuples, dicts or dataclasses.\n"
    "If the model is a library's, convert a function that calls it and returns only the results that you need."
)
_KEY_ADVICE = "Compute the value from the size with arithmetic, or fix the axis."


class Tracer(TorchFunctionMode):
    """Traces one path. Dynamic axes are at their greatest lengths, where no size is 1 by accident."""

    def __init__(
        self,
        rehearsal: RehearsalWithState,
        runs: Sequence[Run],
        symbols: Symbols,
        flips: Collection[int],
        follows_python: bool,
    ) -> None:
        super().__init__()
        self._rehearsal, self._locator = rehearsal, rehearsal.locator
        self._pause = contextlib.ExitStack()  # of what watches Python, while torch works
        self.calls: list[CustomCall] = []
        self.steps: list[tuple[str, Location]] = []
        self.symbols, self._follows_python = symbols, follows_python
        self.path = Path(symbols, flips, self._locator.here)
        self.recorder = TruthRecorder(symbols, self._locator.here, self.calls, self.path if follows_python else None)
        self.graph = Graph([])  # with no writes. `sorted_outputs` tells its outputs apart
        self.written_inputs: list[int] = []
        self.follows_values_at: Location | None = None  # the first line at which a plain trace would freeze something
        self.shortcut_lengths: list[Lengths] = []  # at which the model takes another way to the same graph
        self.paths = [self]  # those that the graph stands for
        self.raised: BaseException | None = None  # by the model, after a branch
        self.is_doubted = False  # an op raised that, for no rows, and eager must be seen to do the same
        self.calls_by_question: list[int] = []  # how many custom calls came before each
        self.reads_values = self.has_left_marks = False
        self.changes: frozenset[tuple[str, Any]] = frozenset()  # what a path that branches leaves different
        self.output_structure: Structure | None = None  # stays None if the trace stops early
        self.suspect: Problem | None = None  # the likely cause, should the graph's values differ from eager's
        self.hashed_a_size = False
        self.needs_a_bool = False  # one of torch's functions was given a comparison, as in `is_causal=length > 1`
        self._assertions: list[torch.Tensor] = []
        self._results = self._tests = 0
        self._replacements = replacements(self.symbols)
        self._runs = runs

    def trace(self, inputs: Sequence[Input], rewires: bool) -> None:
        symbols, path, graph = self.symbols, self.path, self.recorder.graph
        with symbols.on_one_path(path.answer if self._follows_python else None):
            self._call_model(inputs, rewires)
            for node in graph.nodes:
                if (name := node.count_made) and node.op_name == "nonzero" and 0 not in node.args[0].shape:
                    path.rows[name] = node.location, symbols.traced_lengths(Size.axis(name))[name]
        self.written_inputs = self.recorder.written_inputs
        if self.output_structure is None:
            graph.outputs = [] if self.raised else [value for node in graph.nodes for value in node.outputs[:1]]
        self._results = len(graph.outputs)
        further = [] if path.is_straight else self._further_outputs()
        graph.outputs += further
        try:
            self.graph = without_writes(graph, symbols, self.calls, self.written_inputs)
        except (RuntimeError, IndexError):
            if not path.moved_from:
                raise
            what = "One side of this branch needs so few rows that an earlier line fails for them."
            self.recorder.problems.append(Problem(what, path.questions[-1].location, "Remove that side."))
            return
        made, end = self.graph.outputs, len(graph.outputs)
        self.graph.outputs = [*made[: self._results], *made[end:], *made[self._results : end]]
        symbols.trace_at(path.moved_from)
        lines = (*(line for line, _ in path.answers), *path.number_lines)
        self.follows_values_at = next(iter(lines), None)

    def sorted_outputs(self, outputs: list[Value]) -> tuple[list[Value], dict[int, Value], list[Value], list[Value]]:
        """The results, the written inputs, the tensors that were branched on, and the assertions."""
        rest = iter(outputs)
        counts = self._results, len(self.written_inputs), self._tests, len(self._assertions)
        results, written, tests, assertions = (list(itertools.islice(rest, count)) for count in counts)
        return results, dict(zip(self.written_inputs, written)), tests, assertions

    def _further_outputs(self) -> list[Value]:
        """They end with the rows that were asked about, which nothing else may need."""
        asked = [*(question.test for question in self.path.questions), *(test for test, _ in self.path.required)]
        tests, counts = leaves(torch.Tensor, asked), {name for test in leaves(Size, asked) for name in test.axes}
        self._tests = len(tests)
        rows = [node.outputs[0] for node in self.recorder.graph.nodes if node.count_made in counts]
        return [*map(self.recorder.value_of, [*tests, *self._assertions]), *rows]

    def _call_model(self, inputs: Sequence[Input], rewires: bool) -> None:
        samples = self._runs[0].inputs
        graph = self.recorder.graph
        graph.inputs = [Value(self._shape(port), port.dtype, sample.device) for port, sample in zip(inputs, samples)]
        fakes = [self.recorder.stand_in(value, port.name) for value, port in zip(graph.inputs, inputs)]
        has_cuda = any(sample.is_cuda for sample in samples)
        disguise = Disguise(self.symbols, self._locator.here, self._rehearsal.sandbox.code_run())
        try:
            autocast = [] if has_cuda else [(torch.autocast, "__init__", self._autocast)]
            substitutes = [*autocast, *PACKED_CHECKS]
            with self._rehearsal.sandbox.restored() as visit, substituted(substitutes), whole_batched_nms(self.symbols):
                routed = self._rehearsal.interceptor.routed_to(
                    CustomCalls(self.recorder, self.symbols, self._runs, self.calls)
                )
                code_run = self._rehearsal.sandbox.python_run() if self._follows_python else []
                followed = python_followed(self.symbols, code_run, only_types=not rewires)
                disguised = disguise.worn() if self._follows_python else contextlib.nullcontext()
                ledger, holders = self._rehearsal.ledger, visit.snapshot.holders
                try:
                    recording, branching = self.recorder.recording(), self._branching(visit)
                    with followed, disguised, files_spared(), routed, recording, self, branching:
                        result = self._rehearsal.call(fakes)
                    results = self._take_result(result)
                finally:  # a trace may have stopped only because it took the state for constants
                    note_other_tensors(ledger, holders, self.recorder)
                for holder in holders:
                    self._refuse_rebindings(holder)
                given = fakes[: len(fakes) - len(ledger.slots)]
                note_slots(ledger, self._rehearsal.carrier, self.recorder, [*given, *results])
        except CaptureStopped as stop:
            self.recorder.problems.append(stop.problem)
        except Stopped as stop:  # on a path that no eager run took
            what, advice = stop.args
            self.recorder.problems.append(Problem(f"{what}.", self._locator.of_error(stop), advice))
        except (Exception, SystemExit) as error:
            self.hashed_a_size = isinstance(error, TypeError) and bool(re.search("unhashable.*SymInt", str(error)))
            self.needs_a_bool = isinstance(error, TypeError) and "SymBool" in str(error)
            is_meant = isinstance(error, SystemExit) or is_deliberate(error)
            if self.path.questions and (is_meant or self.symbols.zeros):
                self.raised, self.is_doubted = error, not is_meant
            else:
                self.recorder.problems.append(self.untraceable(error))
        finally:
            torch.clear_autocast_cache()  # it may hold fake copies of the weights
        if disguise.hashed_at and not self.hashed_a_size:
            self.hashed_a_size = True
            what = "A dynamic size is used as a key here. That raises while it is traced, and the model catches it."
            self.recorder.problems.append(Problem(what, disguise.hashed_at, _KEY_ADVICE))

    @contextlib.contextmanager
    def _branching(self, visit: Visit) -> Iterator[None]:
        """From its first branch on, the model may run code that no eager run did."""

        def on_effect(name: str, frame: Any) -> None:
            if (lines := model_lines(frame)) and lines not in self._rehearsal.usual_effects:
                what = f"Only one side of a branch reaches this {name}(), which acts outside the model."
                raise CaptureStopped(Problem(what, lines[0], _EFFECT_ADVICE))

        def on_question() -> None:
            if not self.path.questions:
                self._pause.close()
                following.enter_context(self._rehearsal.sandbox.new_code_followed(visit))
                following.enter_context(watched(self._rehearsal.note_reading, on_effect))
            if len(self.path.questions) >= _MOST_QUESTIONS:
                self.recorder.stop(_ENDLESS, _ENDLESS_ADVICE)
            self.calls_by_question.append(len(self.calls))

        visit.chance.clocks = HeldClocks()
        with contextlib.ExitStack() as following, patched([(self.path, "on_question", on_question)]):
            yield
        if self.path.questions:
            self.has_left_marks, self.changes = visit.has_left_marks(), visit.snapshot.changed_values()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.symbols.is_inside_torch:
            return function(*args, **kwargs)
        with self.symbols.inside_torch((args, kwargs)), self._pause:
            self._pause.enter_context(unwatched() if self.path.questions else unnoted())
            result = self._call(function, *self.path.with_empties((args, kwargs)))
        if (name := step_name(function, result)) is not None:
            self.steps.append((name, self._locator.here()))
        return result

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(function, "__name__", "")
        if len(self.recorder.graph.nodes) > 2 * MOST_OPS:  # a loop that is long only at the greatest shapes
            self.recorder.stop(f"{TOO_MANY_OPS}.", LOOP_ADVICE)
        if is_assertion(function):
            return self._assertions.append(asserted(args, kwargs))
        if leaves(Number, (args, kwargs)):
            return with_numbers(self._call, function, args, kwargs)
        if name in _VALUE_READS:
            return self._read(name, function, args, kwargs)
        if name in _DATA_READS:
            return self.recorder.read_values(function, args, kwargs, _LEAVES_TORCH, OPAQUE_ADVICE)
        if name == "__set__" and isinstance(args[1], FakeTensor):
            self.recorder.stop("This replaces a tensor's .data, which capture cannot follow.", "Assign the tensor.")
        if name in ("__repr__", "__format__"):
            if uses_a_tensors_text(sys._getframe()):
                return self.recorder.read_values(function, args, kwargs, _TEXT, _TEXT_ADVICE)
            return f"<traced tensor of {args[0].dtype}>"  # a print in forward must not stop the trace
        if name == "__getitem__":
            args = with_computed_scalars_applied(args[0], args[1], self._is_computed)
        if name == "__setitem__" and has_computed_scalars(args[1], self._is_computed):
            return set_at_computed_scalars(args[0], args[1], args[2], self._is_computed)
        if function in KINDS.values() and is_under_cpu_autocast(args[0]):
            self.suspect = self.suspect or Problem(MIXED_BY_AUTOCAST, self._locator.here(), MIXED_ADVICE)
        # torch 2.1's C++ matmul cannot take dynamic sizes, but its Python one can.
        with enable_python_dispatcher() if name in _PRODUCTS else contextlib.nullcontext():
            return self._replacements.get(function, function)(*args, **kwargs)

    def _is_computed(self, tensor: torch.Tensor) -> bool:
        return self.recorder.real_value(tensor) is None

    def _is_of_whole_numbers(self, tensor: torch.Tensor) -> bool:
        """As a count that is added up in floats is. No float input and no table of floats goes into it."""
        floats = {self.recorder.value_of(tensor)}
        for node in reversed(self.recorder.graph.nodes):
            if floats.intersection(node.outputs):
                floats.difference_update(node.outputs)
                floats.update(x for x in node.inputs if x.dtype.is_floating_point)
        return all(x.constant is not None and not x.shape for x in floats if x.dtype.is_floating_point)

    def _read(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        """A truth is left to the recorder, which also sees those that torch's own functions read."""
        self.reads_values, x = True, args[0]
        if self._follows_python and name in ("__bool__", "__contains__"):
            return self._truth(function, x) if name == "__bool__" else function(*args)
        if self._follows_python and name in ("item", "tolist") and self.recorder.real_value(x) is None:
            x = x.reshape(()) if name == "item" else x
            if not x.is_complex() and not leaves(torch.SymInt, x.shape) and x.numel() <= MOST_LISTED:
                self.path.number_lines.add(self._locator.here())
                return listed(x, self._is_of_whole_numbers(x))
        return self.recorder.read_values(function, args, kwargs)

    def _truth(self, function: Any, x: torch.Tensor) -> Any:
        try:
            return function(x.bool())
        except RuntimeError:
            if any(self.symbols.is_counted(self.symbols.size(length)) for length in x.shape):
                self.recorder.stop(_COUNTED_TRUTH, _COUNTED_TRUTH_ADVICE)
            raise

    def _shape(self, port: Input) -> tuple[Dim, ...]:
        for axis, name in port.dynamic_axes.items():
            self.symbols.new_axis(name, port.min_shape[axis], port.max_shape[axis], port.max_shape[axis])
        return port.shape

    def _take_result(self, result: Any) -> list[torch.Tensor]:
        where = self.path.questions[-1].location if self.path.questions else Location()
        try:
            structure, results = Structure.of(result, "result")
        except NotRepresentable as error:
            kind = "a dynamic size" if isinstance(error.value, SYMBOLIC) else f"a {error.value.__class__.__name__}"
            what = f"The model's {error.path} is {kind}, which an engine cannot return."
            raise CaptureStopped(Problem(what, where, _RESULT_ADVICE)) from error
        if not results:
            raise CaptureStopped(Problem("The model returns no tensor.", where))
        with self.recorder.recording(), self.symbols.inside_torch():
            tensors = self.path.with_empties(results)
        if self._assertions and self.path.is_straight:
            tensors = self._with_assertions(tensors)
        self.recorder.graph.outputs = [self.recorder.value_of(tensor) for tensor in tensors]
        self.output_structure = structure
        return results

    def _with_assertions(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """The smallest result carries them, since that costs a pass over it."""
        shapes = [self.recorder.value_of(tensor).shape for tensor in tensors]
        sizes = [math.prod(self.symbols.ranges.extremes(length)[1] for length in shape) for shape in shapes]
        number, tensors = sizes.index(min(sizes)), list(tensors)
        with self.recorder.recording(), self.symbols.inside_torch():
            for holds in self._assertions:
                tensors[number] = torch.where(holds.to(tensors[number].device), tensors[number], tensors[number])
        return tensors

    def _refuse_rebindings(self, holder: Holder) -> None:
        """Of a buffer, a parameter, or any other tensor that the trace has read."""
        for key in holder.changes():
            before = holder.saved.get(key)
            is_registered = holder.key in ("_buffers", "_parameters")
            if issubclass(type(before), torch.Tensor) and (is_registered or self.recorder.has_read(before)):
                after: Any = holder.read().get(key)
                is_traced = isinstance(after, FakeTensor)
                location = self.recorder.graph.location_of(self.recorder.value_of(after)) if is_traced else None
                what = f"{holder.name_of(key)} is given a new value on each call, which an engine cannot follow."
                self.recorder.problems.append(Problem(what, location or Location(), STATE_ADVICE))

    def untraceable(self, error: BaseException) -> Problem:
        is_dynamic = bool(self.symbols.ranges.bounds)
        return explained(error, self._locator.of_error(error), self._rehearsal.sandbox.model, is_dynamic)

    def _autocast(
        self, real: Any, cast: Any, device_type: str, dtype: Any = None, enabled: bool = True, *more: Any, **named: Any
    ) -> None:
        if device_type == "cuda" and enabled:
            what = "CUDA autocast has no effect on a model that is captured on the CPU, so its dtypes would differ."
            advice = "Convert on the GPU, or remove the autocast and pass fp16_mode=True."
            self.recorder.problems.append(Problem(what, self._locator.here(), advice))
        real(cast, device_type, dtype, enabled, *more, **named)
