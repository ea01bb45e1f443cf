"""A model for Triton's Python backend, which makes torch2trt's checks around the engine. It needs only NumPy.

An export copies this file, and puts the manifest beside it. A request that fails a check gets an error of its own.
"""

from __future__ import annotations

import json
import math
import operator
from pathlib import Path
from typing import Any, Callable, Dict

import numpy as np

Arrays = Dict[str, Any]
_NON_FINITE: dict[str, Any] = {"nan": np.isnan, "inf": np.isposinf, "-inf": np.isneginf}
_OPERATORS: dict[str, Callable[..., Any]] = {
    **{"+": operator.add, "*": operator.mul, "/": operator.truediv, "//": operator.floordiv, "%": operator.mod},
    **{"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, "not": operator.not_},
    **{"**": math.pow, "max": max, "min": min, "float": float, "round": round},
    **{name: getattr(math, name) for name in ("sqrt", "log", "log2", "floor", "ceil", "trunc")},
}


def evaluate(test: Any, inputs: Arrays) -> Any:
    if not isinstance(test, list):
        return test
    if test[0] == "size":
        return inputs[test[1]].shape[test[2]]
    operands = (evaluate(operand, inputs) for operand in test[1:])
    return all(operands) if test[0] == "and" else any(operands) if test[0] == "or" else _OPERATORS[test[0]](*operands)


def check_inputs(manifest: dict[str, Any], inputs: Arrays) -> None:
    for condition in manifest["conditions"]:
        if not evaluate(condition["test"], inputs):
            raise ValueError(condition["message"])
    for limit in manifest["limits"]:
        name, x = limit["input"], inputs[limit["input"]]
        if not (is_finite := np.isfinite(x)).all():
            for kind, test in _NON_FINITE.items():
                if kind not in limit["takes"] and test(x).any():
                    raise ValueError(f"{name} holds {kind}, which this engine is not built for.")
            x = x[is_finite]
        if (largest := max(float(x.max(initial=0)), -float(x.min(initial=0)))) > limit["magnitude"]:
            raise ValueError(
                f"{name} holds a value of magnitude {largest:.6g}, and this engine may overflow beyond "
                f"{limit['magnitude']:.6g}."
            )


def results_of(manifest: dict[str, Any], outputs: Arrays) -> Arrays:
    for check in manifest["checks"]:
        for flag, message in zip(outputs[check["output"]].tolist(), check["messages"]):
            if not abs(flag) < check["below"]:
                raise ValueError(message)
    results = {y["name"]: outputs[y["name"]] for y in manifest["outputs"] if y["role"] not in ("check", "lengths")}
    for y in manifest["outputs"]:
        for cut in y["padded"]:
            results[y["name"]] = results[y["name"]].take(np.arange(outputs[cut["lengths"]][cut["index"]]), cut["axis"])
    return results


def answers(manifest: dict[str, Any], calls: list[Arrays], engine: Callable[[Arrays], Arrays]) -> list[Any]:
    """For each call, its results or its error. Triton has brought together only calls whose other axes are alike."""
    found: dict[int, Any] = {}
    for number, inputs in enumerate(calls):
        try:
            check_inputs(manifest, inputs)
        except (ValueError, ArithmeticError) as error:
            found[number] = error
    sound = [number for number in range(len(calls)) if number not in found]
    for group in [sound] if sound and manifest["triton"]["max_batch_size"] else [[number] for number in sound]:
        try:
            found.update(zip(group, _joined(manifest, [calls[number] for number in group], engine)))
        except Exception as error:  # Triton's own too
            found.update(dict.fromkeys(group, error))
    return [found[number] for number in range(len(calls))]


def _joined(manifest: dict[str, Any], calls: list[Arrays], engine: Callable[[Arrays], Arrays]) -> list[Arrays]:
    if len(calls) == 1:
        return [results_of(manifest, engine(calls[0]))]
    results = results_of(manifest, engine({name: np.concatenate([x[name] for x in calls]) for name in calls[0]}))
    ends = np.cumsum([0, *(len(next(iter(inputs.values()))) for inputs in calls)])
    return [{name: y[start:end] for name, y in results.items()} for start, end in zip(ends, ends[1:])]


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        import triton_python_backend_utils  # only the server has it

        self.triton = triton_python_backend_utils
        self.manifest = json.loads(Path(__file__).with_name("manifest.json").read_bytes())

    def execute(self, requests: list[Any]) -> list[Any]:
        calls = [{x.name(): x.as_numpy() for x in request.inputs()} for request in requests]
        return [
            self.triton.InferenceResponse([], self.triton.TritonError(str(answer)))
            if isinstance(answer, Exception)
            else self.triton.InferenceResponse(self._tensors(answer))
            for answer in answers(self.manifest, calls, self._engine)
        ]

    def _engine(self, inputs: Arrays) -> Arrays:
        """The version that these checks are for, and no other."""
        response = self.triton.InferenceRequest(
            model_name=self.manifest["triton"]["model"],
            model_version=self.manifest["triton"]["version"],
            inputs=self._tensors(inputs),
            requested_output_names=[y["name"] for y in self.manifest["outputs"]],
            preferred_memory=self.triton.PreferredMemory(self.triton.TRITONSERVER_MEMORY_CPU, 0),
        ).exec()
        if response.has_error():
            raise RuntimeError(response.error().message())
        return {y.name(): y.as_numpy().copy() for y in response.output_tensors()}

    def _tensors(self, arrays: Arrays) -> list[Any]:
        return [self.triton.Tensor(name, np.ascontiguousarray(x)) for name, x in arrays.items()]
