"""Reads calibration data in each of the forms that programs give it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Iterator, Sequence

import torch

from ..._ir.limits import peak
from ..._ir.ports import Input
from ..._ir.structure import NotRepresentable, Structure


@dataclass(frozen=True)
class Batches:
    """An item is a call's arguments or a bare tensor, with or without the batch axis. Items are read when needed."""

    dataset: Any
    ports: Sequence[Input]
    device: torch.device

    def __post_init__(self) -> None:
        if not (hasattr(self.dataset, "__len__") and hasattr(self.dataset, "__getitem__")):
            raise TypeError(
                f"int8_calib_dataset needs a length and items by number, and a {type(self.dataset).__name__} lacks "
                "them. Pass a list, a dataset or one stacked tensor."
            )
        if not len(self.dataset):
            raise ValueError("int8_calib_dataset is empty.")

    def __len__(self) -> int:
        return -(-len(self.dataset) // self._items_per_batch)

    def __iter__(self) -> Iterator[list[torch.Tensor]]:
        for number in range(len(self)):
            yield self[number]

    def __getitem__(self, number: int) -> list[torch.Tensor]:
        """Where the engine needs a larger batch, items are joined, and the last batch wraps around."""
        count = self._items_per_batch
        items = [self._item(place % len(self.dataset)) for place in range(number * count, (number + 1) * count)]
        batch = []
        for port, parts in zip(self.ports, zip(*items)):
            is_joined = count > 1 and parts[0].ndim and len(parts[0]) < port.min_shape[0]
            x = torch.cat(parts)[: port.max_shape[0]] if is_joined else parts[0]
            if not port.accepts(x.shape):
                raise ValueError(
                    f"Item {number * count} of the calibration data gives {port.name} the shape {tuple(x.shape)}, "
                    f"but the engine takes {port}."
                )
            batch.append(x.detach().to(self.device, port.dtype))
        return batch

    @cached_property
    def peaks(self) -> list[float]:
        """Each input's largest magnitude."""
        return [max(own) for own in zip(*(list(map(peak, batch)) for batch in self))]

    def _item(self, number: int) -> list[torch.Tensor]:
        try:
            tensors = Structure.of(self.dataset[number], f"int8_calib_dataset[{number}]")[1]
        except NotRepresentable as error:
            raise TypeError(f"{error.path} is a {type(error.value).__name__}, and must be a tensor.") from error
        if len(tensors) != len(self.ports):
            raise ValueError(
                f"Item {number} of the calibration data has {len(tensors)} tensor(s), but the model takes "
                f"{len(self.ports)}. Leave labels out."
            )
        for port, x in zip(self.ports, tensors):
            if x.is_floating_point() != port.dtype.is_floating_point:
                raise TypeError(f"Item {number} of the calibration data has {x.dtype} for {port.name}, {port}.")
        return [x[None] if x.ndim == len(port.min_shape) - 1 else x for port, x in zip(self.ports, tensors)]

    @cached_property
    def _items_per_batch(self) -> int:
        item = self._item(0)
        pairs = [(port.min_shape[0], len(x)) for port, x in zip(self.ports, item) if x.ndim and port.min_shape]
        return max((-(-wanted // given) for wanted, given in pairs if given), default=1) or 1
