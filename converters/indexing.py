"""What indices feed: gathering, indexing by tensors, and one-hot labels."""

from __future__ import annotations

import math
from typing import Any, Sequence

import torch

from torch2trt._ir.ops import OFFSETS_ADVICE, OFFSETS_REFUSAL, ONE_HOT

from ._vocabulary import Dim, Net, Refused, Tensor, aten, axis_of, converter


@converter(aten.gather.default)
def gather(net: Net, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    rank, axis = max(x.ndim, 1), axis_of(x, dim)
    source, index = net.with_rank(net.as_number(x), rank), net.with_rank(index, rank)
    for other, length in enumerate(index.shape):
        if other != axis:  # torch lets the index be shorter there, and TensorRT does not
            source = net.narrow(source, other, 0, length)
    values = net.gather(source, axis, net.checked_indices(index, source.shape[axis]))
    return net.cast(net.reshape(values, net.result_shape), x.dtype)


@converter(aten.index_select.default)
def index_select(net: Net, x: Tensor, dim: int, index: Tensor) -> Tensor:
    source, axis = net.with_rank(net.as_number(x), 1), axis_of(x, dim)
    values = net.take(source, axis, net.checked_indices(net.with_rank(index, 1), source.shape[axis]))
    return net.cast(net.reshape(values, net.result_shape), x.dtype)


@converter(aten.embedding.default)
def embedding(net: Net, weight: Tensor, indices: Tensor, *options_for_gradients: Any) -> Tensor:
    return index_select(net, weight, 0, indices)


@converter(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(net: Net, *args: Any, **kwargs: Any) -> Tensor:
    """Capture takes apart the calls that have no offsets."""
    raise Refused(OFFSETS_REFUSAL, OFFSETS_ADVICE)


@converter(aten.take.default)
def take(net: Net, x: Tensor, index: Tensor) -> Tensor:
    return index_by_tensors(net, net.reshape(x, [math.prod(x.shape)]), [index])


def joined(net: Net, x: Tensor, indices: Sequence[Tensor | None]) -> tuple[Tensor, int, Tensor, list[int]]:
    """Joins the indexed axes into one, where the first of them is if they are neighbours and else in front.

    Gives the tensor, that axis, the indices along it, and the new order of the original axes.
    """
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype not in (torch.int32, torch.int64) for index in given.values()):
        raise Refused("indexing by a mask is not supported", "Keep a fixed shape, with torch.where or topk.")
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0
    rest = [axis for axis in range(x.ndim) if axis not in given]
    order = [*rest[:first], *given, *rest[first:]]
    source = net.permute(net.as_number(x), order)
    length = math.prod(x.shape[axis] for axis in given)
    source = net.reshape(source, [*source.shape[:first], length, *source.shape[first + len(given) :]])
    rank = max(max(index.ndim for index in given.values()), 1)
    flat = None
    for axis, index in given.items():
        safe = net.checked_indices(net.with_rank(index, rank), x.shape[axis], counts_from_end=True)
        flat = safe if flat is None else net.add(net.mul(flat, x.shape[axis]), safe)
    assert flat is not None
    return source, first, flat, order


@converter(aten.index.Tensor, "aten::_unsafe_index.Tensor")  # by name, as JetPack 5's torch may lack it
def index_by_tensors(net: Net, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    source, axis, flat, _ = joined(net, x, indices)
    return net.cast(net.reshape(net.take(source, axis, flat), net.result_shape), x.dtype)


@converter(ONE_HOT)
def one_hot(net: Net, labels: Tensor, num_classes: Dim) -> Tensor:
    column = net.reshape(net.checked_indices(labels, num_classes), [*labels.shape, 1])
    return net.cast(net.eq(column, net.positions(num_classes)), torch.int64)
