"""Records a call of a function that has a custom converter as one node, with the shapes that eager gave it."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import torch

from ..._base.trees import leaves, replace_leaves
from ..._ir.custom_calls import CustomCall, SeenCall
from ..._ir.graph import Value
from ..._ir.ops import CUSTOM
from ..._ir.sizes import Size, axis_name, evaluate
from ..._ir.user_converters import Registration
from ..rehearsal.runs import Run
from .recorder import Recorder
from .symbols import Symbols


class CustomCalls:
    """Stands in for those functions, and adds to `calls`. `runs` has the sample first, and the greatest shapes last."""

    def __init__(self, recorder: Recorder, symbols: Symbols, runs: Sequence[Run], calls: list[CustomCall]) -> None:
        self._recorder, self._symbols, self._runs, self._calls = recorder, symbols, runs, calls

    def __call__(self, registration: Registration, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._symbols.is_inside_torch:
            return function(*args, **kwargs)
        with self._symbols.inside_torch():
            return self._record(registration, function, (args, kwargs))

    def _record(self, registration: Registration, function: Callable[..., Any], arguments: Any) -> Any:
        number = len(self._calls)
        seen = [run.custom_calls[number] for run in self._runs if number < len(run.custom_calls)]
        if len(seen) < len(self._runs) or len({(id(call.registration), _ranks(call)) for call in seen}) > 1:
            self._recorder.stop(f"{registration.method_str} is not called in the same way for every input.")
        if leaves(torch.SymFloat, arguments):
            self._recorder.stop(f"{registration.method_str} is given a float computed from a dynamic size.")
        tensors, sizes = leaves(torch.Tensor, arguments), leaves(torch.SymInt, arguments)
        results = [self._result(number, index, seen) for index in range(len(_ranks(seen[0])))]
        size_samples = [evaluate(self._symbols.size(size), self._runs[0].lengths) for size in sizes]
        self._calls.append(CustomCall(seen[0], function, arguments, results, size_samples))
        made = CUSTOM(tensors, sizes, number)
        for index, position in {key: value for call in seen for key, value in call.written.items()}.items():
            made[index] = tensors[position].copy_(made[index])
        return replace_leaves(torch.Tensor, made, seen[0].result)

    def _result(self, number: int, index: int, seen: Sequence[SeenCall]) -> Value:
        """An axis whose length differed between eager runs gets its length from the user's layers."""
        tensors = [leaves(torch.Tensor, call.result)[index] for call in seen]
        shape: list[int | Size] = []
        for axis, lengths in enumerate(zip(*(tensor.shape for tensor in tensors))):
            if len(set(lengths)) == 1:
                shape.append(lengths[0])
                continue
            name = axis_name(f"{seen[0].registration.name}#{number}[{index}]", axis)
            by_shape: dict[Any, int] = {}
            for run, length in zip(self._runs, lengths):
                run.lengths[name] = length
                if by_shape.setdefault(tuple(tensor.shape for tensor in run.inputs), length) != length or not length:
                    method = seen[0].registration.method_str
                    self._recorder.stop(f"{method} has a result whose shape depends on a tensor's values.")
            shape.append(self._symbols.new_axis(name, min(lengths), max(lengths), lengths[-1]))
        return Value(tuple(shape), tensors[0].dtype, tensors[0].device)


def _ranks(call: SeenCall) -> tuple[int, ...]:
    return tuple(tensor.ndim for tensor in leaves(torch.Tensor, call.result))
