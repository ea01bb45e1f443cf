"""The ops into which counts are rewritten. Their shapes are fixed."""

import torch

from ..._ir.ops import define


def _checked_constant(x: torch.Tensor, is_faulty: torch.Tensor, reason: str) -> torch.Tensor:
    if is_faulty.any():
        raise IndexError(reason)
    return x.clone()


# Gives `x`, and has the call fail if `is_faulty` is true anywhere.
CHECKED = define(
    "checked(Tensor x, Tensor is_faulty, str reason) -> Tensor", _checked_constant, lambda x, *_: x.new_empty(x.shape)
)
# The places of a row's true elements, and then zeros.
COMPACT = define("compact(Tensor mask) -> Tensor", None, lambda mask: mask.new_empty(mask.shape, dtype=torch.int64))
# Which of the boxes, in falling order of score, survive. Those of different groups leave each other alone.
SURVIVORS = define(
    "survivors(Tensor boxes, Tensor is_real, float iou_threshold, Tensor? groups=None) -> Tensor",
    None,
    lambda boxes, is_real, *_: is_real.new_empty(is_real.shape),
)
MOST_BOXES = 8400  # each pair has a float
# The whole of NMS, for the plugin: the indices of the survivors among the first `count` rows and then zeros, and their
# number.
SUPPRESS = define(
    "suppress(Tensor boxes, Tensor scores, Tensor? labels, Tensor? count, float iou_threshold) -> (Tensor, Tensor)",
    None,
    lambda boxes, *_: tuple(boxes.new_empty(shape, dtype=torch.int64) for shape in (boxes.shape[:1], ())),
)
# An NMS by layers, with room for more than the `most` boxes up to which torchvision shifts the classes apart.
LONG_NMS = define(
    "long_nms(Tensor boxes, Tensor scores, Tensor labels, float threshold, int most) -> Tensor", None, None
)
# An NMS that is to become SUPPRESS. Its length is still a count.
PLUGIN_NMS = define("plugin_nms(Tensor boxes, Tensor scores, Tensor? labels, float threshold) -> Tensor", None, None)
