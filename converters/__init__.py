"""The built-in converters, one file per family of ops. Importing this registers them."""

from . import (  # noqa: F401
    activation,
    comparison,
    convolution,
    creation,
    custom,
    layout,
    matmul,
    normalization,
    pointwise,
    pooling,
    reduction,
    resize,
    selection,
)
