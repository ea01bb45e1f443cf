"""Eager's results for one call, and how far rounding can move them."""

from __future__ import annotations

from typing import Iterator

import torch

from .._ir.dtypes import as_real
from .decisions import Decisions
from .eager import Eager, Misnested, unless_eager_rejects
from .noise import Noisy
from .rounding import Rounding
from .tolerances import Scales, Sizes

_DRAWS = (4, 12)  # one draw comes before them. It allows no more than the first do, and settles most doubts
_LOUD_GAIN, _LOUD_PAIRS, _ALTERNATIVES = 16, 4, 64
_MOST_KEPT_VALUES = 1 << 20  # in each alternative


class Oracle:
    """It runs eager again only as far as the doubts about an engine require."""

    def __init__(self, eager: Eager, rounding: Rounding) -> None:
        self.rounding, self._eager = rounding, eager
        self.decisions = Decisions(eager.locate)
        self.problem = ""  # why no results can agree, as when they are nested unlike the engine's
        try:
            with eager.running(self.decisions, lambda x: x) as tensors:
                self.results, self.lineages = _copied(tensors), list(map(self.decisions.lineage_of, tensors))
        except Misnested as error:
            self.results, self.lineages, self.problem = [], [], str(error)
        is_capped = rounding.is_coarse and not self.decisions.has_half  # or eager is no better
        self.scales = {n: Scales(y, rounding, is_capped) for n, y in enumerate(self.results) if y.is_floating_point()}
        rankings = [lineage.ranking for lineage in self.lineages if lineage.ranking]
        self._scores = {ranking.step: ranking.scores for ranking in rankings if ranking.scores.is_floating_point()}
        self._squares: dict[int, torch.Tensor] = {}  # of the scores' moves, summed over the quiet draws
        self._flips: dict[int, float] = {}
        self._quiet: list[dict[int, Sizes]] = []
        self._loud: list[dict[int, Sizes]] = []
        self._alternatives: dict[int, list[torch.Tensor] | None] = {}

    def tolerances(self, number: int, got: torch.Tensor, row_axis: int | None = None) -> Iterator[torch.Tensor]:
        """Ever wider ones for a float output, from more and more runs with every choice held as it was."""
        is_smooth = row_axis is None and not self.lineages[number].follows_a_choice
        own = self.scales[number].moves_to(got) if is_smooth else None

        def from_draws(count: int, loud: list[dict[int, Sizes]]) -> torch.Tensor:
            moves = ([draw[number] for draw in draws if number in draw] for draws in (self._quiet[:count], loud))
            return self.scales[number].tolerances(next(moves), next(moves), own, row_axis)

        # What is not finite is judged later, with the last tolerance given. So one draw must not be the last.
        is_finite = got.isfinite().all() and self.results[number].isfinite().all()
        for count in (0, 1 if is_finite else 0, *_DRAWS):  # the outputs that share rows go through them in step
            self._draw_quietly(count)
            yield from_draws(count, [])
        # Each draw is added and subtracted, so that a value near an edge falls both ways.
        gains = [(seed, sign * _LOUD_GAIN) for seed in range(_LOUD_PAIRS) for sign in (1, -1)]
        self._loud = self._loud or [self._moves(self._held(seed, gain)) for seed, gain in gains]
        yield from_draws(_DRAWS[-1], self._loud)

    def spreads(self, step: int) -> Iterator[torch.Tensor | None]:
        """The deviation of each score that a step ranks, likewise. Draws that are yet to be made count as 0."""
        for count in (1, *_DRAWS) if step in self._scores else (0,):
            self._draw_quietly(count)
            draws = max(len(self._quiet), _DRAWS[0])
            yield (self._squares[step] / draws).sqrt_() if step in self._squares else None

    def flips(self, step: int) -> float:
        """The largest share of a step's indices that rounding changes."""
        self._draw_quietly(_DRAWS[-1])
        return self._flips.get(step, 1.0)

    def alternatives(self) -> Iterator[list[torch.Tensor]]:
        """Results with near-ties falling other ways. The first two break ties by place, as engines do."""
        draws = [(0, 0), (1, 0), *((count // 2, (1, -1, 2, -2)[count % 4]) for count in range(_ALTERNATIVES))]
        for count, (seed, gain) in enumerate(draws):
            if count in self._alternatives:
                results = self._alternatives[count]
            else:
                results = self._under(Noisy(self.rounding, seed, gain, self._eager.learned))
            if sum(y.numel() for y in results or ()) <= _MOST_KEPT_VALUES:
                self._alternatives[count] = results
            if results is not None:
                yield results

    def _draw_quietly(self, count: int) -> None:
        for seed in range(len(self._quiet), count):
            mode = self._held(seed, 1)
            self._quiet.append(self._moves(mode))
            self._flips.update({step: max(share, self._flips.get(step, 0.0)) for step, share in mode.flips.items()})
            for step, seen in mode.scores.items():
                moved = (seen.float() - self._scores[step].float()).nan_to_num_(0.0, 0.0, 0.0)
                self._squares[step] = moved.square_().add_(self._squares.get(step, 0))

    def _held(self, seed: int, gain: float) -> Noisy:
        return Noisy(self.rounding, seed, gain, self._eager.learned, self.decisions, self._scores)

    def _moves(self, mode: Noisy) -> dict[int, Sizes]:
        alike = ((n, y) for n, y in enumerate(self._under(mode) or ()) if y.shape == self.results[n].shape)
        return {n: self.scales[n].moves_to(y) for n, y in alike if n in self.scales}

    def _under(self, mode: Noisy) -> list[torch.Tensor] | None:
        with unless_eager_rejects(ValueError, AssertionError), self._eager.running(mode, mode.given) as tensors:
            return _copied(tensors)
        return None  # the model is at the edge of failing, and this draw excuses nothing


def _copied(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [as_real(y.detach()).to("cpu", copy=True) for y in tensors]
