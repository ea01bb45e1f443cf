"""Finds out whether a model's result depends on earlier calls, random numbers, the time, or what it reads.

The model is called in eager again and again. Whatever keeps changing is marked, and each branch on it is taken both
ways, so a threshold of 10,000 needs no more calls than one of 3. Every call must compute what the first did.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections import deque
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, Callable, Iterator, Sequence

import torch
from torch.overrides import TorchFunctionMode

from ..._base.errors import Location, Problem, warn_caller
from ..._base.trees import leaves
from ..._ir.structure import NotRepresentable, Structure
from ..isolation.chance import Outside
from ..isolation.holders import Queued
from ..isolation.model_code import STATE_ADVICE, is_deliberate, model_lines
from ..isolation.sandbox import Sandbox, Visit
from ..isolation.scratch import files_spared
from ..isolation.snapshot import Snapshot
from ..isolation.system_calls import watched
from ..isolation.tensors import is_assertion
from ..isolation.time_limits import HeldClocks, TimeLimit
from ..locations import Locator
from ..patching import patched
from ..tracing import CaptureStopped
from .calculations import follow_calculations
from .changes import GROWN_LENGTH, Changes
from .lineage import Influence, Lineage, Reaches
from .opaque_uses import Absent, OpaqueUses
from .questions import Questions
from .readings import Readings
from .telling_values import dissects_text, telling_lengths, telling_spellings
from .unknowns import Choice, Course, Line, Lost, Unknown, computed

_MOST_CALLS = 400
_FEW_CHOICES = 4  # up to this many are tried in every combination
_MOST_REPEATS = 8  # of one choice in a loop
_READS = ("tolist", "numpy", "__array__", "__dlpack__")
_SIZES = ("shape", "size", "numel", "__len__")
_JOINS = ("cat", "concat", "stack")
_MOST_JOINED = 64  # of the tensors in a list that was made long on trial, to spare memory
_RARE_EFFECT = "Only some calls reach this {}(), which acts outside the model, so their results cannot be tried."
_NO_TIME_LIMIT = "An engine always gives what the model gives when it is on time. It leaves out the time limit"
_LEAST_SECONDS = 0.99  # a limit below a second is part of what the model computes, and no guard against a stall
_TIMINGS = 3
_DEPENDS_ON_LIMIT = "The result depends on a time limit of {:.2g} s, and an engine has none."
_LIMIT_ADVICE = "Raise the limit or remove it, or keep that part outside the converted module."
_EFFECT_ADVICE = "An engine would never do it. Move it out of the converted module."


def dependence_on_history(
    sandbox: Sandbox,
    call: Callable[[list[torch.Tensor]], Any],
    inputs: Sequence[torch.Tensor],
    *other_inputs: Sequence[torch.Tensor],
) -> Problem | None:
    """`call` runs the sandbox's model, through `call_model`, on tensors like `inputs`. The others are only timed."""

    def search(follows_calculations: bool) -> dict[Location, TimeLimit]:
        with sandbox.eager() as visit:
            return _Search(sandbox, visit, call, inputs, follows_calculations).run()

    try:
        try:
            time_limits = search(False)
        except Lost:  # the stand-ins are not the real thing in every use, so they are tried only where needed
            time_limits = search(True)
    except Reaches as found:
        source, location = found.influence.source, found.influence.location
        if isinstance(source, Outside):
            what = f"The result may depend on {source}, and an engine would keep the value that it has now."
            return Problem(what, location or Location(), "Pass it in as an input, or read it once, in __init__.")
        what = f"The result may depend on {source}, which changes from call to call, and an engine cannot keep it."
        return Problem(what, location or Location(), STATE_ADVICE)
    except CaptureStopped as stop:
        return stop.problem
    for location, limit in time_limits.items():
        what = _DEPENDS_ON_LIMIT.format(limit.seconds)
        if limit.seconds < _LEAST_SECONDS:
            return Problem(f"{what} Only a limit of a second or more is left out.", location, _LIMIT_ADVICE)
        for given in (inputs, *other_inputs):
            if (taken := _time_taken(sandbox, call, given, limit)) > limit.seconds:
                return Problem(f"{what} Eager takes {taken:.2g} s, and so runs late.", location, _LIMIT_ADVICE)
    for location in time_limits:
        warn_caller(f"{_NO_TIME_LIMIT} {location.with_source()}")
    return None


def _time_taken(
    sandbox: Sandbox, call: Callable[[list[torch.Tensor]], Any], inputs: Sequence[torch.Tensor], limit: TimeLimit
) -> float:
    """From the limit's first reading of a clock to its last. A slow call is repeated, since the machine may be busy."""
    times: list[float] = []
    while len(times) < _TIMINGS and min(times, default=math.inf) > limit.seconds:
        with sandbox.eager() as visit, files_spared():
            clocks = visit.chance.clocks = HeldClocks(limit.lines)
            with contextlib.suppress(Exception):  # made-up values may break the model's assertions
                call([tensor.clone() for tensor in inputs])
        times.append(clocks.longest)
    return min(times)


@dataclass(frozen=True)
class _Trial:
    state: Snapshot
    flipped: tuple[Choice, ...] = ()
    blame: Influence | None = None  # the last choice that was flipped on the way here
    length: int | None = None  # of each growing list
    spelt: dict[Line, tuple[str, ...]] = field(default_factory=dict)
    is_first_call: bool = False  # which may fill caches from outside


class _Search:
    def __init__(
        self,
        sandbox: Sandbox,
        visit: Visit,
        call: Callable[[list[torch.Tensor]], Any],
        inputs: Sequence[torch.Tensor],
        follows_calculations: bool,
    ) -> None:
        self._follows_calculations = follows_calculations
        self._sandbox, self._chance, self._call, self._inputs = sandbox, visit.chance, call, inputs
        self._locator = Locator(sandbox.model)
        self._lineage = Lineage(self._locator.here)
        self._course = Course(self._lineage)
        self._changes = Changes(self._course)
        self._questions = Questions(self._course, self._what_changes, follows_calculations)
        self._readings = Readings(self._course)
        self._opaque = OpaqueUses(sandbox, self._course)
        self._chance.on_call, self._chance.clocks = computed, HeldClocks()
        self._time_limits: dict[Location, TimeLimit] = {}
        self._usual_effects: set[tuple[Location, ...]] = set()
        self._first: tuple[Any, dict[int, Location]] | None = None  # the first call's results and steps
        self._tried: set[Choice | Line] = set()
        self._grown: dict[frozenset[str], Snapshot] = {}  # by what grows in each

    def run(self) -> dict[Location, TimeLimit]:
        """Gives the time limits that change the result."""
        self._explore(_Trial(self._sandbox.snapshot(), is_first_call=True))
        for state in self._grown.values():
            for length in telling_lengths(self._changes.growing(state), state.holders, self._sandbox.code_run()):
                self._explore(_Trial(state, length=length))
        return self._time_limits

    def _explore(self, first: _Trial) -> None:
        trials = deque([first])
        for _ in range(_MOST_CALLS):
            trial = trials.popleft()
            try:
                trials.extend(self._attempt(trial))
            except Reaches:
                if not (trial.blame and isinstance(trial.blame.source, TimeLimit)):
                    raise
                limit = self._time_limits.setdefault(trial.blame.location or Location(), trial.blame.source)
                limit.tighten(trial.blame.source)
            if not trials:
                return
        raise Reaches(trials[0].blame or Influence(self._changes.names()))

    def _attempt(self, trial: _Trial) -> Iterator[_Trial]:
        """Gives the trials that follow from it."""
        trial.state.restore()
        self._changes.mark(trial.state, trial.length)
        if self._follows_calculations:
            follow_calculations(trial.state.holders, self._sandbox.code_run())
        state, known_code = self._sandbox.snapshot(), self._sandbox.count_functions()
        before = self._changes.fingerprints(state)
        self._opaque.note(state)
        try:
            has_result = self._compare(trial, state)
        except Lost:
            if self._sandbox.count_functions() == known_code:
                raise
            trial.state.restore()  # code that ran for the first time had no stand-ins among its globals yet
            yield replace(trial, state=self._sandbox.snapshot())
            return
        if not has_result:
            yield from [trial] * self._course.savers.has_news
            return
        choices, after = self._course.choices, self._sandbox.snapshot()
        self._refuse_queues(after)
        has_new_code = self._sandbox.count_functions() > known_code  # so `before` lacks that code's globals
        is_news = self._changes.note(before, after) | self._opaque.note(after) | self._course.savers.has_news
        if is_news or has_new_code or (trial.is_first_call and not trial.blame):
            for flipped in dict.fromkeys([(), trial.flipped]):
                yield replace(trial, state=after, flipped=flipped, is_first_call=False)
        if not trial.length and (growing := set(self._changes.growing(after))) - set().union(*self._grown):
            self._grown[frozenset(growing)] = after
        for line in self._course.written.keys() - self._tried:
            self._tried.add(line)
            if dissects_text(line[0], self._sandbox.code_run()):
                raise Reaches(self._course.written[line])
            for numbers in telling_spellings(line[0], after.holders, self._sandbox.code_run(), self._changes.is_moving):
                yield replace(trial, spelt={line: numbers}, blame=self._course.written[line])
        order = list(choices)
        later = order[order.index(trial.flipped[-1]) + 1 :] if trial.flipped and trial.flipped[-1] in order else order
        for choice in later:
            # A loop that has been made to go on must be left to end.
            is_repeat = choice[-1] >= (1 if trial.flipped else _MOST_REPEATS)
            is_combined = len(choices) <= _FEW_CHOICES and not trial.length and not trial.spelt
            if not is_repeat and choice not in trial.flipped and (choice not in self._tried or is_combined):
                self._tried.add(choice)
                yield replace(trial, flipped=(*trial.flipped, choice), blame=choices[choice])

    def _refuse_queues(self, state: Snapshot) -> None:
        """A queue cannot be filled on trial, since a `put` might then wait for ever."""
        names = {name for code in self._sandbox.code_run() for name in code.co_names}
        for holder in state.holders if names & {"get", "get_nowait", "queue"} else ():
            if type(holder) is Queued and any(map(self._lineage.is_from_inputs, leaves(torch.Tensor, holder.saved))):
                raise Reaches(Influence(holder.name))

    @contextlib.contextmanager
    def _kept_inside(self, trial: _Trial) -> Iterator[None]:
        """An effect that `files_spared` cannot divert is allowed only on the lines where a real call has one."""

        def on_effect(name: str, frame: FrameType) -> None:
            lines = model_lines(frame)
            if not (trial.blame or trial.length):
                self._usual_effects.add(lines)
            elif lines and lines not in self._usual_effects:
                raise CaptureStopped(Problem(_RARE_EFFECT.format(name), lines[0], _EFFECT_ADVICE))

        def on_draw(value: Any, source: str) -> Any:
            return value if trial.is_first_call and isinstance(source, Outside) else self._course.unknown(value, source)

        def on_call(frame: FrameType, compiled: Any) -> None:
            self._course.savers.note_call(frame, compiled)
            self._questions.note_call(frame, compiled)

        self._chance.on_draw = on_draw
        on_read = (lambda name, frame: None) if trial.is_first_call else self._readings.refuse
        with files_spared(), self._readings.followed(trial.is_first_call), watched(on_read, on_effect, on_call):
            yield

    def _compare(self, trial: _Trial, state: Snapshot) -> bool:
        """Raises if this call differs from the first. False if the model refuses the call, and so gives no result."""
        inputs = [tensor.clone() for tensor in self._inputs]
        self._lineage.start_call(inputs)
        self._course.start(trial.flipped, trial.spelt)
        self._chance.seeded.clear()
        running = patched([(self._course, "thread", threading.get_ident())])
        opaque = contextlib.nullcontext() if trial.is_first_call else self._opaque.followed(state)
        uses = _Uses(self._lineage, self._changes.resized, self._questions)
        try:
            with running, self._kept_inside(trial), opaque, uses, self._lineage:
                result = self._call(inputs)
        except (Exception, SystemExit) as error:
            is_for_a_none = isinstance(error, (TypeError, AttributeError)) and "None" in str(error)
            is_for_a_none &= any(isinstance(choice[2], Absent) for choice in trial.flipped)
            is_no_result = isinstance(error, SystemExit) or is_deliberate(error) or is_for_a_none
            if is_no_result or self._course.savers.note_error(error):
                return False
            source = self._changes.names() or self._chance.last_source or self._opaque.source()
            raise Lost(trial.blame or Influence(source, self._locator.of_error(error))) from error
        for unknown in leaves(Unknown, result):
            raise Reaches(Influence(unknown._source))
        try:
            structure, tensors = Structure.of(result, "result")
        except NotRepresentable:
            structure, tensors = None, leaves(torch.Tensor, result)
        if influence := self._lineage.influence_on([*tensors, *inputs]):
            raise Reaches(influence)
        results, steps = (structure, list(map(self._lineage.describe, [*tensors, *inputs]))), self._lineage.steps
        self._first, self._questions.are_usual = self._first or (results, steps), False
        if results != self._first[0]:
            both = {**steps, **self._first[1]}
            detour = next((both[step] for step in both if (step in steps) != (step in self._first[1])), None)
            raise Reaches(trial.blame or Influence(self._what_changes(), detour))
        return True

    def _what_changes(self) -> str:
        return self._changes.names() or "something that it keeps"


class _Uses(TorchFunctionMode):
    def __init__(self, lineage: Lineage, resized: set[str], questions: Questions) -> None:
        super().__init__()
        self._lineage, self._resized, self._questions = lineage, resized, questions

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_assertion(function):
            return None
        name = getattr(function, "__name__", "")
        name = function.__self__.__name__ if name == "__get__" and hasattr(function.__self__, "__name__") else name
        if name in _JOINS and args and len(args[0]) >= GROWN_LENGTH and (kept := self._lineage.influence_on(args)):
            self._resized.add(kept.source)
            args = (args[0][-GROWN_LENGTH:], *args[1:]) if len(args[0]) > _MOST_JOINED else args
        influence = self._lineage.influence_on(args) if name in (*_READS, *_SIZES) else None
        if influence and (name in _READS or influence.source in self._resized):
            raise Reaches(self._lineage.placed(influence))
        args, kwargs = self._questions.given_to_torch((args, kwargs or {}))
        return self._questions.followed(name, args, computed(function, *args, **kwargs))
