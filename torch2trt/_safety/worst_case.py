"""Holds half precision to inputs that are optimised against the weights: by lower limits, by scales, or by float32."""

from __future__ import annotations

from functools import partial
from typing import Iterator

import torch

from .._capture import Capture
from .._ir.graph import Graph
from .._ir.options import Options
from .._ir.quantization import FAKE_QUANTIZATIONS
from .._rewrite.precision import with_weights_beyond_half
from .._rewrite.scaling import scaled
from . import lengths, roles
from .ascent import Ascent, Loads, top
from .exposure import Exposure
from .headroom import Headroom, Magnitudes, largest_bearable
from .scales import Scales, by_origin, scalable_groups, smaller_scales
from .tape import Switches
from .trials import Outcome, Trials
from .underflow import underflowing

# The ascent comes near the worst input, so it needs half the margin that the fixed patterns do.
MARGIN = 2
_ROOM = torch.finfo(torch.float16).max / MARGIN
_LOW = 0.5


class WorstCase:
    def __init__(self, graph: Graph, captured: Capture, headroom: Headroom, trials: Trials, options: Options) -> None:
        self._graph, self._captured, self._headroom = graph, captured, headroom
        has_own_steps = any(node.op in FAKE_QUANTIZATIONS for node in captured.graph.nodes)
        self._may_scale = not (options.use_onnx or has_own_steps)
        self._may_add_layers = not options.refittable  # other weights must give the same network
        self._trials = lengths.trials_with_a_wide_view(graph, captured, trials)
        self._scales: Scales = {}

    @property
    def scales(self) -> dict[int, float]:
        return by_origin(self._graph, self._scales)

    def limits(
        self, most: Magnitudes, wanted: Magnitudes, least: Magnitudes, exposure: Exposure
    ) -> tuple[Magnitudes, Loads]:
        """The largest magnitudes that are safe. If not even the least are, also the loads there.

        Values are scaled to keep the `wanted` magnitudes, if that is enough, and otherwise for the least.

        No gradient passes a comparison or a saturated curve. So a second ascent sets those as it likes.
        """
        magnitudes, loads = self._limits(most, wanted, least, exposure, {})
        if loads or not (switches := self._switches(magnitudes, exposure)):
            return magnitudes, loads
        wanted = {source: min(size, magnitudes[source]) for source, size in wanted.items()}
        return self._limits(magnitudes, wanted, least, exposure, switches)

    def _switches(self, magnitudes: Magnitudes, exposure: Exposure) -> Switches:
        known, curves = roles.switches_before(self._graph, self._headroom.watched, self._trials.seen)
        saturated = self._trials.run("signs", magnitudes, exposure, {}, curves=curves).saturated if curves else ()
        return {**dict.fromkeys(saturated), **known}

    def _limits(
        self, most: Magnitudes, wanted: Magnitudes, least: Magnitudes, exposure: Exposure, switches: Switches
    ) -> tuple[Magnitudes, Loads]:
        while True:
            ascent = Ascent(self._trials, exposure, self._loads, switches)
            load_at = partial(_top_at, ascent)
            magnitudes, load = ascent.climb(most, wanted, partial(self._scale, exposure, True))
            if load <= 1:
                # A load that grows with a square has made the ascent lower them too far.
                is_too_low = load < _LOW and magnitudes != most
                return largest_bearable(magnitudes, most, load, load_at) if is_too_low else magnitudes, {}
            for floor in [wanted] * (wanted != least) + [least]:
                loads, before = ascent.loads(floor), self._scales
                if top(loads) <= 1:
                    return largest_bearable(floor, magnitudes, top(loads), load_at), {}
                if self._scale(exposure, floor is not least, loads):
                    break
                wanted = least
            if top(loads := self._rescaled(loads, before)) > 1:
                return least, loads

    def _scale(self, exposure: Exposure, must_suffice: bool, loads: Loads) -> bool:
        graph, before = self._graph, self._scales
        # A scaled curve may not fuse with TensorRT's convolution. So it is only for what would otherwise be float32.
        choices = self._choices(before, exposure, loads, passes_curves=not must_suffice)
        for self._scales in choices:
            if must_suffice and top(self._rescaled(loads, before)) > 1:
                break
            if not underflowing(scaled(graph, self.scales, torch.float32), self._captured, unscaled=graph):
                return True
        self._scales = before
        return False

    def _choices(self, before: Scales, exposure: Exposure, loads: Loads, passes_curves: bool) -> Iterator[Scales]:
        """Those that pass curves come first. Ranking one scales all the weights, so the others wait until needed."""
        if not self._may_scale:
            return
        # An engine pads what has a counted length, and checks and exact forms are for whole values.
        counted = (x for x in self._graph.used_values() if any(map(self._captured.symbols.is_counted, x.shape)))
        fixed = {*counted, *exposure.sources}
        pressed = [place for place, load in loads.items() if load > _LOW and self._may_add_layers]
        tried: list[Scales] = []
        for passes in (True, False) if passes_curves else (False,):
            groups = scalable_groups(self._graph, self._headroom.in_half, fixed, pressed, passes)
            choices = [each for each in smaller_scales(before, groups, loads) if each not in tried]
            tried += choices
            yield from sorted(choices, key=self._count_unfit)

    def _count_unfit(self, scales: Scales) -> int:
        """The products whose scaled weights half cannot hold. Those would run in float32."""
        return len(with_weights_beyond_half(scaled(self._graph, by_origin(self._graph, scales), torch.float32)))

    def _rescaled(self, loads: Loads, before: Scales) -> Loads:
        return {place: load * self._scales.get(place, 1) / before.get(place, 1) for place, load in loads.items()}

    def _loads(self, outcome: Outcome) -> Loads:
        places = (place for node in self._headroom.watched for place in self._headroom.places(node, outcome.operands))
        return {place: outcome.peak_at(place) * self._scales.get(place, 1) / _ROOM for place in places}


def _top_at(ascent: Ascent, magnitudes: Magnitudes) -> float:
    return top(ascent.loads(magnitudes))
