"""`torch2trt.reference`: a converted module's network, computed on the CPU."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from .._runtime import Engine
from .._runtime.lost_digits import with_digits_checked
from .._runtime.state import State
from ..trt_module import TRTModule, engine_of


def reference(converted: TRTModule) -> Callable[..., Any]:
    """Returns a callable that computes `converted`'s TensorRT network layer by layer on the CPU.

    It takes and returns what `converted` does, with the same checks, on whichever device the inputs are.
    It shows what the network means; only a GPU shows what the engine does.
    If `converted` has state, the callable goes on from a copy of it.

    Raises:
        ValueError: The module has no network, since it was loaded from a file or made with `keep_network=False`.

    Example:
        >>> x = torch.rand(2, 5).cuda()
        >>> converted = torch2trt.torch2trt(lambda x: x.argmax(1), [x])
        >>> torch.equal(torch2trt.reference(converted)(x), x.argmax(1))
        True
    """
    if not isinstance(converted, TRTModule):
        raise TypeError(f"reference() takes the TRTModule that torch2trt() returned, not a {type(converted).__name__}.")
    engine = engine_of(converted)
    if engine.network is None or engine.signature is None:
        raise ValueError(
            "This module has no network to evaluate. A checkpoint holds only the engine: "
            "convert the model again, with keep_network=True."
        )
    signature, evaluate = engine.signature, with_digits_checked(engine.signature, evaluated(engine))
    state = State(converted.get_state(), None)

    def call(*inputs: Any, **named: Any) -> Any:
        return state.step(signature, evaluate, signature.bind(inputs, named), converted.check_int64)

    return call


def evaluated(engine: Engine) -> Callable[..., Any]:
    """Stands in for the engine's executor. It takes a call's arguments in order."""
    from .._evaluator import Evaluator

    signature, evaluator = engine.signature, Evaluator(engine.network, engine.borrowed)
    assert signature is not None

    def evaluate(arguments: Sequence[Any], check_int64: bool = True) -> Any:
        tensors = signature.flatten(arguments)
        shapes = [tensor.shape for tensor in tensors]
        signature.check_shapes(shapes)
        if not signature.needs_engine(shapes):
            return signature.empty_result(tensors)
        signature.check_objects(tensors)
        signature.check_values(tensors)
        results = evaluator(signature.narrow(tensors, evaluator.input_dtypes, check_int64))
        results = {name: tensor.to(tensors[0].device) for name, tensor in results.items()}
        return signature.assemble(results, tensors, check_int64)

    return evaluate
