"""In eager, a kept tensor may share its memory with an input or a result, so the caller's writes change the state.

An engine's state has memory of its own. Where it stands for just one of the caller's tensors, it is read from that one
again before the next call. Where it stands for a part, an older one, or one only on some paths, a write is an error.
"""

from __future__ import annotations

import itertools
from typing import Any, Mapping, NamedTuple, Sequence

import torch

from .._ir.dtypes import as_real
from .._ir.signature import Signature


class _Watch(NamedTuple):
    tensor: torch.Tensor
    saved: torch.Tensor
    name: str
    where: str  # it is kept


class Aliases:
    def __init__(self, state: Mapping[str, torch.Tensor]) -> None:
        self._state = state
        self._followed: dict[str, torch.Tensor] = {}
        self._watches: dict[str, list[_Watch]] = {}

    def tensors(self) -> list[torch.Tensor]:
        watched = (x for watches in self._watches.values() for watch in watches for x in watch[:2])
        return [*self._followed.values(), *watched]

    def forget(self, names: Any) -> None:
        for name in names:
            self._followed.pop(name, None)
            self._watches.pop(name, None)

    def catch_up(self) -> None:
        """Before the state is used, by a call or for a copy."""
        for watch in itertools.chain(*self._watches.values()):
            if not _same(watch.tensor, watch.saved):
                raise ValueError(
                    f"An earlier call's {watch.name} has been written to. In PyTorch that changes the state "
                    f"too, and an engine cannot follow it. Have the model keep a clone, or use a new tensor "
                    f"for each call. reset_state() starts afresh.\nIt is kept {watch.where}"
                )
        for name, tensor in self._followed.items():
            self._state[name].copy_(tensor)

    def step(self, signature: Signature, run: Any, arguments: Sequence[Any], *options: Any) -> Any:
        self.catch_up()
        before = {name: self._state[name].clone() for name, one in signature.aliases.items() if name in one["from"]}
        result = run(arguments, *options)
        self._note(signature, signature.input_structure.flatten(arguments, "inputs"), result, before)
        return result

    def _note(self, signature: Signature, inputs: Any, result: Any, before: Mapping[str, torch.Tensor]) -> None:
        """`before` has the state that some paths leave as it is."""
        ports = [*signature.given_inputs, *signature.returned]
        tensors = [*inputs[: len(signature.given_inputs)], *signature.outputs_of(result, inputs)]
        earlier, self._watches, self._followed = self._watches, {}, {}
        for name, alias in signature.aliases.items():
            shared = [(tensors[number].detach(), ports[number].name) for number in alias["with"]]
            if alias["is_whole"] and shared[0][0].is_contiguous():  # or `contiguous()` may have made a copy
                self._followed[name] = shared[0][0]
            elif earlier.get(name) and name in before and _same(before[name], self._state[name]):
                self._watches[name] = earlier[name]
            else:
                handed_on = [watch for other in alias["from"] if other != name for watch in earlier.get(other, ())]
                watches = [*(_Watch(x, x.clone(), port, alias["where"]) for x, port in shared), *handed_on]
                self._watches[name] = watches[: len(ports) * len(self._state)]  # which only a cycle could exceed


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    """By their values, since torch counts neither writes in inference mode nor those of other libraries."""
    a, b = as_real(a), as_real(b)
    return a.shape == b.shape and (torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all()))
