"""Optimises a trial's inputs against the weights. Such inputs can go fifty times as far as any fixed pattern."""

from __future__ import annotations

import math
from functools import partial
from typing import Callable, Iterator, Mapping

import torch

from .exposure import Exposure
from .headroom import Magnitudes
from .tape import Drawn, Place, Switches, Tape
from .trials import Outcome, Trials

Loads = Mapping[Place, float]  # above 1 where a value is too near overflow

_STEPS = (2, 1.4, 1, 1, 0.7, 0.7, 0.5, 0.5)
_MOMENTUM = 0.5
_MOSTLY_FULL = 0.6
_AIM = 0.7  # of the room, which leaves some for the steps to come
# A trained network's loads settle within these steps. With random weights, sixty more raised them over fourfold.
_STEPS_AHEAD, _STALLED, _MOST_GROWTH = 16, 1.2, 4


class Ascent:
    """Raises the sum of the loads' squares. The largest load alone would stay on the hill where it began."""

    def __init__(
        self, trials: Trials, exposure: Exposure, loads_of: Callable[[Outcome], Loads], switches: Switches
    ) -> None:
        self._trials, self._exposure, self._loads_of = trials, exposure, loads_of
        self._tape = Tape(trials.device, switches)
        self._velocities: dict[Drawn, torch.Tensor] = {}
        self._doubt = 1.0

    def loads(self, magnitudes: Magnitudes) -> Loads:
        """After `climb`: on the worst inputs that it found, and with room for what more steps would add."""
        return {place: load * self._doubt for place, load in self._loads_of(self._run(magnitudes)).items()}

    def climb(self, most: Magnitudes, least: Magnitudes, cure: Callable[[Loads], bool]) -> tuple[Magnitudes, float]:
        """Lowers the magnitudes whenever they prove too large. Returns them, and the load there.

        `cure` is tried once, if even the least are too large. It says whether it has lowered the loads.
        """
        magnitudes, may_cure = most, True
        history: list[Loads] = []  # at these magnitudes
        worst: tuple[float, dict[Drawn, torch.Tensor]] = 0.0, {}
        for step in (*_STEPS, 0):
            outcome = self._run(magnitudes)
            history.append(loads := self._loads_of(outcome))
            high = top(loads)
            worst = (high, self._tape.units) if high >= worst[0] else worst
            following = {s: max(least[s], n * _AIM / high) for s, n in magnitudes.items()} if high > 1 else magnitudes
            if following == magnitudes and not self._may_overflow(history):
                break
            if not step:
                self._doubt = max(load * min(growth, _MOST_GROWTH) for load, growth in _outlook(history)) / worst[0]
                break
            weights = {place: (load / high) ** 2 / outcome.peak_at(place) for place, load in loads.items() if load}
            if not self._moved(self._tape.gradients(weights, partial(self._run, magnitudes)), step):
                break
            is_cured = False
            is_bound_to_overflow = high > _MOSTLY_FULL and len(history) > 3  # since it still rises
            if (high > 1 or is_bound_to_overflow) and magnitudes == least and may_cure:
                ahead = loads if high > 1 else {place: load / _MOSTLY_FULL for place, load in loads.items()}
                is_cured, may_cure = cure(ahead), False
            if is_cured or following != magnitudes:
                magnitudes, history, worst = most if is_cured else following, [], (0.0, {})
        self._tape.units = worst[1]
        self._tape.clear()
        return magnitudes, worst[0] * self._doubt

    def _run(self, magnitudes: Magnitudes) -> Outcome:
        self._tape.clear()
        return self._trials.run("signs", magnitudes, self._exposure, {}, self._tape)

    def _may_overflow(self, history: list[Loads]) -> bool:
        if len(history) > 2:
            return any(growth > _STALLED and load * growth > 1 for load, growth in _outlook(history))
        # In a sum of n terms, the worst signs give at most the root of n times what random ones do.
        return top(history[-1]) * math.sqrt(sum(unit.numel() for unit in self._tape.units.values())) > 1

    def _moved(self, gradients: Mapping[Drawn, torch.Tensor], step: float) -> bool:
        units = dict(self._tape.units)
        for key, gradient in gradients.items():
            direction = (gradient / gradient.abs().mean()).nan_to_num_(0.0, 0.0, 0.0)
            self._velocities[key] = direction + _MOMENTUM * self._velocities.get(key, 0)
            units[key] = (units[key] + step * self._velocities[key].sign()).clamp_(-1, 1)
        has_moved = not all(torch.equal(units[key], self._tape.units[key]) for key in gradients)
        self._tape.units = units
        return has_moved


def top(loads: Loads) -> float:
    return max(loads.values(), default=0.0)


def _outlook(history: list[Loads]) -> Iterator[tuple[float, float]]:
    """Each load, and the factor by which it would grow if it went on as in the last two steps."""
    for place in history[-1]:
        before, now = (max((loads.get(place, 0.0) for loads in part), default=0.0) for part in (history[:-2], history))
        yield now, (now / max(before, now / _MOST_GROWTH, 1e-30)) ** (_STEPS_AHEAD / 2)
