"""Takes a model with new weights through the stages, with a refit in the place of the build."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Mapping, Sequence

from .. import _trt
from .._base.errors import BuildError, ConversionError, WrongEngine, report, warn_caller
from .._build import building, refitter
from .._build.building import Build
from .._build.definition import Definition, define
from .._build.interface import Placed
from .._build.outline import Layer, outline
from .._build.request import Request
from .._ir.options import Options
from .._runtime import Engine
from . import arguments
from .opening import opened
from .pipeline import finished
from .precautions import further_sums, with_safeguards
from .recipe import Recipe, allows_tf32, operations_of, sample_shapes
from .verification import verifier

_CONVERT_AGAIN = "The engine is as it was. Convert this model with torch2trt() instead."


def as_converted(engine: Engine, inputs: Any) -> tuple[Any, dict[str, Any]]:
    """The samples in the form that the conversion had them in, and the keywords that repeat it."""
    assert engine.signature and engine.recipe
    recipe, signature = Recipe(**engine.recipe), engine.signature.without_state()
    arguments.read_samples(inputs)
    given = signature.bind((), inputs) if isinstance(inputs, Mapping) else signature.bind(inputs, {})
    tensors = signature.flatten(given)
    signature.check_shapes([x.shape for x in tensors])
    if not engine.target and tensors[0].device != engine.load().device:
        raise ValueError(f"The model and its inputs must be on {engine.device}, as the engine is.")
    inputs = dict(zip(signature.parameters, given)) if recipe.is_called_by_name else list(given)
    structure, ports = arguments.read_samples(inputs)[0], signature.inputs
    least = [
        [0 if port.dynamic_axes.get(axis) in signature.may_be_zero else n for axis, n in enumerate(port.min_shape)]
        for port in ports
    ]
    return inputs, {
        **recipe.keywords,
        "refittable": True,
        "target": engine.target,
        "input_names": Placed(port.name for port in ports),
        "output_names": Placed(port.name for port in signature.returned),
        "min_shapes": structure.unflatten(least),
        "opt_shapes": structure.unflatten([port.opt_shape for port in ports]),
        "max_shapes": structure.unflatten([port.max_shape for port in ports]),
    }


def refitted(engine: Engine, model: Any, inputs: Any, options: Options) -> Engine:
    """A new engine. The given one is not touched."""
    assert engine.recipe
    recipe = Recipe(**engine.recipe)
    with opened(model, inputs, options) as request, _trt.listening() as messages:
        _check_operations(recipe, request)
        request = recipe.with_earlier_safeguards(with_safeguards(recipe.with_decisions(request)))
        made = define(request, messages)
        held, wanted = [Layer(*layer) for layer in recipe.layers], outline(made.network)
        _check_layers(recipe, engine, made, held, wanted)
        try:
            if engine.target:  # quirks.REFITS_ONLY_ON_A_GPU
                new = building.built(made, messages).engine
            else:
                new = _loaded(made, refitter.refitted(engine, held, made.network, wanted, messages))
            verifier(request)(Build(request, new))
        except (BuildError, WrongEngine) as error:
            error.args = (f"{request.model_name} cannot be refitted. {error}\n{_CONVERT_AGAIN}",)
            raise
        if further := further_sums(request):
            warn_caller(
                f"With these weights, a conversion would add {len(further)} more product(s) in float32, the first in "
                f"{further[0]}. This engine's error may be more than twice that of eager in half precision. Convert "
                "the model again if that matters."
            )
        # The engine's layers keep their first names, whatever this model calls its submodules.
        layers = [[old.name, layer.form, layer.weights] for old, layer in zip(held, wanted)]
        new.recipe = vars(replace(recipe, layers=layers))
        return finished(new, request)


def _loaded(made: Definition, plan: Any) -> Engine:
    try:
        return building.engine_for(made, plan)
    except RuntimeError as error:
        raise BuildError(f"The refitted engine does not load: {error}") from error


def _check_operations(recipe: Recipe, request: Request) -> None:
    captured = request.captured
    if captured.problems:
        raise report(request.model_name, captured.problems)
    operations, nodes = operations_of(captured), captured.graph.nodes
    if (place := _first_difference(recipe.operations, operations)) is not None:
        where = f" {nodes[place].location.with_source()}" if place < len(nodes) else "."
        raise ConversionError(
            f"{request.model_name} has another architecture than the model that this engine was converted from.\n"
            f"Where that had {recipe.operations[place]}, it has {operations[place]}{where}\n"
            f"{_other_causes(recipe, request)}{_CONVERT_AGAIN}"
        )


def _check_layers(recipe: Recipe, engine: Engine, made: Definition, held: list[Layer], wanted: list[Layer]) -> None:
    request = made.request
    place = _first_difference(*([*(layer.form for layer in side), ""] for side in (held, wanted)))
    assert engine.signature
    if place is None and made.signature.precision == engine.signature.precision:
        return
    where = next((f", first {step.location.with_source()}" for step in made.steps if place in step.layers), ".")
    raise ConversionError(
        f"{request.model_name} needs other layers than this engine has{where}\n"
        "A setting such as a stride or a slope may differ, or its weights may need float32 or an exact form where the "
        f"first ones did not.\n{_other_causes(recipe, request)}{_CONVERT_AGAIN}"
    )


def _first_difference(old: Sequence[str], new: Sequence[str]) -> int | None:
    """The last item of each is unlike the others, so one that is longer differs there."""
    return next((place for place, (a, b) in enumerate(zip(old, new)) if a != b), None)


def _other_causes(recipe: Recipe, request: Request) -> str:
    """What is not as it was at conversion, beside the model."""
    causes = ""
    if sample_shapes(request) != recipe.sample_shapes:
        causes += f"The cause may also be the samples, whose shapes were {[*map(tuple, recipe.sample_shapes)]}.\n"
    if allows_tf32() != recipe.allows_tf32:
        flags = "torch.backends.cudnn.allow_tf32 was {}, and torch.backends.cuda.matmul.allow_tf32 {}"
        causes += f"The cause may also be TF32: {flags.format(*recipe.allows_tf32)}.\n"
    return causes
