"""The built-in converters, one file per family of ops. Importing this registers them."""

from . import (  # noqa: F401
    activation,
    comparison,
    convolution,
    creation,
    custom,
    fusions,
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
    sampling,
    selection,
)
