"""Makes the evaluator add as TensorRT 8's half kernels do, to foresee an engine's error with no GPU."""

import contextlib
from unittest import mock

import torch.nn.functional as F

from torch2trt import trt
from torch2trt._evaluator import table, windows

TERMS_PER_STEP = 16  # a tensor core adds these exactly, and then rounds its total


def product_in_half(a, b):
    total = 0
    for rows, columns in zip(a.split(TERMS_PER_STEP, -1), b.split(TERMS_PER_STEP, -2)):
        total = (rows @ columns).add_(total).half().float()
    return total


def convolution_in_half(layer, x):
    """Each pixel's channels are added before the next pixel's, in steps of their own unless the layer is a stem."""
    window, (kernel, bias) = tuple(layer.kernel_size_nd), windows._kernel_and_bias(layer)
    dilation, stride = tuple(layer.dilation_nd), tuple(layer.stride_nd)
    is_stem = x.shape[1] <= 8 and stride == (2, 2) and max(window) <= 7
    zeros = (0, 0, 0, 0, 0, 0 if is_stem else -x.shape[1] % TERMS_PER_STEP)
    x, kernel = F.pad(windows._padded(layer, x, 0.0), zeros), F.pad(kernel.reshape(-1, x.shape[1], *window), zeros)
    rows = F.unfold(x, window, dilation, 0, stride).unflatten(1, (x.shape[1], -1)).permute(0, 3, 2, 1)
    total = product_in_half(rows.flatten(2).flatten(0, 1), kernel.permute(2, 3, 1, 0).flatten(0, 2))
    height = (x.shape[2] - dilation[0] * (window[0] - 1) - 1) // stride[0] + 1
    return (total + bias if len(bias) else total).reshape(len(x), height, -1, total.shape[1]).permute(0, 3, 1, 2)


@contextlib.contextmanager
def adding_in_half():
    """For matrix products, and 2-D convolutions that are neither grouped nor transposed."""
    convolution, product = table.LAYERS["CONVOLUTION"], table.LAYERS["MATRIX_MULTIPLY"]

    def is_half(layer):
        return layer.get_output(0).dtype == trt.float16

    def convolve(layer, x, *computed):
        is_plain = x.ndim == 4 and layer.num_groups == 1 and not computed
        return convolution_in_half(layer, x) if is_plain and is_half(layer) else convolution(layer, x, *computed)

    def multiply(layer, a, b):
        is_plain = layer.op0.name == layer.op1.name == "NONE"
        return product_in_half(a, b) if is_plain and is_half(layer) else product(layer, a, b)

    with mock.patch.dict(table.LAYERS, CONVOLUTION=convolve, MATRIX_MULTIPLY=multiply):
        yield
