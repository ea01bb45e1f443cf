"""One input or output of an engine, with its dtype and its range of shapes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

import torch

from .._base.errors import dtype_name, tensor_text
from .sizes import Lengths, Shape, Size, axis_name

MOST_AXES = 8


@dataclass(frozen=True)
class Input:
    name: str
    dtype: torch.dtype
    min_shape: tuple[int, ...]
    opt_shape: tuple[int, ...]
    max_shape: tuple[int, ...]
    # The same three for each shape profile, if there are several and it is dynamic. The range above spans them all.
    profiles: Sequence[Any] = ()

    def in_profile(self, number: int) -> Input:
        if not self.profiles:
            return self
        low, usual, high = self.profiles[number]
        return Input(self.name, self.dtype, low, usual, high)

    @property
    def dynamic_axes(self) -> dict[int, str]:
        pairs = enumerate(zip(self.min_shape, self.max_shape))
        return {axis: axis_name(self.name, axis) for axis, (low, high) in pairs if low != high}

    @property
    def shape(self) -> Shape:
        """With a `Size` for each dynamic axis."""
        names = self.dynamic_axes
        return tuple(Size.axis(names[axis]) if axis in names else length for axis, length in enumerate(self.max_shape))

    def with_batch_of(self, shape: Sequence[int]) -> Input:
        low, usual, high = ((*shape[:1], *end[1:]) for end in (self.min_shape, self.opt_shape, self.max_shape))
        return Input(self.name, self.dtype, low, usual, high)

    def accepts(self, shape: Sequence[int]) -> bool:
        bounds = zip(self.min_shape, shape, self.max_shape)
        return len(shape) == len(self.min_shape) and all(low <= length <= high for low, length, high in bounds)

    def __str__(self) -> str:
        ranges = self.profiles or [(self.min_shape, self.opt_shape, self.max_shape)]
        return " or ".join(range_text(self.dtype, low, high) for low, _, high in ranges)

    def to_dict(self) -> dict[str, Any]:
        """Earlier releases know no profiles."""
        entries = {name: value for name, value in vars(self).items() if name != "profiles" or value}
        return {**entries, "dtype": dtype_name(self.dtype)}


@dataclass(frozen=True)
class Output:
    name: str
    dtype: torch.dtype
    on_host: bool = False  # the model itself moves this result to the CPU
    trims: Sequence[Sequence[int]] = ()  # each padded axis, and the place of its length in LENGTHS_OUTPUT


def range_text(dtype: object, min_shape: Sequence[int], max_shape: Sequence[int]) -> str:
    return tensor_text(dtype, [low if low == high else f"{low}..{high}" for low, high in zip(min_shape, max_shape)])


def shown_shape(shape: Shape, inputs: Sequence[Input]) -> list[int | str]:
    """A dynamic length is the name of the input's axis that it equals, or else "?"."""
    names = {Size.axis(name): name for port in inputs for name in port.dynamic_axes.values()}
    return [names.get(length, "?") if isinstance(length, Size) else int(length) for length in shape]


def profile_count(inputs: Sequence[Input]) -> int:
    return max([1, *(len(port.profiles) for port in inputs)])


def axis_lengths(inputs: Sequence[Input], shapes: Sequence[Sequence[int]]) -> Lengths:
    return {name: shape[axis] for port, shape in zip(inputs, shapes) for axis, name in port.dynamic_axes.items()}
