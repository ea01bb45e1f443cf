"""Works out a model's safeguards: exact forms, checks, layers in float32, and a limit for each input."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from functools import partial
from typing import Iterator, Sequence

import torch

from .._capture import Capture
from .._capture.inputs import HARSH
from .._ir.graph import Graph, Node, Value
from .._ir.limits import NON_FINITE, Limit
from .._ir.options import Options
from .._ir.safeguards import Safeguards, factors_of
from . import lengths, ops, roles
from .exposure import Exposure
from .extents import Extent
from .headroom import MARGIN, Headroom, Magnitudes, largest_bearable
from .trials import Outcome, Source, Trials
from .underflow import underflowing
from .users_ops import may_make_non_finite
from .worst_case import WorstCase

# An engine must take this multiple of its sample's values, and at least those of normalised photographs.
_BEYOND_THE_SAMPLE, _ORDINARY = 1.5, 6.0
_BYTE, _SPENT = 255.0, 0.75
_LARGEST = {torch.bool: _BYTE, torch.int32: 2.0**31 - 2.0**7, torch.int64: 2.0**48}  # float32 holds them too
_MOST_SEARCHES, _MOST_ROUNDS = 8, 3
_RUNGS = [MARGIN**power for power in range(1, 9)]


class Search:
    def __init__(self, graph: Graph, captured: Capture, options: Options) -> None:
        self._graph, self._captured, self._options = graph, captured, options
        self._headroom = Headroom(graph, may_leave_half=not options.use_onnx)
        self.at_risk: list[Node] = []  # those that an optimised input overflows, where that cannot be cured
        doubted = {node for node in graph.nodes if may_make_non_finite(node, captured.custom_calls)}
        self._has_half = bool(self._headroom.in_half)
        # Float32 has so much room that it matters little which inputs are the harshest.
        self._patterns = HARSH if self._has_half else HARSH[:1]
        at_the_sample = Trials(graph, captured.runs[0], captured.custom_calls)
        self._trials = list(filter(None, [at_the_sample, lengths.trials_at_the_greatest(graph, captured)]))
        others = [Trials(graph, run, captured.custom_calls).seen for run in lengths.other_runs(captured)]
        views = [*(trials.seen for trials in self._trials), *others]
        self.seen = {x: Extent.around(view[x] for view in views) for x in views[0]}
        smallest, self._masks = lengths.smallest_lengths(captured), roles.masks_among(graph)
        taken = {x: views[0][x].plus(*["-inf"] * (x in self._masks)).non_finite for x in graph.inputs}
        count = min(len(captured.state), len(captured.written_inputs))  # a part of a model writes none
        self._next_state = dict(zip(graph.inputs[::-1][:count], graph.outputs[::-1]))
        taken.update((x, taken[x] | views[0][y].non_finite) for x, y in self._next_state.items())
        self._images: list[Source] = [x for x in graph.inputs if len(x.shape) > 2]
        self._near_poles = roles.near_poles(graph)
        self._unmet = set(itertools.product(roles.conditions_before(graph, self._headroom.in_half), (False, True)))
        self._underflowing = underflowing(graph, captured)
        self._beyond_half = list(self._underflowing)
        self._exposure = Exposure(graph, views[0], self.seen, taken, smallest, doubted, self._has_half)
        for _ in range(_MOST_ROUNDS):
            self._least = self._required()
            if not (found := self._make_room() - self._exposure.overflowing):
                break
            self._exposure = replace(self._exposure, overflowing=self._exposure.overflowing | found)

    def safeguards(self) -> Safeguards:
        magnitudes, scales = self._against_the_weights(self._largest())
        self._take_what_is_cleaned(magnitudes)
        exposure = self._exposure
        sources = [(node, exposure.source_for(node)) for node in self._graph.nodes]
        limits = {number: self._limit(x, magnitudes) for number, x in enumerate(self._graph.inputs)}
        return Safeguards(
            {number: limit for number, limit in limits.items() if limit},
            {node.origin: source for node, source in sources if source},
            frozenset(node.origin for node, source in sources if source and exposure.meets_infinities(node)),
            {node.origin: magnitudes.get(node, math.inf) for node in exposure.checked},
            frozenset(node.origin for node in exposure.checked_masks),
            frozenset(node.origin for node in self._beyond_half),
            frozenset(node.origin for node in self._near_poles),
            scales=scales,
        )

    def faults_without_safeguards(self) -> Iterator[tuple[Node, str]]:
        """For a network that is not ours to change: where it would go wrong in silence, and how."""
        lost = self._exposure.lost_by_plain_layers()
        yield from ((node, f"may lose NaN or infinities from {source}") for node, source in lost)
        yield from ((node, "may overflow in half precision") for node in self._headroom.overflowing)
        yield from ((node, "has values too small for half precision") for node in self._underflowing)

    def _against_the_weights(self, most: Magnitudes) -> tuple[Magnitudes, dict[int, float]]:
        """Returns lower magnitudes, and scales."""
        if not self._has_half or self._options.int8_mode:  # INT8 saturates, and its calibration is for one network
            return most, {}
        worst = WorstCase(self._graph, self._captured, self._headroom, self._trials[-1], self._options)
        bearable = 1.0
        while True:
            photographs = {x: _BYTE for x in self._images if most.get(x, 0) >= _BYTE > self._least[x]}
            least = self._least_beside(most)
            magnitudes, loads = worst.limits(most, {**least, **photographs}, least, self._exposure)
            full = {place for place, load in loads.items() if load > bearable}
            crowded = [node for node in self._headroom.watched if full.intersection(self._headroom.places(node, least))]
            if not crowded or self._options.use_onnx:
                self.at_risk = crowded
                return magnitudes, worst.scales
            self._beyond_half += self._headroom.in_half.intersection(crowded)
            self._headroom.release(crowded)
            bearable /= 2  # so that the rounds end soon, however many layers can be driven that far
            if in_eager := {node.outputs[0] for node in crowded if node.outputs[0].dtype == torch.float16}:
                self._exposure = replace(self._exposure, overflowing=self._exposure.overflowing | in_eager)
                self._least = {**self._required(), **self._least}
                most = {**self._least, **most}

    def _take_what_is_cleaned(self, magnitudes: Magnitudes) -> None:
        """A model that begins by replacing NaN or infinities takes them, whatever its sample."""
        for x, kind in itertools.product(roles.maybe_cleaned(self._graph)[:_MOST_SEARCHES], NON_FINITE):
            taken = self._exposure.taken
            exposure = replace(self._exposure, taken={**taken, x: taken[x] | {kind}})
            changed = {y for y in exposure.sources if exposure.kinds_in(y) != self._exposure.kinds_in(y)}
            if not roles.stay_local(self._graph, changed):
                continue
            outcome = self._trials[0].run(self._harshest, magnitudes, exposure, {x: float(kind)})
            if self._headroom.load(outcome) <= MARGIN * _SPENT:
                self._exposure = exposure

    def _required(self) -> Magnitudes:
        """The magnitudes that the engine must take, whatever that costs."""
        sources: list[Source] = [x for x in self._graph.inputs if x.dtype != torch.bool and x not in self._masks]
        sources += [node for node, is_unbounded in self._exposure.checked.items() if is_unbounded]
        required = {}
        for source in sources:
            seen = max(self.seen[x].peak for x in _values_of(source))
            ordinary = _BYTE if _values_of(source)[0].dtype == torch.uint8 else _ORDINARY
            required[source] = min(max(_BEYOND_THE_SAMPLE * seen, ordinary), _most(source))
        return self._with_room_for_the_state(required) if self._next_state else required

    def _with_room_for_the_state(self, required: Magnitudes) -> Magnitudes:
        """Its sample is often all zeros, and says nothing of what such calls will leave in it."""
        for pattern in HARSH:
            peaks = self._trials[0].run(pattern, required, self._exposure, {}).peaks
            reached = {x: min(peaks.get(y, 0.0), _most(x)) for x, y in self._next_state.items() if x in required}
            required = {**required, **{x: max(required[x], peak) for x, peak in reached.items()}}
        return required

    def _make_room(self) -> set[Value]:
        """Returns the values that may overflow in eager itself."""
        by_pattern = {pattern: self._run(pattern, self._least) for pattern in self._patterns}
        outcomes = list(itertools.chain(*by_pattern.values()))
        outcomes += [Outcome({x: extent.peak for x, extent in self.seen.items()})] * self._has_half
        delicate = (node for node in self._near_poles if node.precision == torch.float16)
        crowded = self._headroom.make_room(outcomes, also=delicate)
        self._beyond_half += crowded
        self._least_load, self._harshest = max(
            (self._headroom.load(outcome), pattern) for pattern, own in by_pattern.items() for outcome in own
        )
        in_half = {node.outputs[0] for node in crowded if node.outputs[0].dtype == torch.float16}
        return in_half.union(*(outcome.overflowed for outcome in outcomes))

    def _largest(self) -> Magnitudes:
        """Each input by itself, so that one with little room does not cramp the others, and then all together."""
        found, groups = dict(self._least), self._groups()
        for group in groups:
            alone = self._largest_alone(group)
            found.update((source, alone[source]) for source in group)
        least = self._least_beside(found)
        if groups and len(groups) + len(self._patterns) > 2:
            found = largest_bearable(least, found, self._least_load, partial(self._load, self._patterns))
        # Photographs of 0 to 255 are far milder than the trials, so for their sake most of the margin is spent.
        images = [x for x in self._images if _BYTE / MARGIN < found.get(x, 0) < _BYTE]
        raised = {**found, **dict.fromkeys(images, _BYTE)}
        loads = (self._load([pattern], raised) for pattern in self._patterns)
        return raised if images and all(load < MARGIN * _SPENT for load in loads) else found

    def _least_beside(self, found: Magnitudes) -> Magnitudes:
        """An integer that bears anything is an index or a mask, and must not be given a limit for the others' sake."""
        return {s: found[s] if _is_a_free_integer(s, found[s]) else size for s, size in self._least.items()}

    def _largest_alone(self, group: Sequence[Source]) -> Magnitudes:
        load = partial(self._load, [self._harshest])
        found = largest_bearable(self._least, {source: _most(source) for source in group}, self._least_load, load)
        may_be_filtered = self._has_half and any(node.op_name in ops.COMPARISONS for node in self._graph.nodes)
        # A filter such as where(x < 5000, x, 0) hides from the largest trials what it lets through.
        for factor in _RUNGS if may_be_filtered and _values_of(group[0])[0].dtype.is_floating_point else ():
            rung = {source: self._least[source] * factor for source in group}
            if any(rung[source] >= found[source] / MARGIN for source in group):
                break
            if load({**self._least, **rung}) > 1:
                return largest_bearable(self._least, rung, self._least_load, load)
        return found

    def _groups(self) -> list[list[Source]]:
        inputs = [source for source in self._least if isinstance(source, Value)]
        groups: list[list[Source]] = [[x] for x in inputs]
        if len(inputs) > _MOST_SEARCHES:
            groups = [[x for x in inputs if x.dtype.is_floating_point == kind] for kind in (True, False)]
        return list(filter(None, [*groups, [source for source in self._least if isinstance(source, Node)]]))

    def _load(self, patterns: Sequence[str], magnitudes: Magnitudes) -> float:
        return max(self._headroom.load(outcome) for pattern in patterns for outcome in self._run(pattern, magnitudes))

    def _run(self, pattern: str, magnitudes: Magnitudes) -> list[Outcome]:
        """No pattern lands on a sensor's code for a hole. So an answer that no trial has met is planted in another."""
        outcomes = [trials.run(pattern, magnitudes, self._exposure, {}) for trials in self._trials]
        self._unmet.difference_update(*(outcome.answers for outcome in outcomes))
        unmet = dict(sorted(self._unmet, key=lambda pair: pair[1]))
        return outcomes + [trials.run(pattern, magnitudes, self._exposure, unmet) for trials in self._trials if unmet]

    def _limit(self, x: Value, magnitudes: Magnitudes) -> Limit | None:
        if x.dtype.is_floating_point:
            takes = tuple(kind for kind in NON_FINITE if kind in self._exposure.taken[x])
            return Limit(magnitudes.get(x, _most(x)), takes)
        return None if x.dtype == torch.bool or _is_a_free_integer(x, magnitudes[x]) else Limit(magnitudes[x])


def _is_a_free_integer(source: Source, magnitude: float) -> bool:
    return not _values_of(source)[0].dtype.is_floating_point and magnitude >= _most(source)


def _values_of(source: Source) -> list[Value]:
    return [source] if isinstance(source, Value) else factors_of(source)


def _most(source: Source) -> float:
    dtype = _values_of(source)[0].dtype
    if dtype.is_floating_point:
        return min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)
    return _LARGEST.get(dtype) or torch.iinfo(dtype).max
