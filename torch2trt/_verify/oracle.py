"""Eager's results for one call, and how far rounding can move them."""

from __future__ import annotations

import functools
from typing import Any, Iterator

import torch

from . import eager
from .decisions import Decisions
from .rounding import Noisy, Rounding
from .subject import Call, Subject

_SMOOTH_DRAWS, _ALTERNATIVES = 4, 64


class Oracle:
    def __init__(self, model: Any, subject: Subject, call: Call, device: torch.device, rounding: Rounding) -> None:
        self.call, self.rounding = call, rounding
        self._model, self._subject, self._device = model, subject, device
        self.decisions = Decisions(model)
        self._alternatives: list[list[torch.Tensor] | None] = []
        self.problem = ""  # how the results are nested unlike the engine's
        with eager.running(model, call, device, self.decisions) as outcome:
            try:
                tensors = subject.arranged(*outcome)
            except ValueError as error:
                tensors, self.problem = [], str(error)
            self.results = _copied(tensors)
            self.origins = list(map(self.decisions.origin_of, tensors))

    def drift(self, number: int) -> float:
        """The furthest that rounding moved a float output, with every choice held as it was."""
        return self._smooth[0][number]

    def spread(self, step: int) -> torch.Tensor | None:
        """The deviation of each score that a step ranks, likewise."""
        return self._smooth[1].get(step)

    def alternatives(self) -> Iterator[list[torch.Tensor]]:
        """Results with near-ties falling other ways. They are made as they are needed."""
        for count in range(_ALTERNATIVES):
            if count == len(self._alternatives):
                # Each draw is added and subtracted, so that a near-tie falls both ways.
                self._alternatives.append(self._under(Noisy(self.rounding, count // 2, (1, -1, 2, -2)[count % 4])))
            if (results := self._alternatives[count]) is not None:
                yield results

    @functools.cached_property
    def _smooth(self) -> tuple[list[float], dict[int, torch.Tensor]]:
        rankings = [origin.ranking for origin in self.origins if origin.ranking]
        scores = {ranking.step: ranking.scores for ranking in rankings if ranking.scores.is_floating_point()}
        drifts = [0.0] * len(self.results)
        squares: dict[int, torch.Tensor] = {}
        for seed in range(_SMOOTH_DRAWS):
            mode = Noisy(self.rounding, seed, 1, self.decisions, scores)
            if (results := self._under(mode)) is None:
                continue
            for number, (y, want) in enumerate(zip(results, self.results)):
                if want.is_floating_point() and want.numel() and y.shape == want.shape:
                    drifts[number] = max(drifts[number], float(_moved(y, want).max()))
            for step, seen in mode.scores.items():
                squares[step] = _moved(seen, scores[step]).square_() / _SMOOTH_DRAWS + squares.get(step, 0)
        return drifts, {step: total.sqrt().cpu() for step, total in squares.items()}

    def _under(self, mode: Noisy) -> list[torch.Tensor] | None:
        try:
            with eager.running(self._model, self.call, self._device, mode, mode.given) as outcome:
                return _copied(self._subject.arranged(*outcome))
        except (RuntimeError, IndexError, ValueError, AssertionError):
            return None  # the model is at the edge of failing, and this draw excuses nothing


def _copied(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [y.detach().to("cpu", copy=True) for y in tensors]


def _moved(y: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    return (y.float() - want.float()).abs_().nan_to_num_(0.0, 0.0)
