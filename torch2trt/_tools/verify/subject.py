"""What is verified: a converted module's engine, or with no GPU its network on the evaluator."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable, Iterator, Sequence

import torch

from ... import _trt
from ..._base.trees import leaves
from ..._build.interface import as_arguments
from ..._driver.arguments import read_samples
from ..._ir.signature import Signature
from ..._ir.structure import Structure
from ..._runtime.engine import Platform
from ...trt_module import TRTModule, engine_of, run_beside_the_state, running_signature
from ..reference import evaluated


def called(function: Callable[..., Any], arguments: Sequence[Any], keywords: Sequence[str]) -> Any:
    """The last of `arguments` go by name."""
    count = len(arguments) - len(keywords)
    return function(*arguments[:count], **dict(zip(keywords, arguments[count:])))


@contextlib.contextmanager
def _within_the_evaluator() -> Iterator[None]:
    """The ONNX parser and custom converters may add layers that it lacks."""
    try:
        yield
    except RuntimeError as error:
        if not any(isinstance(one, NotImplementedError) for one in (error, error.__cause__)):
            raise
        raise RuntimeError(
            "This module cannot be verified here. Its engine needs a GPU, and its network has a layer that the "
            f"evaluator lacks. Verify it on its GPU, or convert without use_onnx if that added the layer.\n{error}"
        ) from None


@dataclass(frozen=True)
class Call:
    label: str
    structure: Structure  # of a list of arguments
    keywords: Sequence[str]  # the names of the last of them
    tensors: Sequence[torch.Tensor]  # in the engine's order
    state: Sequence[torch.Tensor] = ()  # that the call meets


@dataclass(frozen=True)
class Subject:
    ran: str  # "engine" or "evaluator"
    place: str
    function: Callable[..., Any]
    signature: Signature
    device: torch.device
    is_foreign: bool  # it does not record the model's nesting and dtypes
    initial_state: Sequence[torch.Tensor] = ()  # `function` then takes a state after the arguments, and keeps none

    @staticmethod
    def of(converted: TRTModule) -> Subject:
        engine = engine_of(converted)
        if engine.handle is None:
            raise ValueError("This TRTModule has no engine. Call load_state_dict() first, or pass one in.")
        own, can_evaluate = engine.signature, engine.network is not None
        state = list(engine.initial_state.values())
        if _trt.has_gpu():
            try:
                signature = running_signature(converted)
            except RuntimeError:
                if not (engine.target and can_evaluate):  # unless it was built for another GPU
                    raise
            else:
                assert engine.device is not None
                place = str(Platform.of(engine.device))
                function = partial(run_beside_the_state, converted) if state else converted
                return Subject("engine", place, function, signature, engine.device, own is None, state)
        if own is None or not can_evaluate:
            raise RuntimeError(
                "This module cannot be verified here. Its engine needs a GPU, and PyTorch finds none. The evaluator "
                "needs its network, which a checkpoint or a bare engine does not hold. Verify it on its GPU, or "
                "convert the model again with keep_network=True."
            )
        with _within_the_evaluator():
            evaluate = _within_the_evaluator()(evaluated(engine))

        def computed(*inputs: Any, **named: Any) -> Any:
            return evaluate(own.bind(inputs, named) if named else inputs, converted.check_int64)

        return Subject("evaluator", "the CPU", computed, own, torch.device("cpu"), False, state)

    def call_with(self, label: str, tensors: Sequence[torch.Tensor]) -> Call:
        return Call(label, self.signature.without_state().input_structure, self.signature.keywords, tensors)

    def read(self, label: str, model: Any, inputs: Any) -> Call:
        """Raises if the engine does not take these arguments."""
        if isinstance(inputs, torch.Tensor):
            raise TypeError(f"{label} must be a list of the model's arguments, not a tensor. Write [x] for one input.")
        structure, tensors = read_samples(inputs)
        if self.is_foreign:
            call = self._matched(label, model, structure, tensors)
        else:
            call = self.call_with(label, self.signature.without_state().tensors_of(structure.unflatten(tensors)))
        self.signature.check_shapes([x.shape for x in call.tensors])
        return call

    def _matched(self, label: str, model: Any, structure: Structure, tensors: list[torch.Tensor]) -> Call:
        """By name if the keywords are the engine's names, and otherwise in the order of the model's arguments."""
        names, given = [port.name for port in self.signature.inputs], structure.unflatten(tensors)
        if len(tensors) != len(names):
            raise ValueError(f"{label} has {len(tensors)} tensor(s), but the engine takes {names}.")
        if isinstance(given, dict) and given.keys() == set(names):
            structure, tensors = Structure.of([given[name] for name in names], label)
            return Call(label, structure, names, tensors)
        listed, parameters, count = as_arguments(model, structure)
        structure, tensors = Structure.of(listed.unflatten(tensors), label)
        return Call(label, structure, parameters[len(parameters) - count :], tensors)

    def results(self, call: Call) -> list[torch.Tensor]:
        """On the CPU, with the new values of the inputs that it writes to."""
        signature, given = self.signature, [*call.tensors, *call.state]
        inputs = [x.detach().to(self.device, port.dtype, copy=True) for x, port in zip(given, signature.inputs)]
        keywords = () if call.state else signature.keywords
        result = called(self.function, signature.input_structure.unflatten(inputs), keywords)
        return [y.cpu() for y in signature.outputs_of(result, inputs)]

    def arranged(self, result: Any, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Eager's tensors in the order of `results`. Raises ValueError if the engine gives something else."""
        signature = self.signature
        if not self.is_foreign:
            tensors = signature.output_structure.flatten(result, "The model's result")
        else:
            names = [port.name for port in signature.outputs][: len(leaves(int, signature.output_structure.schema()))]
            is_named = isinstance(result, dict) and result.keys() >= set(names)
            tensors = [result[name] for name in names] if is_named else Structure.of(result, "result")[1]
            if len(tensors) != len(names):
                raise ValueError(f"The model gives {len(tensors)} tensor(s), and the engine {names}.")
        if not all(isinstance(y, torch.Tensor) for y in tensors):
            raise ValueError("The model gives something else where the engine gives a tensor.")
        return [*tensors, *(inputs[number] for number in signature.written_inputs)]
