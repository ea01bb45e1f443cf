"""Lets the model run, and then leaves it and the rest of the process as they were."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, Callable, ContextManager, Iterator

import torch
from torch.nn.modules.lazy import LazyModuleMixin

from ..._base.errors import ConversionError, Location
from ..locations import Locator
from ..patching import ONE_THREAD, substituted, unpatched
from ..plain_forms import plain_form_of
from ..rewiring import is_rewired
from .chance import Chance, StandIn, is_source, numpys_draws, refuse_numpys_clock, stood_for
from .holders import Fields, Global, Holder, Queued
from .libraries import Variable, generators_keeper, variables_of
from .model_code import SHARED, STATE_ADVICE, Helpers, Stopped, first_calls_shown, model_lines, module_of
from .raw_memory import RawMemory
from .snapshot import Snapshot
from .system_calls import is_used
from .tensors import Contained, writes_undone


@dataclass
class Visit:
    """One stay in a sandbox."""

    snapshot: Snapshot
    chance: Chance
    ops: Contained | None = None
    environment: dict[str, str] = field(default_factory=os.environ.copy)
    # Where code first took NumPy's global generator itself, past the stand-ins, and the generator's state then.
    bare_generator: tuple[Location, Any] | None = None

    def note_code(self, frame: FrameType) -> None:
        """SciPy and scikit-learn do that for a seed of None."""
        if not self.bare_generator and {"mtrand", "_rand"} <= set(frame.f_code.co_names):
            self.bare_generator = (*model_lines(frame), Location())[0], numpys_draws()

    def has_left_marks(self) -> bool:
        """Whether a later call could differ from the first."""
        has_written = (self.ops and self.ops.originals) or self.environment != os.environ.copy()
        return bool(self.chance.last_source or has_written) or self.snapshot.has_changed()


class Sandbox:
    def __init__(self, model: Any, around: Callable[[], ContextManager[Any]] = contextlib.nullcontext) -> None:
        self.model = model
        self.around = around  # entered on each stay
        self.code: dict[int, tuple[CodeType, dict[str, Any]]] = {}  # of the model's that has run, with its globals
        self.uses_opaque_code = False  # whose state leaves no mark
        self._helpers: Helpers = {}
        self._used_helpers: Helpers = {}  # whose results the model does not drop, as it does a logger's
        self._library_state: list[Variable] = []

    def python_run(self) -> list[tuple[CodeType, dict[str, Any]]]:
        """The model's code, and what it calls in libraries that use no torch."""
        return [*self.code.values(), *self._helpers.values()]

    def code_run(self) -> list[CodeType]:
        return [code for code, _ in self.code.values()]

    def count_functions(self) -> int:
        """Code that is compiled anew on each call, as for a `namedtuple` or by `eval`, counts once."""
        return len({(code, code.co_filename.partition("<")[0]) for code in self.code_run()})

    def snapshot(self) -> Snapshot:
        return Snapshot(self.model, self.code.values(), self._library_state)

    @contextlib.contextmanager
    def library_state_found(self, visit: Visit) -> Iterator[None]:
        """Around a call that is not the first, and so fills no cache. What it changes is the model's from then on."""
        variables = list(variables_of([*self.code.values(), *self._used_helpers.values()]))
        kept = (function for function in visit.snapshot.unopened if id(function.__code__) in self._used_helpers)
        variables += [Variable(one.__code__, {one.__name__: one}, one.__name__) for one in kept]
        yield
        for variable in filter(Variable.may_change, variables):
            self._library_state.append(variable)
            self.code.update({key: one for key, one in self._helpers.items() if variable.is_kept_by(one[0])})
            self.uses_opaque_code = True

    @contextlib.contextmanager
    def restored(self) -> Iterator[Visit]:
        """For a trace, which follows eager runs and writes to no tensor."""
        with ONE_THREAD, _uncompiled(), _weights_unmoved():
            visit = Visit(self.snapshot(), Chance())
            try:
                _put_stand_ins(visit.snapshot.holders, visit.chance)
                with visit.chance.diverted(), self.around():
                    yield visit
            finally:
                visit.snapshot.restore()

    def new_code_followed(self, visit: Visit) -> ContextManager[None]:
        """Adds each function that runs to `code`, and its globals to what the visit restores."""

        def keep(add: Callable[..., None], *what: Any) -> None:
            known = len(visit.snapshot.holders)
            add(*what)
            for holder in visit.snapshot.holders[known:]:
                holder.saved = unpatched(holder.saved)
            _put_stand_ins(visit.snapshot.holders[known:], visit.chance)

        def add_code(frame: FrameType) -> None:
            if id(frame.f_code) not in self.code and not is_rewired(frame.f_code):
                refuse_numpys_clock(frame.f_code)
                visit.note_code(frame)
                self.code[id(frame.f_code)] = frame.f_code, frame.f_globals
                visit.chance.divert_classes(frame.f_code.co_names)
                keep(visit.snapshot.add_code, frame.f_code, frame.f_globals)

        def add_helper(frame: FrameType) -> bool:
            visit.note_code(frame)
            if module_of(frame).partition(".")[0] not in SHARED and is_used("", frame):
                refuse_numpys_clock(frame.f_code)
                self._used_helpers[id(frame.f_code)] = frame.f_code, frame.f_globals
            if (keeper := generators_keeper(frame)) is not None:
                keep(visit.snapshot.add_object, keeper)
            return keeper is not None  # the next call may be another object's

        return first_calls_shown(add_code, self._helpers, add_helper)

    @contextlib.contextmanager
    def eager(self) -> Iterator[Visit]:
        """The model must be called through `call_model`. Its writes last until the block ends."""
        with writes_undone():
            torch.empty(0, device="cpu")  # the first op under a mode imports modules, which must not keep stand-ins
        try:
            with self.restored() as visit, writes_undone() as visit.ops, self.new_code_followed(visit):
                visit.chance.divert_classes({name for code in self.code_run() for name in code.co_names})
                for module in visit.snapshot.modules:
                    if isinstance(module, LazyModuleMixin) and hasattr(module, "_initialize_hook"):
                        module.register_forward_pre_hook(_refuse_lazy, prepend=True)
                yield visit
                self.uses_opaque_code = self.uses_opaque_code or bool(visit.snapshot.opaque(self.code_run()))
                if changed := next(filter(RawMemory.has_changed, visit.snapshot.raw_memory), None):
                    raise ConversionError(
                        f"A call changes {changed.name}, and an engine cannot keep it.\n{STATE_ADVICE}"
                    )
                if visit.bare_generator and visit.bare_generator[1] != numpys_draws():
                    raise ConversionError(
                        "A library draws a random number from NumPy's global generator, which an engine cannot, "
                        f"{visit.bare_generator[0].with_source()}\nGive it a seed, or pass its result in as an input."
                    )
        except Stopped as stop:
            what, advice = stop.args
            raise ConversionError(f"{what}, {Locator(self.model).of_error(stop).with_source()}\n{advice}") from None


def _refuse_lazy(module: Any, args: Any) -> None:
    """Its first call changes its class and its parameters for good."""
    if module.has_uninitialized_params():
        advice = "Call the model once, or load its weights, before converting it."
        raise Stopped(f"{type(module).__name__} has no weights yet", advice)


def _weights_unmoved() -> ContextManager[None]:
    """Many models call this in `forward`. On a GPU it moves a layer's weights to new memory, and changes no result."""
    return substituted([(torch.nn.RNNBase, "flatten_parameters", lambda real, layer: None)])


def _uncompiled() -> ContextManager[Any]:
    """torch.compile gives up for good on what it meets under a dispatch mode. Before 2.6 it has no switch."""
    has_switch = hasattr(torch.compiler, "set_stance")
    return torch.compiler.set_stance("force_eager") if has_switch else contextlib.nullcontext()


def _put_stand_ins(holders: list[Holder], chance: Chance) -> None:
    for holder in holders:
        for key, value in holder.saved.items():
            real = stood_for(value)
            if is_source(real) and (not isinstance(holder, (Queued, Fields)) or holder.can_stand_in(value)):
                holder.put(key, StandIn(real, chance, holder.name_of(key)))
            elif isinstance(holder, Global) and (plain := plain_form_of(value)):
                holder.put(key, plain)
