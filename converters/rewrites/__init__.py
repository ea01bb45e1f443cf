"""The passes over the whole graph that know particular ops. `PASSES`, in `torch2trt._rewrite`, puts them in order."""

from . import around_resizes, batch_norms, dilated_depthwise, resize_argmax  # noqa: F401
