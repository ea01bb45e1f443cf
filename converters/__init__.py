"""The built-in converters, one file per family of ops. Importing this registers them."""

from . import (  # noqa: F401
    activation,
    comparison,
    convolution,
    creation,
    custom,
    indexing,
    layout,
    matmul,
    max_pooling,
    normalization,
    pointwise,
    pooling,
    ranking,
    reduction,
    resize,
    resize_argmax,
    resize_rewrites,
    sampling,
    selection,
)
