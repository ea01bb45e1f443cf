"""The rewrites of the whole graph, in the order in which they run."""

from torch2trt._ir.registry import fusion, merger

from .around_resizes import spare_resizes
from .batch_norms import fold_batch_norms
from .dilated_depthwise import undilate_depthwise_convolutions
from .resize_argmax import fuse_resize_with_argmax

merger(fold_batch_norms)
fusion(spare_resizes)  # it may bring a resize up to an argmax
fusion(fuse_resize_with_argmax)
fusion(undilate_depthwise_convolutions)
