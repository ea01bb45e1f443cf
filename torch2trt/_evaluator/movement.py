"""Layers that make, move or retype data."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from .table import computes, read_weights


@computes("CONSTANT")
def constant(layer: Any) -> Tensor:
    return read_weights(layer.weights).reshape(tuple(layer.shape))


@computes("IDENTITY")
@computes("CAST")
@computes("CONDITIONAL_INPUT")
def identity(layer: Any, x: Tensor) -> Tensor:
    return x  # every result is cast to its tensor's type


@computes("SHAPE")
def shape(layer: Any, x: Tensor) -> Tensor:
    return torch.tensor(x.shape, dtype=torch.int64)


@computes("ASSERTION")
def assertion(layer: Any, condition: Tensor) -> tuple[()]:
    if not condition.all():
        raise ValueError(layer.message)
    return ()


@computes("SHUFFLE")
def shuffle(layer: Any, x: Tensor, new_shape: Tensor | None = None) -> Tensor:
    x = x.permute([layer.first_transpose[axis] for axis in range(x.ndim)])
    lengths = _dims(layer.reshape_dims) if new_shape is None else new_shape.tolist()
    if lengths is not None:
        x = x.reshape([x.shape[i] if n == 0 and layer.zero_is_placeholder else n for i, n in enumerate(lengths)])
    return x.permute([layer.second_transpose[axis] for axis in range(x.ndim)])


def _dims(dims: Any) -> Sequence[int] | None:
    """Dimensions that were never set are None in some versions, and have a negative length in others."""
    return None if dims is None or dims.__len__() < 0 else list(dims)


@computes("SLICE")
def slice_(layer: Any, x: Tensor, *given: Tensor | None) -> Tensor:
    if layer.mode.name not in ("STRICT_BOUNDS", "DEFAULT") or len(given) > 3:
        raise NotImplementedError("the reference evaluator has only the default slice mode")
    parts = zip(("start", "shape", "stride"), (*given, None, None, None))
    starts, lengths, strides = (list(getattr(layer, name)) if part is None else part.tolist() for name, part in parts)
    for axis, (start, length, stride) in enumerate(zip(starts, lengths, strides)):
        x = x.index_select(axis, start + stride * torch.arange(length))
    return x


@computes("CONCATENATION")
def concatenation(layer: Any, *tensors: Tensor) -> Tensor:
    return torch.cat(tensors, layer.axis)


@computes("GATHER")
def gather(layer: Any, x: Tensor, index: Tensor) -> Tensor:
    if layer.mode.name == "ELEMENT":
        return x.gather(layer.axis, index.long())
    if layer.mode.name != "DEFAULT" or layer.num_elementwise_dims:
        raise NotImplementedError("the reference evaluator has only the default and element gather modes")
    shape = [*x.shape[: layer.axis], *index.shape, *x.shape[layer.axis + 1 :]]
    return x.index_select(layer.axis, index.long().flatten()).reshape(shape)


@computes("SCATTER")
def scatter(layer: Any, x: Tensor, index: Tensor, values: Tensor) -> Tensor:
    if layer.mode.name != "ELEMENT":
        raise NotImplementedError("the reference evaluator has only the element scatter mode")
    return x.scatter(layer.axis, index.long(), values)


@computes("FILL")
def fill(layer: Any, lengths: Tensor | None = None, start: Tensor | None = None, steps: Tensor | None = None) -> Tensor:
    if layer.operation.name != "LINSPACE" or lengths is None or start is None or steps is None:
        raise NotImplementedError("the reference evaluator has only linspace fills that are given by tensors")
    grids = torch.meshgrid([torch.arange(length) for length in lengths.tolist()], indexing="ij")
    return start + sum(grid * step for grid, step in zip(grids, steps))
