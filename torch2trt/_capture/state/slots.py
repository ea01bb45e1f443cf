"""Calls a model as a function of its inputs and its state."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Sequence

import torch

from ..._base.errors import Location, Problem, tensor_text
from ..._ir.ports import Input
from ..locations import run_at
from .places import Place

_FORM_ADVICE = (
    "State keeps one dtype and one shape, which no dynamic axis may change. If only the first calls change it, make "
    "them before converting. Make a cache as long as it will get, and write to it at a position that is a tensor."
)


class NotCarried(BaseException):
    """An engine cannot carry this state. It is no `Exception`, which would pass for a failure of the model's own."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.what)
        self.problem = problem


@dataclass(frozen=True, eq=False)
class Slot:
    """One tensor of the state."""

    name: str  # as in a state_dict
    places: Sequence[Place]  # several, for one that is written in place and has several names
    location: Location  # of the line that changes it

    @property
    def original(self) -> torch.Tensor:
        tensor: torch.Tensor = self.places[0].original
        return tensor

    @property
    def port(self) -> Input:
        shape = tuple(self.original.shape)
        return Input(f"state.{self.name}", self.original.dtype, shape, shape, shape)

    def sample(self, device: torch.device) -> torch.Tensor:
        """A counter that the model keeps on the CPU joins the engine's other inputs."""
        return self.original.detach().to(device, copy=True, memory_format=torch.contiguous_format)

    def put(self, tensor: torch.Tensor) -> None:
        for place in self.places:
            place.put(tensor)

    def taken(self) -> torch.Tensor:
        """What a call has left here. The model's own tensor goes back."""
        first, *others = self.places
        new: object = first.read()
        old = self.original
        if not isinstance(new, torch.Tensor):
            raise NotCarried(self.problem("is no longer there after a call, or its list has another length"))
        if (new.dtype, new.device, new.ndim) != (old.dtype, old.device, old.ndim) or new.shape != old.shape:
            moved = "" if new.device == old.device else f" on {new.device}"
            forms = (tensor_text(x.dtype, x.shape) for x in (old, new))
            raise NotCarried(self.problem(f"changes from {next(forms)} to {next(forms)}{moved} in a call"))
        for other in others:
            if other.read() is not new:
                what = f"is written in place, and is also {other.name} before a call"
                raise NotCarried(self.problem(what, "Make one of them a clone."))
        self.put(old)
        return new

    def problem(self, what: str, advice: str = _FORM_ADVICE) -> Problem:
        return Problem(f"{self.places[0].name} {what}.", self.location, advice)

    def at_its_line(self, function: Callable[..., torch.Tensor], *args: Any) -> torch.Tensor:
        result: torch.Tensor = run_at(lambda: self.location, function, *args)
        return result


class Carrier:
    """After a call the model holds its own tensors again. Whatever else it changed is left for the search."""

    def __init__(self, slots: Sequence[Slot] = ()) -> None:
        self.slots = slots
        self.before: list[torch.Tensor] = []  # what the slots held in the last call
        self.after: list[torch.Tensor] = []

    def call(self, model: Callable[[list[torch.Tensor]], Any], inputs: Sequence[torch.Tensor]) -> Any:
        """The last of `inputs` are the state, and get its new values. `model` is given the others."""
        count = len(inputs) - len(self.slots)
        state = list(zip(self.slots, inputs[count:]))
        # Copies, since the result and the new state may be views of the old.
        self.before = [slot.at_its_line(lambda x, to: x.to(to).clone(), x, slot.original.device) for slot, x in state]
        for slot, tensor in zip(self.slots, self.before):
            if isinstance(slot.original, torch.nn.Parameter):
                vars(tensor)["_is_param"] = True  # torch's sign for one of another class, which `self.p += x` demands
            slot.put(tensor)
        result = model(list(inputs[:count]))
        self.after = [slot.taken() for slot in self.slots]
        for (slot, x), new in zip(state, self.after):
            slot.at_its_line(lambda x, new: x.copy_(new.to(x.device)), x, new)
        return result
