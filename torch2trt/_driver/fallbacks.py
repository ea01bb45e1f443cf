"""What to try after a build that fails, or an engine that is wrong. The first fallback that applies is taken."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable, NamedTuple

from .. import _trt
from .._base.errors import BuildError, ConversionError, Location, WrongEngine
from .._build import faults, selector_groups
from .._build.definition import Definition, with_islands
from .._build.int8.route import may_change_to_the_calibrator
from .._build.request import Request
from .._lower import fences
from .._numerics import is_product
from .._rewrite.int8.fake import may_have_own_steps
from .._trt.weak_typing import UnsafeInHalf
from .precautions import with_safeguards


class Fallback(NamedTuple):
    answers: type[ConversionError]
    next_request: Callable[[Definition, ConversionError], Request | None]  # None if it does not apply, or no longer
    gives_up: str = ""  # for a warning. A wrong engine has its own, and a resize's route tells of itself


def _with_more_islands(made: Definition, error: ConversionError) -> Request | None:
    blamed = faults.named_steps(str(error), made.network, made.steps)
    return with_islands(made, selector_groups.wanted_after(made.network, made.steps, blamed)) if made.movable else None


def _without_islands(made: Definition, error: ConversionError) -> Request | None:
    is_of_use = made.movable and made.request.options.islands and not isinstance(error, UnsafeInHalf)
    return made.request.changed(may_have_islands=False) if is_of_use else None


def _with_fences(made: Definition, error: ConversionError) -> Request | None:
    request, tried = made.request, made.request.options.edges_between_fences
    is_free = made.steps and request.may_have_float32_parts
    untried = [count for count in fences.MOST_EDGES if tried is None or count < tried]
    return request.changed(edges_between_fences=untried[0]) if is_free and untried else None


def _without_half(made: Definition, error: ConversionError) -> Request | None:
    return made.request.changed(fp16_mode=False) if made.request.options.fp16_mode else None


def _without_half_in_regions(made: Definition, error: ConversionError) -> Request | None:
    """TensorRT 8 compiles a loop, or what lies between fences, as one region, and may have no kernel for it."""
    has_loops = made.pins_half and _trt.count_layers(made.network, "LOOP_OUTPUT")
    return _without_half(made, error) if has_loops or made.request.options.edges_between_fences else None


def _avoiding_blamed_resizes(made: Definition, error: ConversionError) -> Request | None:
    """The second time, all of them: one at a time, a decoder would be built again for each of its resizes."""
    avoided, resizes = made.request.options.unbuilt_resizes, _resize_layers(made)
    blamed = resizes & {step.location for step in faults.named_steps(str(error), made.network, made.steps)}
    return made.request.changed(unbuilt_resizes=avoided | (resizes if avoided else blamed)) if blamed else None


def _without_plugins(made: Definition, error: ConversionError) -> Request | None:
    """The library must never stop a model from converting, unless the user asked for it."""
    options = made.request.options
    is_free = made.has_plugins and not options.plugins and options.resize != "plugin"
    return made.request.changed(plugins=False) if is_free else None


def _without_half_beside_qdq(made: Definition, error: ConversionError) -> Request | None:
    return _without_half(made, error) if made.pins_half and _trt.count_layers(made.network, "QUANTIZE") else None


def _rounding_in_floats(made: Definition, error: ConversionError) -> Request | None:
    request = made.request
    is_of_use = may_have_own_steps(request.captured.graph, request.options) and _trt.count_layers(
        made.network, "QUANTIZE"
    )
    return request.changed(rounds_in_floats=True) if is_of_use else None


def _with_the_calibrator(made: Definition, error: ConversionError) -> Request | None:
    request = made.request
    is_free = request.calibration and may_change_to_the_calibrator(request.options)
    return request.changed(int8_route="calibrator", int8_calib_cache=None) if is_free else None


def _avoiding_all_resizes(made: Definition, error: ConversionError) -> Request | None:
    if isinstance(error, UnsafeInHalf) or not (resizes := _resize_layers(made)):
        return None
    return made.request.changed(unbuilt_resizes=made.request.options.unbuilt_resizes | resizes)


def _by_exact_routes(made: Definition, error: ConversionError) -> Request | None:
    """Avoids at once all that the engine took on trust."""
    request, options = _without_plugins(made, error), made.request.options
    if options.resize == "auto" and not options.use_onnx and _trt.count_layers(made.network, "RESIZE"):
        return (request or made.request).changed(resize="exact-layers")
    return request


def _in_float32(made: Definition, error: ConversionError) -> Request | None:
    """It comes before any narrower choice of layers, since if it is wrong no part of it can help. A DLA has none."""
    request = made.request
    if not made.is_rounded or request.placement or not request.lowers_precision:
        return None
    return with_safeguards(replace(request.changed(fp16_mode=False, int8_mode=False), calibration=None))


def _with_all_sums_widened(made: Definition, error: ConversionError) -> Request | None:
    """For a model that is half in eager, which adds in float32."""
    request, options = made.request, made.request.options
    products = [node.location for node in request.captured.graph.nodes if is_product(node)]
    is_free = not (request.placement or options.use_onnx or options.widen_sums is False)
    is_of_use = made.is_rounded and len(products) > len(request.to_widen)
    return replace(request.changed(widen_sums=True), to_widen=products) if is_free and is_of_use else None


FALLBACKS = (
    Fallback(UnsafeInHalf, _with_more_islands),
    Fallback(UnsafeInHalf, _with_fences),
    Fallback(UnsafeInHalf, _without_half, "fp16_mode"),
    Fallback(BuildError, _avoiding_blamed_resizes),
    Fallback(BuildError, _without_islands),
    Fallback(BuildError, _without_half_in_regions, "fp16_mode"),
    Fallback(BuildError, _without_plugins, "its plugins"),
    Fallback(BuildError, _without_half_beside_qdq, "fp16_mode"),
    Fallback(BuildError, _rounding_in_floats, "INT8 for its fake quantisation"),
    Fallback(BuildError, _with_the_calibrator, "Q/DQ layers"),
    Fallback(BuildError, _avoiding_all_resizes),
    Fallback(WrongEngine, _by_exact_routes),
    Fallback(WrongEngine, _rounding_in_floats),
    Fallback(WrongEngine, _in_float32),
    Fallback(WrongEngine, _with_all_sums_widened),
)


def _resize_layers(made: Definition) -> set[Location]:
    """The lines that have one, and have not been told to avoid it."""
    places = {
        step.location
        for step in made.steps
        for index in step.layers
        if _trt.layer_type(made.network.get_layer(index)) == "RESIZE"
    }
    return places - made.request.options.unbuilt_resizes
