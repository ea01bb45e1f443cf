"""Runs the model in eager before it is traced. These runs are what the graph must later reproduce."""

from __future__ import annotations

import contextlib
import inspect
from dataclasses import dataclass, field
from typing import Any, Callable, ContextManager, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from ..._base.errors import ConversionError, FailsInEager, Location
from ..._base.trees import leaves
from ..._ir.custom_calls import SeenCall
from ..._ir.ops import OFFSETS_ADVICE, OFFSETS_REFUSAL
from ..._ir.ports import Input, axis_lengths, profile_count
from ..._ir.recurrent import KINDS, packable
from ..._ir.sizes import Lengths
from ..._ir.structure import NotRepresentable, Structure
from ..._ir.user_converters import Registration
from ..inputs import at_first_places, fresh_values, repeated
from ..isolation.model_code import Stopped, is_deliberate, model_lines
from ..isolation.opaque import is_extension_op
from ..isolation.sandbox import Sandbox, Visit
from ..isolation.system_calls import watched
from ..isolation.tensors import is_assertion
from ..isolation.time_limits import HeldClocks
from ..locations import Locator, call_model
from ..patching import ONE_THREAD, patched
from ..saved_programs import SavedPrograms
from .interception import Interceptor, observe
from .sharing import Sharing

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout)
_BATCH_NORM, _EMBEDDING_BAG = F.batch_norm, F.embedding_bag
_LAYOUT_QUESTIONS = ("is_contiguous", "stride", "storage_offset", "dim_order", "_is_view", "is_set_to")
MOST_OPS = 30_000
TOO_MANY_OPS = (
    f"The model runs more than {MOST_OPS:,} operations in one call, which is the most that an engine may have"
)
LOOP_ADVICE = "A loop is unrolled. Write it as one operation on a whole tensor, or convert its body and loop in Python."


@dataclass
class Run:
    """One eager call of the model."""

    label: str
    inputs: list[torch.Tensor]
    lengths: Lengths
    structure: Structure | None = None  # of the result, if an engine can return it
    results: list[torch.Tensor] = field(default_factory=list)
    inputs_after: list[torch.Tensor] = field(default_factory=list)
    steps: list[tuple[str, Location]] = field(default_factory=list)
    custom_calls: list[SeenCall] = field(default_factory=list)
    layout_answers: list[tuple[str, Location, Any]] = field(default_factory=list)
    sharing: Sharing = field(default_factory=Sharing)
    copy: Callable[[torch.Tensor], torch.Tensor] = torch.clone  # of each input
    is_sample: bool = False  # other values may break the model's assertions


def step_name(function: Any, result: Any) -> str | None:
    """Calls that make tensors are the steps by which an eager run and a trace are compared."""
    return getattr(function, "__name__", "") if leaves(torch.Tensor, result) else None


def _has_invalid_offsets(input: torch.Tensor, weight: torch.Tensor, offsets: Any = None, **options: Any) -> bool:
    """Random ones would trip an assertion in eager's CUDA kernel, which spoils the whole process."""
    if offsets is None or offsets.ndim != 1 or not len(offsets):
        return False
    return bool(offsets[0] != 0 or offsets[-1] > input.numel() or (offsets.diff() < 0).any())


def _layout(args: Any, kwargs: Any) -> Any:
    tensor = leaves(torch.Tensor, (args, kwargs))[0]
    return tensor.stride(), tensor.storage_offset()


class _Watcher(TorchFunctionMode):
    def __init__(self, run: Run, locator: Locator) -> None:
        super().__init__()
        self._run, self._locator = run, locator
        self._depth = self._ops = 0
        self.calls_extension_ops = False
        self._is_one_op = False  # a custom call or a recurrent layer, however many ops it runs

    def count_op(self) -> None:
        self._ops += not self._is_one_op
        if self._ops > MOST_OPS:
            raise Stopped(TOO_MANY_OPS, LOOP_ADVICE)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._depth:
            return function(*args, **kwargs)
        if is_assertion(function) and not self._run.is_sample:
            return None
        if function is torch._pack_padded_sequence and not self._run.is_sample:
            args = args[0], packable(args[1], args[0].shape[args[2]]), args[2]
        self._refuse_training(function, args, kwargs)
        self.calls_extension_ops |= is_extension_op(function)
        if function is _EMBEDDING_BAG and _has_invalid_offsets(*args, **kwargs):
            where = self._locator.here().with_source()
            raise ConversionError(f"embedding_bag: {OFFSETS_REFUSAL} {where}\n{OFFSETS_ADVICE}")
        self._depth += 1
        try:
            self._run.sharing.before_use((args, kwargs))
            with patched([(self, "_is_one_op", True)]) if function in KINDS.values() else contextlib.nullcontext():
                result = function(*args, **kwargs)
            result = self._run.sharing.after_call(getattr(function, "__name__", ""), args, result, self._locator.here)
        finally:
            self._depth -= 1
        if (name := step_name(function, result)) is not None:
            self._run.steps.append((name, self._locator.here()))
            if name.startswith("as_strided"):  # which reads memory as it lies
                self._run.layout_answers.append((f"{name}()", self._locator.here(), _layout(args, kwargs)))
        elif (name := getattr(function, "__name__", "")) in _LAYOUT_QUESTIONS:
            self._run.layout_answers.append((f"{name}()", self._locator.here(), result))
        return result

    def custom_call(self, registration: Registration, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._depth:
            return function(*args, **kwargs)
        with patched([(self, "_depth", 1), (self, "_is_one_op", True)]):
            result, seen = observe(registration, function, args, kwargs)
        self._run.custom_calls.append(seen)
        return result

    def _refuse_training(self, function: Any, args: Any, kwargs: Any) -> None:
        if function is not _BATCH_NORM and function not in _DROPOUTS:
            return
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        if given["training"] and (given["running_mean"] is not None if function is _BATCH_NORM else given["p"] > 0):
            raise ConversionError(
                f"{function.__name__} is in training mode {self._locator.here().with_source()}\n"
                "Call model.eval() before converting. If the model calls this function itself, "
                "pass it training=self.training."
            )


class Rehearsal:
    def __init__(self, model: Any, structure: Structure) -> None:
        self._model, self._structure = model, structure
        self.locator, self.interceptor = Locator(model), Interceptor(model)
        self.programs = SavedPrograms()
        self.sandbox = Sandbox(model, self.programs.followed)
        self.has_left_marks = False  # so that a later call could differ from the first
        self.usual_effects: set[tuple[Location, ...]] = set()  # the lines on which a real call acts outside the model
        self.steered: Callable[[], ContextManager[Any]] = contextlib.nullcontext  # entered around each call

    @property
    def may_remember(self) -> bool:
        return self.has_left_marks or self.sandbox.uses_opaque_code

    def call(self, inputs: list[torch.Tensor]) -> Any:
        with self.steered():
            return call_model(self._model, self._structure.unflatten(inputs))

    def rehearse(self, samples: Sequence[torch.Tensor], inputs: Sequence[Input]) -> list[Run]:
        """The sample, other values of its shapes, and other shapes."""

        def fresh_run(label: str, shapes: Sequence[Sequence[int]]) -> Run:
            return Run(label, fresh_values(samples, shapes), axis_lengths(inputs, shapes))

        sample_shapes = [tuple(sample.shape) for sample in samples]
        lengths = axis_lengths(inputs, sample_shapes)
        first = Run("the sample inputs", [sample.detach() for sample in samples], lengths, is_sample=True)
        runs = [first, fresh_run("a second call with random values", sample_shapes)]
        self._perform_on_valid_values(samples, *runs)
        smallest, usual, greatest = ([getattr(x, f"{end}_shape") for x in inputs] for end in ("min", "opt", "max"))
        others = {"min_shapes": smallest, "opt_shapes": usual}
        for number in range(1, profile_count(inputs)):  # TensorRT chooses kernels for each, so each must be compared
            others[f"shape_profiles[{number}]"] = [port.in_profile(number).opt_shape for port in inputs]
        others = {label: shapes for label, shapes in others.items() if shapes != sample_shapes}
        # The greatest shapes are costly, and the trace covers them, except for what a user's converter stands for.
        if smallest != greatest and (runs[0].custom_calls or not others):
            others["max_shapes"] = greatest
        for label, shapes in others.items():
            runs.append(fresh_run(label, shapes))
            self._perform_on_valid_values(samples, runs[-1])
        return runs

    def _perform_on_valid_values(self, samples: Sequence[torch.Tensor], *runs: Run) -> None:
        """A model that validates its inputs may reject the last run's, which are made up. It then gets the samples'.

        The samples' indices may lie beyond a shorter axis, so those give way to 0.
        """
        try:
            self.perform(*runs)
        except FailsInEager as failure:
            if isinstance(failure.__cause__, ZeroDivisionError) or is_deliberate(failure.__cause__):
                runs[-1].inputs = [repeated(sample, x.shape) for sample, x in zip(samples, runs[-1].inputs)]
            elif isinstance(failure.__cause__, IndexError) and not runs[0].is_sample:
                runs[-1].inputs = list(map(at_first_places, runs[-1].inputs))
            else:
                raise
            for run in runs:
                run.steps, run.custom_calls, run.layout_answers, run.sharing = [], [], [], Sharing()
            self.perform(*runs)

    def perform(self, *runs: Run) -> None:
        """Fills in the runs. They follow each other with no reset, so that state kept between calls shows."""
        with self.sandbox.eager() as visit:
            visit.chance.clocks = None if self.steered is contextlib.nullcontext else HeldClocks()
            for run in runs:
                # What a first call reads may only fill a cache.
                with contextlib.ExitStack() as watches:
                    if run is not runs[0]:
                        if runs[0].is_sample:
                            watches.enter_context(self.sandbox.library_state_found(visit))
                        watches.enter_context(watched(self.note_reading, self._note_effect))
                    self._perform(run, visit)
                self.has_left_marks = self.has_left_marks or visit.has_left_marks()

    def failure(self, *runs: Run) -> str | None:
        """Performs them, and says why if eager gives no result."""
        try:
            self.perform(*runs)
        except ConversionError as error:
            return str(error)
        return None

    def note_reading(self, name: str, frame: Any) -> None:
        self.has_left_marks = True

    def _note_effect(self, name: str, frame: Any) -> None:
        self.usual_effects.add(model_lines(frame))

    def _perform(self, run: Run, visit: Visit) -> None:
        run.inputs_after = list(map(run.copy, run.inputs))
        watcher = _Watcher(run, self.locator)
        counting = patched([(visit.ops, "on_op", watcher.count_op)])
        try:
            with counting, self.interceptor.routed_to(watcher.custom_call), watcher:
                result = self.call(run.inputs_after)
        except ConversionError:
            raise
        except Exception as error:
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in run.inputs)
            raise FailsInEager(
                f"The model fails in eager PyTorch on {run.label}, {shapes}, "
                f"{self.locator.of_error(error).with_source()}\n{type(error).__name__}: {error}"
            ) from error
        self.sandbox.uses_opaque_code |= watcher.calls_extension_ops
        with contextlib.suppress(NotRepresentable):  # the trace reports it
            run.structure, tensors = Structure.of(result, "result")
            run.sharing.before_use(tensors)
            run.results = [tensor.clone() for tensor in tensors]


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Runs a model apart from the caller's autograd mode and from other threads' conversions."""
    # On a GPU, `autograd.grad` would run its ops in a thread of torch's, which would wait for ONE_THREAD for ever.
    with ONE_THREAD, torch.inference_mode(False), torch.no_grad(), torch.autograd.set_multithreading_enabled(False):
        yield
