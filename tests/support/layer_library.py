"""Calls the kernels of plugins/kernels/layers.h as their plugins do, with no TensorRT in between."""

import ctypes
import math
from ctypes import byref, c_float, c_int32, c_void_p
from dataclasses import astuple

import torch

from torch2trt._trt.plugins.settings import MOST_SOURCES, Attention, Depthwise, LayerNorm, Product

NO_SUCH_TILE, TILE_OF_THE_OTHER_KIND = 1, 801  # as CUDA's errors


def record(*types):
    return type("Record", (ctypes.Structure,), {"_fields_": [(f"field{n}", kind) for n, kind in enumerate(types)]})


FORM, PIXELS, CHANNELS = record(*[c_int32] * 9, c_float, c_float), c_int32 * 3, record(c_void_p, c_int32, c_int32)
HEAD = FORM, PIXELS, PIXELS
RECORDS = {
    Product: record(*HEAD, CHANNELS * MOST_SOURCES, *[c_int32] * 9, c_void_p, c_void_p, CHANNELS, c_void_p),
    Depthwise: record(*HEAD, c_int32, *[c_void_p] * 4),
    LayerNorm: record(c_int32, c_int32, c_float, c_int32, *[c_void_p] * 5),
    Attention: record(*[c_int32] * 4, *[CHANNELS] * 3, c_void_p, c_int32 * 4, c_float, c_int32, c_void_p),
}


def launcher(kernels, settings, operands, results):
    """Gives a function of the tile, which returns CUDA's status. No tensor may be an image, but a planar source."""
    arguments = RECORDS[type(settings)](*ARGUMENTS[type(settings)](settings, results, *operands))
    kernel = getattr(kernels, ARGUMENTS[type(settings)].__name__)

    def launch(tile=-1):
        stream = c_void_p(torch.cuda.current_stream().cuda_stream)
        return kernel(byref(arguments), *[tile] * isinstance(settings, Product), stream)

    return launch


def is_half(x):
    return x.dtype == torch.float16


def part(x, first, count):
    return x.data_ptr() + first * x.element_size(), count, x.shape[-1]


def head(settings, *shapes):
    pixels = (tuple(shape[:3]) if len(shape) == 4 else (1, 1, math.prod(shape[:-1])) for shape in shapes)
    return astuple(settings)[6:17], *pixels


def product(settings, results, *operands):
    (*sources, weights, bias), (y,), side = operands, results, settings.enlargement
    shortcut = sources.pop() if settings.has_shortcut else None
    x = sources[0].movedim(1, -1) if settings.is_planar else sources[0]
    parts = [part(x, settings.first_channel, settings.channels if len(sources) == 1 else x.shape[-1]) for x in sources]
    added = (None, 0, 0) if shortcut is None else part(shortcut, settings.shortcut_channel, y.shape[-1])
    types = is_half(x), shortcut is not None and is_half(shortcut), is_half(y)
    options = settings.channels, len(bias), settings.is_planar, *types, settings.adds_last, side
    start = head(settings, x.shape, y[:, ::side, ::side].shape if side > 1 else y.shape)
    has_ready_weights = len(bias) % 16 == 0  # so that both ways are tried
    return *start, tuple(parts), *options, has_ready_weights, weights.data_ptr(), bias.data_ptr(), added, y.data_ptr()


def depthwise(settings, results, x, weights, bias):
    return *head(settings, x.shape, results[0].shape), len(bias), *(t.data_ptr() for t in (x, weights, bias, *results))


def layer_norm(settings, results, x, weights, bias):
    made = {y.dtype: y.data_ptr() for y in results}
    addresses = *(t.data_ptr() for t in (x, weights, bias)), made.get(torch.float16), made.get(torch.float32)
    return x.numel() // len(bias), len(bias), settings.epsilon, is_half(x), *addresses


def attention(settings, results, query, key, value, bias=None):
    sizes = len(query), settings.heads, query.shape[1], key.shape[1]
    firsts = settings.query_channel, settings.key_channel, settings.value_channel
    depths = settings.depth, settings.depth, settings.value_depth
    parts = [part(x, first, settings.heads * depth) for x, first, depth in zip((query, key, value), firsts, depths)]
    biases = (None, (0,) * 4) if bias is None else (bias.data_ptr(), bias.expand(sizes).stride())
    return *sizes, *parts, *biases, settings.scale, settings.zeroes_empty_rows, results[0].data_ptr()


ARGUMENTS = {Product: product, Depthwise: depthwise, LayerNorm: layer_norm, Attention: attention}
