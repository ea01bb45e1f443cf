"""Runs the model on fake tensors, and records what it does."""

from __future__ import annotations

import contextlib
import copy
import math
import re
import traceback
from functools import partial
from typing import Any, Callable, Sequence

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode

from ..._base.errors import Location, Problem
from ..._base.trees import leaves, replace_leaves
from ..._ir.custom_calls import CustomCall, SeenCall
from ..._ir.graph import Value
from ..._ir.ops import CUSTOM
from ..._ir.schemas import SYMBOLIC
from ..._ir.signature import Input
from ..._ir.sizes import Dim, Size, axis_name, evaluate
from ..._ir.structure import NotRepresentable, Structure
from ..._ir.user_converters import Registration
from ..isolation.holders import Holder
from ..isolation.model_code import STATE_ADVICE, Stopped
from ..isolation.scratch import files_spared
from ..isolation.tensors import is_assertion
from ..patching import substituted
from ..rehearsal.runs import LOOP_ADVICE, MOST_OPS, TOO_MANY_OPS, Run, step_name
from ..rehearsal.with_state import RehearsalWithState
from ..state.slots import Slot
from .counts import whole_batched_nms
from .disguise import Disguise
from .found_state import further_slots
from .guards import counterexamples
from .python_functions import python_followed
from .recorder import OPAQUE_ADVICE, CaptureStopped, Recorder
from .replacements.assertions import asserted
from .replacements.indexing import has_computed_scalars, set_at_computed_scalars, with_computed_scalars_applied
from .replacements.recurrent import PACKED_CHECKS
from .replacements.table import replacements
from .shared_state import shared_writes
from .symbols import Symbols

_PRODUCTS = ("linear", "matmul", "__matmul__", "__rmatmul__")
_VALUE_READS = ("tolist", "item", "__bool__", "__int__", "__float__", "__index__", "__contains__")
_DATA_READS = ("numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage")
_LEAVES_TORCH = "A tensor's data leaves PyTorch here, and capture cannot follow it."
_KEY_ADVICE = "Compute the value from the size with arithmetic, or fix the axis."


def trace(rehearsal: RehearsalWithState, runs: Sequence[Run], inputs: Sequence[Input], follows_python: bool) -> Tracer:
    """A second trace follows Python's own functions, if the first shows that they may have frozen a size."""
    new_tracer = partial(Tracer, rehearsal, runs, follows_python=follows_python)
    tracer = _trace(new_tracer, inputs, rewires=False)
    symbols = tracer.symbols
    assumed = (guard.test for guard in symbols.guards.values() if guard.from_model)
    has_stopped = symbols.ranges.bounds and tracer.output_structure is None
    if follows_python and (has_stopped or any(counterexamples(test, symbols.ranges)[0] for test in assumed)):
        return _trace(new_tracer, inputs, rewires=True)
    return tracer


def _trace(new_tracer: Callable[[], Tracer], inputs: Sequence[Input], rewires: bool) -> Tracer:
    tracer = new_tracer()
    tracer.trace(inputs, rewires)
    if tracer.hashed_a_size and hasattr(torch.compiler, "is_compiling"):
        # Hugging Face's models cache by shape, unless they are told that they are being traced.
        tracer = new_tracer()
        with substituted([(torch.compiler, "is_compiling", lambda real: True)]):
            tracer.trace(inputs, rewires)
    return tracer


class Tracer(TorchFunctionMode):
    """Dynamic axes are traced at their greatest lengths, where no size is 1 by accident."""

    def __init__(self, rehearsal: RehearsalWithState, runs: Sequence[Run], follows_python: bool) -> None:
        super().__init__()
        self._rehearsal, self._locator = rehearsal, rehearsal.locator
        self.calls: list[CustomCall] = []
        self.steps: list[tuple[str, Location]] = []
        self.symbols = Symbols(self._locator.here)
        self.symbols.follows_slices = self._follows_python = follows_python
        self.symbols.named_lengths = [run.lengths for run in runs]
        self.recorder = Recorder(self.symbols, self._locator.here, self.calls)
        self.output_structure: Structure | None = None  # stays None if the trace stops early
        self.hashed_a_size = False
        self.further_state: list[Slot] = []  # beside what the rehearsal carries
        self._assertions: list[torch.Tensor] = []
        self._replacements = replacements(self.symbols)
        self._runs = runs  # the sample first, and the greatest shapes last if there are custom calls

    def trace(self, inputs: Sequence[Input], rewires: bool) -> None:
        samples = self._runs[0].inputs
        graph = self.recorder.graph
        graph.inputs = [Value(self._shape(port), port.dtype, sample.device) for port, sample in zip(inputs, samples)]
        fakes = [self.recorder.stand_in(value, port.name) for value, port in zip(graph.inputs, inputs)]
        has_cuda = any(sample.is_cuda for sample in samples)
        disguise = Disguise(self.symbols, self._locator.here)
        try:
            autocast = [] if has_cuda else [(torch.autocast, "__init__", self._autocast)]
            substitutes = [*autocast, *PACKED_CHECKS]
            with self._rehearsal.sandbox.restored() as visit, substituted(substitutes), whole_batched_nms(self.symbols):
                routed = self._rehearsal.interceptor.routed_to(self._custom_call)
                code_run = self._rehearsal.sandbox.python_run() if self._follows_python else []
                followed = python_followed(self.symbols, code_run, only_types=not rewires)
                disguised = disguise.worn() if self._follows_python else contextlib.nullcontext()
                carrier, holders = self._rehearsal.carrier, visit.snapshot.holders
                try:
                    with followed, disguised, files_spared(), routed, self.recorder.recording(), self:
                        result = self._rehearsal.call(fakes)
                    self._take_result(result)
                finally:  # a trace may have stopped only because it took the state for constants
                    self.further_state = further_slots(carrier.slots, holders, self.recorder)
                for holder in holders:
                    self._refuse_rebindings(holder)
                self.recorder.problems += shared_writes(carrier, self.recorder)
        except CaptureStopped as stop:
            self.recorder.problems.append(stop.problem)
        except Stopped as stop:  # on a path that no eager run took
            what, advice = stop.args
            self.recorder.problems.append(Problem(f"{what}.", self._locator.of_error(stop), advice))
        except Exception as error:
            self.hashed_a_size = isinstance(error, TypeError) and bool(re.search("unhashable.*SymInt", str(error)))
            self.recorder.problems.append(self._untraceable(error))
        finally:
            torch.clear_autocast_cache()  # it may hold fake copies of the weights
        if disguise.hashed_at and not self.hashed_a_size:
            self.hashed_a_size = True
            what = "A dynamic size is used as a key here. That raises while it is traced, and the model catches it."
            self.recorder.problems.append(Problem(what, disguise.hashed_at, _KEY_ADVICE))
        if self.output_structure is None:
            graph.outputs = [value for node in graph.nodes for value in node.outputs[:1]]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.symbols.is_inside_torch:
            return function(*args, **kwargs)
        with self.symbols.inside_torch((args, kwargs)):
            result = self._call(function, args, kwargs)
        if (name := step_name(function, result)) is not None:
            self.steps.append((name, self._locator.here()))
        return result

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(function, "__name__", "")
        if len(self.recorder.graph.nodes) > 2 * MOST_OPS:  # a loop that is long only at the greatest shapes
            self.recorder.stop(f"{TOO_MANY_OPS}.", LOOP_ADVICE)
        if is_assertion(function):
            return self._assertions.append(asserted(args, kwargs))
        if name in _VALUE_READS:
            return self.recorder.read_values(function, args, kwargs)
        if name in _DATA_READS:
            return self.recorder.read_values(function, args, kwargs, _LEAVES_TORCH, OPAQUE_ADVICE)
        if name == "__set__" and isinstance(args[1], FakeTensor):
            self.recorder.stop("This replaces a tensor's .data, which capture cannot follow.", "Assign the tensor.")
        if name in ("__repr__", "__format__"):
            return f"<traced tensor of {args[0].dtype}>"  # a print in forward must not stop the trace
        if name == "__getitem__":
            args = with_computed_scalars_applied(args[0], args[1], self._is_computed)
        if name == "__setitem__" and has_computed_scalars(args[1], self._is_computed):
            return set_at_computed_scalars(args[0], args[1], args[2], self._is_computed)
        # torch 2.1's C++ matmul cannot take dynamic sizes, but its Python one can.
        with enable_python_dispatcher() if name in _PRODUCTS else contextlib.nullcontext():
            return self._replacements.get(function, function)(*args, **kwargs)

    def _is_computed(self, tensor: torch.Tensor) -> bool:
        return self.recorder.real_value(tensor) is None

    def _shape(self, port: Input) -> tuple[Dim, ...]:
        for axis, name in port.dynamic_axes.items():
            self.symbols.new_axis(name, port.min_shape[axis], port.max_shape[axis], port.max_shape[axis])
        return port.shape

    def _take_result(self, result: Any) -> None:
        try:
            structure, tensors = Structure.of(result, "result")
        except NotRepresentable as error:
            kind = "a dynamic size" if isinstance(error.value, SYMBOLIC) else f"a {type(error.value).__name__}"
            what = f"The model's {error.path} is {kind}, which an engine cannot return."
            raise CaptureStopped(
                Problem(what, Location(), "Return tensors, in lists, tuples, dicts or dataclasses.")
            ) from error
        if not tensors:
            raise CaptureStopped(Problem("The model returns no tensor.", Location()))
        if self._assertions:
            tensors = self._with_assertions(tensors)
        self.recorder.graph.outputs = [self.recorder.value_of(tensor) for tensor in tensors]
        self.output_structure = structure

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

    def _untraceable(self, error: Exception) -> Problem:
        if any(frame.f_code is copy.deepcopy.__code__ for frame, _ in traceback.walk_tb(error.__traceback__)):
            what = "This makes a deep copy during the call, which cannot be traced."
            return Problem(what, self._locator.of_error(error), _advice_for_a_copy(self._rehearsal.sandbox.model))
        summary = (str(error).strip().splitlines() or [""])[0]
        what = f"This runs in eager but cannot be traced ({type(error).__name__}: {summary})."
        hint = "A dynamic size is not a Python int while it is traced. " if self.symbols.ranges.bounds else ""
        return Problem(what, self._locator.of_error(error), hint + OPAQUE_ADVICE)

    def _autocast(
        self, real: Any, cast: Any, device_type: str, dtype: Any = None, enabled: bool = True, *more: Any, **named: Any
    ) -> None:
        if device_type == "cuda" and enabled:
            what = "CUDA autocast has no effect on a model that is captured on the CPU, so its dtypes would differ."
            advice = "Convert on the GPU, or remove the autocast and pass fp16_mode=True."
            self.recorder.problems.append(Problem(what, self._locator.here(), advice))
        real(cast, device_type, dtype, enabled, *more, **named)

    def _custom_call(self, registration: Registration, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.symbols.is_inside_torch:
            return function(*args, **kwargs)
        with self.symbols.inside_torch():
            return self._record_custom_call(registration, function, (args, kwargs))

    def _record_custom_call(self, registration: Registration, function: Callable[..., Any], arguments: Any) -> Any:
        number = len(self.calls)
        seen = [run.custom_calls[number] for run in self._runs if number < len(run.custom_calls)]
        if len(seen) < len(self._runs) or len({(id(call.registration), _ranks(call)) for call in seen}) > 1:
            self.recorder.stop(f"{registration.method_str} is not called in the same way for every input.")
        if leaves(torch.SymFloat, arguments):
            self.recorder.stop(f"{registration.method_str} is given a float computed from a dynamic size.")
        tensors, sizes = leaves(torch.Tensor, arguments), leaves(torch.SymInt, arguments)
        results = [self._custom_result(number, index, seen) for index in range(len(_ranks(seen[0])))]
        size_samples = [evaluate(self.symbols.size(size), self._runs[0].lengths) for size in sizes]
        self.calls.append(CustomCall(seen[0], function, arguments, results, size_samples))
        made = CUSTOM(tensors, sizes, number)
        for index, position in {key: value for call in seen for key, value in call.written.items()}.items():
            made[index] = tensors[position].copy_(made[index])
        return replace_leaves(torch.Tensor, made, seen[0].result)

    def _custom_result(self, number: int, index: int, seen: Sequence[SeenCall]) -> Value:
        """An axis whose length differed between eager runs gets its length from the user's layers."""
        tensors = [leaves(torch.Tensor, call.result)[index] for call in seen]
        shape: list[int | Size] = []
        for axis, lengths in enumerate(zip(*(tensor.shape for tensor in tensors))):
            if len(set(lengths)) == 1:
                shape.append(lengths[0])
                continue
            name = axis_name(f"{seen[0].registration.name}#{number}[{index}]", axis)
            by_shape: dict[Any, int] = {}
            for run, length in zip(self._runs, lengths):
                run.lengths[name] = length
                if by_shape.setdefault(tuple(tensor.shape for tensor in run.inputs), length) != length or not length:
                    method = seen[0].registration.method_str
                    self.recorder.stop(f"{method} has a result whose shape depends on a tensor's values.")
            shape.append(self.symbols.new_axis(name, min(lengths), max(lengths), lengths[-1]))
        return Value(tuple(shape), tensors[0].dtype, tensors[0].device)


def _advice_for_a_copy(model: object) -> str:
    """A library's predictor copies the network that it wraps, as it sets itself up."""
    children = [name for name, _ in model.named_children()] if isinstance(model, torch.nn.Module) else []
    network = f"its .{children[0]}" if len(children) == 1 else "that network"
    return (
        f"If this object wraps a network with steps of its own before and after it, convert {network} in its place.\n"
        "Otherwise make the copy in __init__, or use clone() for a tensor."
    )


def _ranks(call: SeenCall) -> tuple[int, ...]:
    return tuple(tensor.ndim for tensor in leaves(torch.Tensor, call.result))
