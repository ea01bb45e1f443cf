"""Converters that leave TensorRT's layers at their defaults, as home-made ones do. They are wrong on purpose."""

import torch

from torch2trt import get_arg, tensorrt_converter, trt


def convert_interpolate(ctx):
    layer = ctx.network.add_resize(ctx.method_args[0]._trt)
    layer.shape = tuple(ctx.method_return.shape)
    is_nearest = get_arg(ctx, "mode", 3, "nearest") == "nearest"
    layer.resize_mode = trt.InterpolationMode.NEAREST if is_nearest else trt.InterpolationMode.LINEAR
    # The documented default, as in the reports. Left unset, TensorRT 8.5 reports it but blends at half-pixel places.
    layer.coordinate_transformation = trt.ResizeCoordinateTransformation.ASYMMETRIC
    ctx.method_return._trt = layer.get_output(0)


def convert_argmax(ctx):
    axis = get_arg(ctx, "dim", 1, None)
    best = ctx.network.add_topk(ctx.method_args[0]._trt, trt.TopKOperation.MAX, 1, 1 << axis)
    squeeze = ctx.network.add_shuffle(best.get_output(1))
    squeeze.reshape_dims = tuple(ctx.method_return.shape)
    ctx.method_return._trt = squeeze.get_output(0)


def register():
    """From here on, these take the place of the built-in converters."""
    tensorrt_converter("torch.nn.functional.interpolate")(convert_interpolate)
    tensorrt_converter("torch.Tensor.argmax")(convert_argmax)


def read_as_int64(labels):
    """What a program sees that binds a zeroed int64 buffer to the layer's int32 indices."""
    buffer = torch.zeros_like(labels, memory_format=torch.contiguous_format)
    buffer.view(-1).view(torch.int32)[: labels.numel()] = labels.flatten()
    return buffer
