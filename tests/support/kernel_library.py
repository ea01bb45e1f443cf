"""Calls the CUDA kernels with no TensorRT in between, so that a sanitizer sees each buffer's true size."""

import ctypes
import functools
import hashlib
import math
from ctypes import byref, c_bool, c_float, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path

import torch

from torch2trt._trt.plugins.settings import Argmax, ResizeArgmax, TopK
from torch2trt.plugins import _compile

ARGMAX_WORKSPACE = 128 << 10


class Geometry(ctypes.Structure):
    _fields_ = (("head", c_int32 * 3), ("source", c_int32 * 3), ("target", c_int32 * 3), ("step", c_float * 3))


class Indices(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("are_int64", c_bool))


def compiled(architecture):
    sources = b"".join(path.read_bytes() for path in sorted(_compile.KERNELS[0].parent.iterdir()))
    path = Path(__file__).parents[2] / "build" / f"kernels-{architecture}-{hashlib.sha256(sources).hexdigest()[:12]}.so"
    if not path.exists():
        _compile.compile_library(_compile.KERNELS, path, [architecture], ["--Werror=all-warnings"])
    return path


@functools.lru_cache(maxsize=None)
def library(architecture):
    kernels = ctypes.CDLL(str(compiled(architecture)))
    kernels.topk_workspace.restype = c_size_t
    kernels.nms_workspace.restype = c_size_t
    kernels.multiplies_on_hopper.restype = c_bool
    return kernels


class Suppression(ctypes.Structure):
    _fields_ = (("threshold", c_float), ("rounds", c_int32), ("labels", c_int32), ("most_shifted", c_int32))


def suppress(kernels, settings, boxes, scores, *others):
    """As `specification.survivors`. The outputs and the workspace start with every bit set."""
    sizes = (len(boxes), torch.int32), (1, torch.int32), (kernels.nms_workspace(len(boxes)), torch.int8)
    buffers = [boxes.new_full((size,), -1, dtype=dtype) for size, dtype in sizes]
    operands = [boxes, scores, others[0] if settings.labels else None, others[-1] if settings.is_counted else None]
    given, made = ([c_void_p(None if x is None else x.data_ptr()) for x in part] for part in (operands, buffers))
    suppression = Suppression(settings.threshold, settings.rounds, settings.labels, settings.most_shifted)
    stream = c_void_p(torch.cuda.current_stream().cuda_stream if boxes.is_cuda else None)
    assert kernels.nms(int(settings.is_half), *given, len(boxes), byref(suppression), *made, stream) == 0
    return buffers[:2]


def run(kernels, settings, x, labels_dtype=torch.int32):
    def empty(shape, dtype):
        return torch.empty(shape, dtype=dtype, device="cuda")

    def indices(y):
        return Indices(y.data_ptr(), y.dtype == torch.int64)

    def call(kernel, *arguments):
        plain = [c_void_p(a.data_ptr()) if isinstance(a, torch.Tensor) else a for a in (x, *arguments)]
        status = kernel(int(settings.is_half), *plain, c_void_p(torch.cuda.current_stream().cuda_stream))
        assert status == 0

    if isinstance(settings, TopK):
        sizes = c_int64(math.prod(x.shape[:-1])), x.shape[-1], settings.k
        outputs = [empty((*x.shape[:-1], settings.k), dtype) for dtype in (x.dtype, torch.int32)]
        workspace = empty(kernels.topk_workspace(*sizes), torch.uint8)
        call(kernels.topk, *sizes, c_bool(settings.largest), *outputs, workspace)
        return outputs
    if isinstance(settings, Argmax):
        outer, (length, *inner) = x.shape[: settings.axis], x.shape[settings.axis :]
        sizes = c_int64(math.prod(outer)), length, c_int64(math.prod(inner))
        y = empty((*outer, *inner), labels_dtype)
        call(kernels.argmax, *sizes, c_bool(settings.largest), indices(y), empty(ARGMAX_WORKSPACE, torch.uint8))
        return [y]
    rank, size = x.ndim - 2, (settings.depth, settings.height, settings.width)
    steps = settings.depth_step, settings.height_step, settings.width_step
    geometry = byref(Geometry((settings.filter, settings.aligns_corners, rank), (1, 1, *x.shape[2:])[-3:], size, steps))
    if isinstance(settings, ResizeArgmax):
        contest = (c_int32 * 4)(settings.largest, settings.rounds_scores, settings.softmax, settings.rounds_softmax)
        y = empty((len(x), *size[-rank:]), labels_dtype)
        call(kernels.resize_argmax, c_int64(len(x)), x.shape[1], geometry, contest, indices(y))
    else:
        y = empty((*x.shape[:2], *size[-rank:]), x.dtype)
        call(kernels.resize, c_int64(math.prod(x.shape[:2])), geometry, y)
    return [y]
