"""What is measured in PyTorch before a build, so that the engine's numbers are eager's."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Collection, Iterator, Sequence

from .._base.errors import Location
from .._build.half_sums_probe import adds_in_half
from .._build.int8.cache import saved_peaks
from .._build.request import Request
from .._numerics import has_tf32, is_product, products_to_widen
from .._rewrite import as_computed
from .._rewrite.decompose import decomposed
from .._rewrite.fold import folded
from .._rewrite.precision import with_weights_beyond_half
from .._safety import safeguards_for


def with_precautions(request: Request) -> Request:
    request = replace(with_safeguards(request), to_widen=())
    return replace(request, to_widen=_ChosenWhenRead(request))


class _ChosenWhenRead(Collection[Location]):
    """The products to widen. A network that leaves none to TensorRT never asks."""

    def __init__(self, request: Request) -> None:
        self._request = request

    @cached_property
    def _chosen(self) -> list[Location]:
        return further_sums(self._request)

    def __len__(self) -> int:
        return len(self._chosen)

    def __iter__(self) -> Iterator[Location]:
        return iter(self._chosen)

    def __contains__(self, location: object) -> bool:
        return location in self._chosen


def with_safeguards(request: Request) -> Request:
    safeguards = safeguards_for(request.captured, request.options, request.kept, _calibrated_peaks(request))
    if request.options.refittable and request.options.fp16_mode and not request.captured.problems:
        # A refit keeps these in float32, also once a weight such as a layer scale has grown to fit.
        unfit = with_weights_beyond_half(as_computed(request.captured, True, request.kept))
        safeguards = replace(safeguards, beyond_half=safeguards.beyond_half | unfit)
    return replace(request, safeguards=safeguards)


def _calibrated_peaks(request: Request) -> Sequence[float]:
    """With a saved calibration, the data at hand need not be what it was made of."""
    if not request.calibration:
        return []
    options = request.options
    return saved_peaks(options.int8_calib_cache) if options.has_saved_calibration() else request.calibration.peaks


def further_sums(request: Request) -> list[Location]:
    """The products to widen, beside those that the request has.

    Without TF32, as on Xavier, a widened product would leave the tensor cores. So there it must be asked for.
    """
    captured, options, widens = request.captured, request.options, request.options.widen_sums
    if widens is None:
        is_ours_to_type = not (request.calibration or request.placement or options.use_onnx)
        has_products = any(map(is_product, captured.graph.nodes)) and not captured.problems
        widens = options.fp16_mode and is_ours_to_type and has_products and has_tf32(request.device) and adds_in_half()
    if not widens or captured.problems:
        return []
    captured = replace(captured, graph=folded(decomposed(captured.graph, captured.symbols, only_ours=True)))
    return products_to_widen(captured, options.fp16_mode, request.kept, request.to_widen)
