"""Builds, checks and falls back, until there is an engine or no fallback is left."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable

from .. import _trt
from .._base.errors import BuildError, ConversionError, WrongEngine, warn_caller
from .._build import building, faults
from .._build.building import Build
from .._build.definition import Definition, define
from .._build.request import Request
from .._capture import Capture
from .._trt.weak_typing import UnsafeInHalf
from .fallbacks import FALLBACKS


@dataclass
class Attempts:
    """A trial is one of many engines that look into another. Only its routes may change, and its failure is brief."""

    verified: Callable[[Build], Build] = lambda build: build  # raises WrongEngine
    is_trial: bool = False
    mismatch: str = ""  # of the first engine that was wrong
    failed: list[Request] = field(default_factory=list)  # that one, and those that were meant to replace it

    def first_sound(self, request: Request) -> Build:
        outcome: Build | Request = request
        while isinstance(outcome, Request):  # each network is freed, with its weights, before the next is made
            outcome = self._attempt(outcome)
        return outcome

    def _attempt(self, request: Request) -> Build | Request:
        with request.typing(), _trt.listening() as messages:
            made = define(request, messages)
            try:
                return self.verified(building.built(made, messages))
            except (BuildError, WrongEngine) as error:
                if (following := self._fallback(made, error)) is not None:
                    return following
                if not self.is_trial and not self.mismatch:
                    error.args = (f"{error}{_lines_at_fault(made, error)}",)
                raise

    def _fallback(self, made: Definition, error: ConversionError) -> Request | None:
        if isinstance(error, WrongEngine):
            self.mismatch = self.mismatch or str(error)
        for answers, next_request, gives_up in FALLBACKS:
            # Once an engine has been wrong, a replacement that does not build is no better.
            is_due = bool(self.mismatch) if answers is WrongEngine else isinstance(error, answers)
            if is_due and (answers is BuildError or not self.is_trial) and (following := next_request(made, error)):
                self.failed += [made.request] * (answers is WrongEngine)
                if gives_up:
                    warn_caller(f"torch2trt tries again without {gives_up}, because {error}")
                return following
        self.failed += [made.request] * bool(self.mismatch)
        return None


def _lines_at_fault(made: Definition, error: ConversionError) -> str:
    request = made.request

    def builds(part: Capture) -> bool:
        with _trt.listening() as messages:
            return building.can_be_built(define(request.for_part(part).changed(build_cache=False), messages), messages)

    named = faults.named_lines(str(error), made.network, made.steps)
    may_search = not request.options.use_onnx and not isinstance(error, UnsafeInHalf)  # the exporter takes no part
    return named or (faults.searched_lines(request.captured, builds) if may_search else "")
