"""The ops into which masks, `nonzero` and NMS are rewritten. All their shapes are fixed."""

from __future__ import annotations

import torch

from torch2trt._rewrite.padded.ops import CHECKED, COMPACT, MOST_BOXES, SURVIVORS

from .._vocabulary import Net, Precision, Refused, Tensor, converter
from ..scans import trues_so_far


@converter(CHECKED)
def checked(net: Net, x: Tensor, is_faulty: Tensor, reason: str) -> Tensor:
    net.fail_where(is_faulty, reason)
    return x


@converter(COMPACT)
def compact(net: Net, mask: Tensor) -> Tensor:
    """The false elements all go to one more place, which is dropped."""
    (length,) = mask.shape
    places = net.where(mask, net.sub(trues_so_far(net, mask), 1), length)
    zeros = net.expand(net.cast(0, torch.int32), [length + 1])
    chosen = net.narrow(net.scatter(zeros, 0, places, net.positions(length)), 0, 0, length)
    return net.cast(net.as_indices(chosen, length), torch.int64)


@converter(SURVIVORS, precision=Precision.FLOAT32)
def survivors(net: Net, boxes: Tensor, is_real: Tensor, iou_threshold: float, groups: Tensor | None = None) -> Tensor:
    """A box survives unless a better one that survives overlaps it. Asking that of all at once, until nothing changes,
    gives the greedy result in as many rounds as the longest chain of overlaps.
    """
    count = boxes.shape[0]
    if iou_threshold < 0:
        raise Refused("its threshold is negative", "Pass one from 0 to 1.")
    if (most_boxes := net.extremes(count)[1]) > MOST_BOXES:
        raise Refused(f"without its plugin, NMS takes up to {MOST_BOXES} boxes", "Take the best with topk first.")
    overlaps = _overlaps_a_worse_box(net, boxes, iou_threshold)
    if groups:
        overlaps = net.logical("AND", overlaps, net.eq(net.along(groups, 0, 2), groups))
    suppresses = net.cast(overlaps, torch.float32)
    candidates = net.reshape(net.cast(is_real, torch.float32), [1, count])

    def unsuppressed(kept: Tensor) -> Tensor:
        return net.where(net.gt(net.matmul(kept, suppresses), 0.5), 0.0, candidates)

    settled = net.fixed_point(candidates, unsuppressed, most_boxes)
    return net.reshape(net.gt(settled, 0.5), [count])


def _overlaps_a_worse_box(net: Net, boxes: Tensor, threshold: float) -> Tensor:
    count = boxes.shape[0]
    left, top, right, bottom = (net.narrow(boxes, 1, n, 1) for n in range(4))

    def across(x: Tensor) -> Tensor:
        return net.reshape(x, [1, count])

    def shared(low: Tensor, high: Tensor) -> Tensor:
        return net.maximum(net.sub(net.minimum(high, across(high)), net.maximum(low, across(low))), 0.0)

    area = net.mul(net.sub(right, left), net.sub(bottom, top))
    overlap = net.mul(shared(left, right), shared(top, bottom))
    union = net.sub(net.add(area, across(area)), overlap)
    # With no division, which may round up, an overlap of just the threshold stays below it.
    is_above = net.gt(overlap, net.mul(union, threshold * (1 + 2.0**-23)))
    is_better = net.lt(net.along(net.positions(count), 0, 2), net.positions(count))
    return net.all_of([is_above, net.gt(union, 0.0), is_better])
