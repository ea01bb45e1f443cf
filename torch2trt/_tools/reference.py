"""`torch2trt.reference`: a converted module's network, computed on the CPU."""

from __future__ import annotations

from typing import Any, Callable

from ..trt_module import TRTModule


def reference(converted: TRTModule) -> Callable[..., Any]:
    """Returns a callable that computes `converted`'s TensorRT network layer by layer on the CPU.

    It takes and returns what `converted` does, with the same checks, on whichever device the inputs are.
    It shows what the network means; only a GPU shows what the engine does.
    """
    if not isinstance(converted, TRTModule):
        raise TypeError(f"reference() takes the TRTModule that torch2trt() returned, not a {type(converted).__name__}.")
    signature, borrowed = converted._signature, converted._borrowed
    if converted._network is None or signature is None:
        raise ValueError(
            "This module has no network to evaluate. A checkpoint holds only the engine: "
            "convert the model again, with keep_network=True."
        )

    from .._evaluator import Evaluator

    evaluator = Evaluator(converted._network, borrowed)

    def evaluate(*inputs: Any, **named: Any) -> Any:
        tensors = signature.flatten(signature.bind(inputs, named))
        shapes = [tensor.shape for tensor in tensors]
        signature.check_shapes(shapes)
        if not signature.needs_engine(shapes):
            return signature.empty_result(tensors)
        signature.check_layouts(tensors)
        signature.check_values(tensors)
        results = evaluator(signature.narrow(tensors, evaluator.input_dtypes, converted.check_int64))
        results = {name: tensor.to(tensors[0].device) for name, tensor in results.items()}
        return signature.assemble(results, tensors, converted.check_int64)

    return evaluate
